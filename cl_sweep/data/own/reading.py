"""One of the user's tasks, read twice: once to check and count every row, and once for the rows that a run uses."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.console import counted
from cl_sweep.data.own.records import TaskSource
from cl_sweep.data.own.shapes import Shape, choose_shape
from cl_sweep.data.tasks import Selection, TextExample, TextTask, select_rows
from cl_sweep.errors import UserError
from cl_sweep.metrics import Metric, exact_match
from cl_sweep.metrics.registry import EXACT_MATCHES
from cl_sweep.seeds import shuffled

MAX_LABELS = 200
MAX_GUESSED_LABELS = 50
MAX_LABEL_WORDS = 5
ONE_WORD_SHARE = 0.9
SPLIT_SHARE, MAX_SPLIT_ROWS = 0.2, 1000


@dataclass
class Survey:
    rows: int = 0
    checksum: str = ""
    answers: Counter[str] = field(default_factory=Counter)  # the first MAX_LABELS + 1 distinct ones
    single_words: int = 0
    with_several_references: int = 0


class TaskReader:
    def __init__(self, name: str, settings: OwnTaskSettings) -> None:
        self.name, self.settings = name, settings
        self.source = TaskSource(name, settings)
        self.main_split = "train"  # which settles the columns, the metric and the labels
        self.shapes: dict[str, Shape] = {}
        self.unused_columns: list[str] = []
        self.left_out: dict[str, list[str]] = {}
        self.notes: list[str] = []

    def read(self, split: str, selection: Selection) -> tuple[TextTask, dict[str, str]]:
        """The task, and checksums of its rows as read: how a file was saved, and where, makes no difference."""
        # With eval.split=holdout too, so that it trains on the rows that a scored run would.
        candidates = ("dev", "test") if split == "dev" else ("test", "dev")
        scored_split = next((name for name in candidates if name in self.source.splits), None)
        # A held-out task is read as if its evaluated rows were all that it has.
        is_held_out = selection.train_limit == 0
        self.main_split = scored_split if is_held_out and scored_split else "train"
        train = self._survey(self.main_split)
        checksums = {self.main_split: train.checksum}
        if is_held_out:
            why = "is held out" if "train" in self.source.splits else "has no train file"
            self.notes.append(f"{why}, so it is evaluated and never trained on")
        if scored_split == self.main_split:
            scored, train_rows, scored_count = train, 0, train.rows
            streams: Any = iter(()), self._examples(scored_split)
        elif scored_split:
            scored = self._survey(scored_split)
            checksums[scored_split] = scored.checksum
            train_rows, scored_count = train.rows, scored.rows
            streams = self._examples("train"), self._examples(scored_split)
        else:
            set_aside = self._seeded_split(train.rows)
            train_rows, scored_count = train.rows - len(set_aside), len(set_aside)
            streams = (
                (row for at, row in enumerate(self._examples("train")) if at not in set_aside),
                (row for at, row in enumerate(self._examples("train")) if at in set_aside),
            )

        if scored_split and split not in (scored_split, "holdout"):
            self.notes.append(f"has no {split} file, so it is scored on {scored_split}")
        metric, labels = self._metric(train)
        if scored_split:
            self._check_alike(scored_split, scored, labels)
        if train.with_several_references:
            self.notes.append("takes a list of answers as alternatives: it trains on the first and scores by the best")
        instruction = self._instruction(labels)
        checksums["reading"] = hashlib.sha256(ascii((instruction, metric, labels)).encode()).hexdigest()
        for name, places in self.left_out.items():
            self.notes.append(
                f"leaves out {counted(len(places), 'row')} of {name} with no answer, the first at {places[0]}"
            )
        task = TextTask(
            self.name, instruction, metric, labels, notes=tuple(f"{self.name} {note}" for note in self.notes)
        )
        return select_rows(task, streams[0], train_rows, streams[1], scored_count, selection), checksums

    def _rows(self, split: str) -> Iterator[tuple[str, str, str, tuple[str, ...]]]:
        left_out, shapes = [], {}
        for where, record in self.source.records(split):
            # Decided for each set of keys, since the objects of a JSON file need not all have the same.
            if (keys := tuple(record)) not in shapes:
                shapes[keys] = self._shape(split, keys, where)
            instruction, text, references = shapes[keys].read(record, where)
            if references:
                yield where, instruction, text, references
            elif self.source.definition is not None or self.settings.dataset:
                left_out.append(where)  # published sets have such rows, and their user cannot fix them
            else:
                raise UserError(f"{where}: '{shapes[keys].output}' is empty. Fill it in, or delete the row.")
        if left_out:
            self.left_out[split] = left_out

    def _shape(self, split: str, columns: tuple[str, ...], where: str) -> Shape:
        shape = choose_shape(columns, self.settings, where)
        if split == self.main_split and split not in self.shapes:
            self.unused_columns = [column for column in columns if column and column not in shape.columns]
        self.shapes.setdefault(split, shape)
        return shape

    def _examples(self, split: str) -> Iterator[TextExample]:
        for number, (where, instruction, text, references) in enumerate(self._rows(split), 1):
            yield TextExample(f"{self.name}-{split}-{number}", text, references, instruction, where)

    def _survey(self, split: str) -> Survey:
        survey, checksum = Survey(), hashlib.sha256()
        for _, instruction, text, references in self._rows(split):
            survey.rows += 1
            checksum.update(ascii((instruction, text, references)).encode())
            answer = references[0]
            if answer in survey.answers or len(survey.answers) <= MAX_LABELS:
                survey.answers[answer] += 1
            # Only for ASCII, since a whole Chinese sentence has no spaces either.
            survey.single_words += answer.isascii() and len(answer.split()) == 1
            survey.with_several_references += len(references) > 1
        if not survey.rows:
            raise UserError(f"{self.source.name_of(split)} has no examples with an answer. Add some, or remove it.")
        survey.checksum = checksum.hexdigest()
        return survey

    def _check_alike(self, split: str, scored: Survey, labels: tuple[str, ...]) -> None:
        name, train_shape, shape = self.source.name_of(split), self.shapes[self.main_split], self.shapes[split]
        if shape.instruction != train_shape.instruction:
            raise UserError(
                f"{name} reads as {'/'.join(shape.columns)}, but train as {'/'.join(train_shape.columns)}. "
                "Give both the same columns."
            )
        unknown = [answer for answer in scored.answers if labels and not exact_match(answer, labels)]
        if len(unknown) == len(scored.answers):
            raise UserError(
                f"{name} shares no label with train: it has {unknown[0]!r}, and train has {labels[0]!r}. "
                "Spell them alike, or remove the file."
            )
        if unknown:
            self.notes.append(f"is scored on labels that train lacks: {', '.join(unknown[:10])}")

    def _seeded_split(self, rows: int) -> set[int]:
        if rows < 2:
            raise UserError(
                f"{self.source.name_of('train')} has one row and no test file beside it. Add rows, or that file."
            )
        size = min(math.ceil(SPLIT_SHARE * rows), MAX_SPLIT_ROWS)
        self.notes.append(f"has no file to score on, so a seeded split sets aside {size} of its {rows} train rows")
        return set(shuffled(range(rows), "split", self.name)[:size])

    def _metric(self, train: Survey) -> tuple[Metric, tuple[str, ...]]:
        answers, listed, asked = train.answers, self.source.listed_labels(), self.settings.metric
        if listed and (unlisted := sorted(answers.keys() - set(listed))):
            raise UserError(f"{self.settings.labels_file} lacks the label {unlisted[0]!r} of the train file. Add it.")
        is_named_label = self.shapes[self.main_split].output == "label"
        few_and_short = len(answers) <= min(MAX_GUESSED_LABELS, train.rows / 2) and all(
            len(answer.split()) <= MAX_LABEL_WORDS for answer in answers
        )
        has_labels = bool(listed) or few_and_short or (is_named_label and len(answers) <= MAX_LABELS)
        one_word = train.single_words >= ONE_WORD_SHARE * train.rows
        exact = asked in EXACT_MATCHES.values() if asked else has_labels or is_named_label or one_word
        labels = tuple(listed or sorted(answers)) if exact and has_labels else ()

        metric = asked or ("exact_match" if exact else "rouge_l")
        shape, how = (
            self.shapes[self.main_split],
            {"exact_match": "exact match", "rouge_l": "ROUGE-L"}.get(metric, metric),
        )
        unused = f" (not {', '.join(self.unused_columns)})" if self.unused_columns else ""
        self.notes.append(
            f"reads {'/'.join(shape.columns)}{unused}, and is scored by {how}"
            + (f" over {counted(len(labels), 'label')}" if labels else "")
        )
        return "rouge_l_unicode" if metric == "rouge_l" else metric, labels

    def _instruction(self, labels: tuple[str, ...]) -> str:
        if self.settings.instruction is not None:
            return self.settings.instruction.strip()
        if self.source.definition or self.shapes[self.main_split].instruction:
            return self.source.definition or ""
        # Without one, the model could not tell two tasks apart.
        options = f" Choose one of: {', '.join(labels)}." if 0 < len(labels) <= MAX_GUESSED_LABELS else ""
        instruction = f"Task: {self.name}.{options}"
        self.notes.append(f'is given the instruction "{instruction}"')
        return instruction
