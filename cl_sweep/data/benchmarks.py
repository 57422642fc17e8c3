"""The built-in streams: where their files are, and how they read. docs/data.md has the credits."""

import json
import tomllib
from dataclasses import replace
from importlib.resources import files
from typing import Any

from cl_sweep.config.run import RunSettings
from cl_sweep.data import demo
from cl_sweep.data.download import fetch
from cl_sweep.data.tasks import Selection, TextExample, TextTask, holdout_with_copies, select_rows
from cl_sweep.metrics.registry import normalized
from cl_sweep.seeds import derive_seed

CATALOGUE = tomllib.loads(files("cl_sweep.data").joinpath("benchmark_files.toml").read_text(encoding="utf-8"))
PATHS = {
    "long_sequence": "WoodScene/AimMerging/5bf254169a2ead4dff12978ab07b2357f0966ab7/data_longsequence/"
    "{split}/{task}_T5",
    "olora": "cmnfriend/O-LoRA/07117e1fc4a5f5ad9308a815a42cee8f46502dc8/CL_Benchmark/{task}/{split}",
    "superni": "circle-hit/SAPT/52a52b920324c656bdb6dac08e43dc600ba22f21/CL_Benchmark/SuperNI/{task}/{split}",
    "trace": "Artificer-AI-Lab/MoRAM/aaa51d8ec67171e1bc5e1a1168351588561256c4/TRACE/data/LLM-CL-Benchmark/"
    "LLM-CL-Benchmark_500/{task}/{split}",
}
# The source and the file of a split that has none of its own name.
OTHER_FILES = {("trace", "dev"): ("trace", "eval"), ("olora", "dev"): ("long_sequence", "test")}
REPEAT_INPUTS = ("superni", "trace")  # in their train files, as half of NumGLUE-cm's rows do
LABEL_TASKS = ("task363", "task875", "task1687", "C-STANCE", "FOMC")  # and all of the long sequence and the demo


def task_names(source: str) -> list[str]:
    return list(demo.WORDS if source == "demo" else CATALOGUE[source])


def checksums(settings: RunSettings, task: str) -> dict[str, str]:
    source, splits = settings.stream.source, settings.splits_of(task)
    return {it: demo.checksum(task, it) if source == "demo" else CATALOGUE[source][task][it] for it in splits}


def load(settings: RunSettings, name: str) -> TextTask:
    source, splits, notes = settings.stream.source, {}, []
    for split in settings.splits_of(name):
        instruction, rows = demo.read(name, split) if source == "demo" else _read(settings, name, split)
        splits[split] = [row for row in rows if row.references]
        if left_out := len(rows) - len(splits[split]):
            notes.append(f"{name} leaves out {left_out} rows of {split} with no answer")
    train, scored = splits.get("train", []), splits.get(settings.eval.split, [])
    has_labels = source in ("long_sequence", "olora", "demo") or name in LABEL_TASKS
    labels = tuple(sorted({row.references[0] for row in train or scored})) if has_labels else ()
    task = TextTask(name, instruction, "exact_match" if labels else "rouge_l", labels, tuple(notes))
    if source == "trace":  # a prompt ends in its own cue, and code has to keep its last lines
        metric = CATALOGUE[source][name]["metric"]
        task = replace(task, metric=metric, template="bare", cut="left", is_whole_prompt=True)
    selection = Selection.of(settings, name)
    holdout = holdout_with_copies(name, train, selection.holdout)[0] if source in REPEAT_INPUTS else None
    task = select_rows(task, train, scored, selection, holdout)
    answers = labels or [row.references[0] for row in (*task.train, *task.scored)]
    return replace(task, metric=normalized(task.metric, settings.eval.normalize, answers))


def _read(settings: RunSettings, task: str, split: str) -> tuple[str, list[TextExample]]:
    """The instruction and the rows. A row without an answer has no references."""
    checksum = CATALOGUE[settings.stream.source][task][split]
    source, file = OTHER_FILES.get((settings.stream.source, split), (settings.stream.source, split))
    path = PATHS[source].format(task=CATALOGUE[source][task].get("folder", task), split=file) + ".json"
    ways_out = {"test": ", or evaluate on eval.split=dev", "train": f", or add 'stream.held_out=[{task}]'"}
    content = fetch(path, checksum, settings.data.mirror, settings.data.cache, ways_out.get(split, ""))
    readers = {"long_sequence": _long_sequence, "olora": _olora, "superni": _superni, "trace": _trace}
    return readers[source](task, json.loads(content))


def _olora(task: str, document: Any) -> tuple[str, list[TextExample]]:
    """MNLI's test rows without a label stay, and count as wrong, as they do for the authors."""
    rows = [TextExample(f"{task}-{at}", row["sentence"], (row["label"],)) for at, row in enumerate(document, 1)]
    return CATALOGUE["olora"][task]["instruction"], rows


def _long_sequence(task: str, document: Any) -> tuple[str, list[TextExample]]:
    """Each input is already a whole prompt; the template puts its pieces back together unchanged."""
    rows = []
    for row in document:
        text = row["input"].partition("\n")[2].removesuffix("\nAnswer:")
        rows.append(TextExample(row["id"], text, () if row["output"] == "-" else (row["output"],)))
    return document[0]["input"].partition("\n")[0], rows


def _superni(task: str, document: Any) -> tuple[str, list[TextExample]]:
    rows = []
    for row in document["Instances"]:
        answers = [row["output"]] if isinstance(row["output"], str) else row["output"]
        rows.append(TextExample(row["id"], row["input"], tuple(filter(None, map(str.strip, answers)))))
    return document["Definition"][0].strip(), rows


def _trace(task: str, document: Any) -> tuple[str, list[TextExample]]:
    """The rows have no ids, so each is named by its place and its content."""
    instruction, rows = "" if task == "Py150" else document[0]["prompt"].partition("\n")[0], []
    for number, row in enumerate(document, 1):
        name = f"{task}-{number}-{derive_seed(row['prompt']):016x}"[:-8]
        text = row["prompt"].removeprefix(f"{instruction}\n" if instruction else "")
        rows.append(TextExample(name, text, (row["answer"].strip(),)))
    return instruction, rows
