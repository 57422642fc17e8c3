"""The published benchmarks: where their files are, and how they read. docs/data.md has the credits."""

import json
import tomllib
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from cl_sweep.config.run import RunSettings
from cl_sweep.data.download import fetch
from cl_sweep.data.tasks import Selection, TextExample, TextTask, label_set, select_rows
from cl_sweep.seeds import derive_seed


@cache
def _catalogue() -> dict[str, dict[str, dict[str, str]]]:
    return tomllib.loads(files("cl_sweep.data").joinpath("benchmark_files.toml").read_text(encoding="utf-8"))


class Benchmark(ABC):
    key: str

    @property
    def entries(self) -> dict[str, dict[str, str]]:
        return _catalogue()[self.key]

    def task_names(self, settings: RunSettings) -> list[str]:
        return list(self.entries)

    def checksums(self, settings: RunSettings, task: str) -> dict[str, str]:
        return {split: self.entries[task][split] for split in settings.splits_of(task)}

    def load(self, settings: RunSettings, task: str, checksums: dict[str, str]) -> TextTask:
        examples, notes = {}, []
        for split, checksum in checksums.items():
            other_way_out = {
                "test": ", or evaluate on eval.split=dev",
                "train": f", or do not train on it: 'stream.held_out=[{task}]'",
            }.get(split, "")
            content = fetch(self.path(task, split), checksum, settings.data.mirror, settings.data.cache, other_way_out)
            instruction, rows = self.parse(task, json.loads(content))
            examples[split] = [row for row in rows if row.references]
            if left_out := len(rows) - len(examples[split]):
                notes.append(f"{task} leaves out {left_out} rows of {split} with no answer")
        train, scored = examples.get("train", []), examples.get(settings.eval.split, [])
        labels = label_set(train or scored) if self.has_labels(task) else ()
        empty = replace(self.describe(task, instruction, labels), notes=tuple(notes))
        return select_rows(empty, train, len(train), scored, len(scored), Selection.of(settings, task))

    def describe(self, task: str, instruction: str, labels: tuple[str, ...]) -> TextTask:
        return TextTask(task, instruction, "exact_match" if labels else "rouge_l", labels)

    @abstractmethod
    def path(self, task: str, split: str) -> str: ...

    @abstractmethod
    def has_labels(self, task: str) -> bool: ...

    @abstractmethod
    def parse(self, task: str, document: Any) -> tuple[str, list[TextExample]]:
        """The instruction and the rows. A row without an answer has no references."""


class LongSequence(Benchmark):
    key = "long_sequence"
    ROOT = "WoodScene/AimMerging/5bf254169a2ead4dff12978ab07b2357f0966ab7/data_longsequence"
    NO_LABEL = "-"

    def path(self, task: str, split: str) -> str:
        return f"{self.ROOT}/{split}/{task}_T5.json"

    def has_labels(self, task: str) -> bool:
        return True

    def parse(self, task: str, document: Any) -> tuple[str, list[TextExample]]:
        # Each input is already a whole prompt; the template puts these pieces back together unchanged.
        instruction = document[0]["input"].partition("\n")[0]
        return instruction, [
            TextExample(
                id=row["id"],
                input=row["input"].partition("\n")[2].removesuffix("\nAnswer:"),
                references=() if row["output"] == self.NO_LABEL else (row["output"],),
            )
            for row in document
        ]


class SuperNI(Benchmark):
    key = "superni"
    ROOT = "circle-hit/SAPT/52a52b920324c656bdb6dac08e43dc600ba22f21/CL_Benchmark/SuperNI"
    LABEL_TASKS = ("task363", "task875", "task1687")

    def path(self, task: str, split: str) -> str:
        return f"{self.ROOT}/{self.entries[task]['folder']}/{split}.json"

    def has_labels(self, task: str) -> bool:
        return task in self.LABEL_TASKS

    def parse(self, task: str, document: Any) -> tuple[str, list[TextExample]]:
        examples = []
        for row in document["Instances"]:
            answers = [row["output"]] if isinstance(row["output"], str) else row["output"]
            references = tuple(answer.strip() for answer in answers if answer.strip())
            examples.append(TextExample(row["id"], row["input"], references))
        return document["Definition"][0].strip(), examples


class Trace(Benchmark):
    """The version with 500 training rows a task."""

    key = "trace"
    ROOT = (
        "Artificer-AI-Lab/MoRAM/aaa51d8ec67171e1bc5e1a1168351588561256c4/TRACE/data/LLM-CL-Benchmark/"
        "LLM-CL-Benchmark_500"
    )
    LABEL_TASKS = ("C-STANCE", "FOMC")
    WITHOUT_INSTRUCTION = ("Py150",)

    def path(self, task: str, split: str) -> str:
        return f"{self.ROOT}/{task}/{'eval' if split == 'dev' else split}.json"

    def has_labels(self, task: str) -> bool:
        return task in self.LABEL_TASKS

    def describe(self, task: str, instruction: str, labels: tuple[str, ...]) -> TextTask:
        # A prompt ends in its own cue, and code has to keep its last lines.
        metric = self.entries[task]["metric"]
        return TextTask(task, instruction, metric, labels, template="bare", cut="left", is_whole_prompt=True)

    def parse(self, task: str, document: Any) -> tuple[str, list[TextExample]]:
        instruction = "" if task in self.WITHOUT_INSTRUCTION else document[0]["prompt"].partition("\n")[0]
        head = f"{instruction}\n" if instruction else ""
        # The rows have no ids, so each is named by its place and its content.
        return instruction, [
            TextExample(
                id=f"{task}-{number}-{derive_seed(row['prompt']):016x}"[:-8],
                input=row["prompt"].removeprefix(head),
                references=(row["answer"].strip(),),
            )
            for number, row in enumerate(document, 1)
        ]
