"""One of the user's tasks. Every row is checked and counted first; then those that a run uses are read again."""

import hashlib
from collections.abc import Iterator

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.console import counted
from cl_sweep.data.own import answers, splitting
from cl_sweep.data.own.answers import MAX_GUESSED_LABELS, Labels
from cl_sweep.data.own.discovery import EVALUATION_WORD
from cl_sweep.data.own.records import TaskSource
from cl_sweep.data.own.remarks import Remarks, listing
from cl_sweep.data.own.rows import TaskRows
from cl_sweep.data.own.shapes import Row
from cl_sweep.data.own.splitting import SetAside
from cl_sweep.data.own.survey import Survey, plain_number
from cl_sweep.data.own.values import LETTERS
from cl_sweep.data.tasks import Selection, TextExample, TextTask, select_rows
from cl_sweep.errors import UserError
from cl_sweep.metrics import Metric
from cl_sweep.metrics.registry import VERSIONS, normalized

METRIC_NAMES = {"exact_match": "exact match", "rouge_l": "ROUGE-L"}


class TaskReader:
    def __init__(self, name: str, settings: OwnTaskSettings, normalize: str | None) -> None:
        self.name, self.settings, self.normalize = name, settings, normalize
        self.remarks = Remarks(name)
        self.source = TaskSource(settings, self.remarks)
        self.rows = TaskRows(self.source, settings, self.remarks)
        self.main = "train"  # the split that settles the metric and the labels
        self.surveys: dict[str, Survey] = {}
        # How answers are rewritten.
        self.first_index: int | None = None
        self.has_plain_numbers = False
        self.respellings: dict[str, dict[str, str]] = {}  # by split

    def read(self, split: str, selection: Selection) -> tuple[TextTask, dict[str, str]]:
        """The task, and checksums of its rows as read: how a file was saved, and where, makes no difference."""
        evaluated = self._choose_splits(split, selection)
        self._survey(*dict.fromkeys((self.main, evaluated or self.main)))
        inputs = self.surveys["train"].inputs.tolist() if "train" in self.surveys else []
        set_aside = SetAside() if evaluated else self._seeded_split(inputs)
        inputs = [key for row, key in enumerate(inputs) if row not in set_aside.rows]
        holdout = splitting.holdout(self.name, selection.holdout, inputs)
        if holdout.is_regrouped:
            self.remarks.note(
                f"holds out {counted(len(holdout.rows), 'row')}, so that copies of an input stay together"
            )

        metric, labels = self._settle_answers()
        instruction = self._instruction(labels)
        self._remark_on_rows(labels, is_trained=selection.train_limit != 0)
        # What was added later counts only where it applies, so that other runs keep their hashes.
        later: list[object] = [sorted(part.rows) for part in (set_aside, holdout) if part.is_regrouped]
        later += [VERSIONS[metric]] if metric in VERSIONS else []
        if (scored_by := self._normalized(metric)) != normalized(metric, self.normalize):
            self.remarks.note("keeps its punctuation in exact match, since that tells its answers apart")
            later.append(scored_by)
        checksums = {name: survey.checksum for name, survey in self.surveys.items()}
        checksums["reading"] = hashlib.sha256(ascii((instruction, metric, labels, *later)).encode()).hexdigest()

        train = (row for at, row in enumerate(self._examples("train") if inputs else ()) if at not in set_aside.rows)
        if evaluated:
            scored, scored_rows = self._examples(evaluated), self.surveys[evaluated].rows
        else:
            scored = (row for at, row in enumerate(self._examples("train")) if at in set_aside.rows)
            scored_rows = len(set_aside.rows)
        remarks = tuple(self.remarks.notes), tuple(self.remarks.warnings)
        task = TextTask(self.name, instruction, scored_by, labels, *remarks)
        held = holdout.rows if holdout.is_regrouped else None
        return select_rows(task, train, len(inputs), scored, scored_rows, selection, held), checksums

    def _choose_splits(self, asked: str, selection: Selection) -> str | None:
        """The split to evaluate on. With eval.split=holdout too, so that tuning trains on the final run's rows."""
        candidates = ("dev", "test") if asked == "dev" else ("test", "dev")
        evaluated = next((name for name in candidates if name in self.source.splits), None)
        if selection.train_limit == 0:
            self.main = evaluated or "train"
            why = "is held out" if "train" in self.source.splits else "has no train split"
            self.remarks.note(f"{why}, so it is evaluated and never trained on")
        if evaluated and asked not in (evaluated, "holdout"):
            self.remarks.note(f"has no {asked} file, so it is scored on {evaluated}")
        return evaluated

    def _survey(self, *splits: str) -> None:
        for split in splits:
            self.surveys[split] = Survey(self._rewritten(split))
            if not self.surveys[split].rows:
                raise UserError(f"{self.source.name_of(split)} has no examples with an answer. Add some, or remove it.")
            shape, main = self.rows.first_shapes[split], self.rows.first_shapes[self.main]
            if shape.instruction != main.instruction:
                raise UserError(
                    f"{self.source.name_of(split)} reads as {'/'.join(shape.columns)}, but train as "
                    f"{'/'.join(main.columns)}. Give both the same columns."
                )

    def _rewritten(self, split: str) -> Iterator[Row]:
        respellings = self.respellings.get(split, {})
        for row in self.rows.of(split):
            if self.first_index is not None:
                row = answers.with_letters(row, self.first_index, self.remarks.key("choice_answer"))
            if respellings:
                row = row._replace(references=tuple(respellings.get(answer, answer) for answer in row.references))
            if self.has_plain_numbers:
                row = row._replace(references=tuple(map(plain_number, row.references)))
            yield row

    def _examples(self, split: str) -> Iterator[TextExample]:
        for number, row in enumerate(self._rewritten(split), 1):
            name = f"{self.name}-{split}-{number}"
            yield TextExample(name, row.input, row.references, row.instruction, row.where, row.turns)

    def _seeded_split(self, inputs: list[int]) -> SetAside:
        if len(inputs) < 2:
            raise UserError(
                f"{self.source.name_of('train')} has one row and no test file beside it. Add rows, or that file."
            )
        split = splitting.seeded_split(self.name, inputs)
        self.remarks.note(
            f"has no file to score on, so a seeded split sets aside {len(split.rows)} of its {len(inputs)} train rows"
            + (", with all copies of an input on one side" if split.is_regrouped else "")
            + f"; {self.remarks.key('test')}= names such a file"
        )
        return split

    def _settle_answers(self) -> tuple[Metric, tuple[str, ...]]:
        """The metric and the labels. Where answers are rewritten for them, the rows are surveyed again."""
        asked, remarks = self.settings.metric, self.remarks
        self.first_index = answers.first_choice_index([*self.surveys.values()], self.settings.choice_answer, remarks)
        if self.first_index is not None:
            self._survey(*self.surveys)
        main, is_label_column = self.surveys[self.main], self.rows.first_shapes[self.main].output == "label"
        matched_by = self._normalized("exact_match" if asked in (None, "choice") else str(asked))
        found = Labels(main, self.source.listed_labels(), matched_by)
        if found.listed and (unlisted := sorted(a for a in main.answers if found.key(a) not in found.listed)):
            raise UserError(f"{self.settings.labels_file} lacks the label {unlisted[0]!r} of the train file. Add it.")

        has_labels = found.exist(is_label_column)
        metric, reason = (
            (asked, "") if asked else answers.choose_metric([*self.surveys.values()], has_labels, is_label_column)
        )
        is_exact = answers.is_exact(metric, main.answers)
        labels = found.names() if is_exact and has_labels else ()
        remarks.note(
            f"reads {self.rows.describe_columns()}, and is scored by {METRIC_NAMES.get(metric, metric)}"
            + (f" over {counted(len(labels), 'label')}" if labels else "")
            + (f", as {reason}; {remarks.key('metric')}= changes that" if reason else "")
        )
        if not asked and metric == "rouge_l":
            answers.warn_of_rouge(main, remarks)
        if labels:
            self._check_labels(found)
        if is_exact and found.fold:
            self._respell(found if labels else None)
        return "rouge_l_unicode" if metric == "rouge_l" else metric, labels

    def _normalized(self, metric: Metric) -> Metric:
        seen = (plain_number(answer) for survey in self.surveys.values() for answer in survey.answers)
        return normalized(metric, self.normalize, seen)

    def _respell(self, labels: Labels | None) -> None:
        self.has_plain_numbers = any(survey.counts["padded number"] for survey in self.surveys.values())
        self.respellings = {split: labels.respellings(survey) for split, survey in self.surveys.items() if labels}
        changes = {f"{old!r} as {new!r}": None for table in self.respellings.values() for old, new in table.items()}
        if changes or self.has_plain_numbers:
            self.remarks.note(
                f"reads {listing(list(changes)) or 'a number such as 3.0 as 3'}; "
                f"{self.remarks.key('metric')}=identical keeps answers as they are typed"
            )
            self._survey(*self.surveys)

    def _check_labels(self, labels: Labels) -> None:
        if strays := labels.strays():
            self.remarks.note(f"has labels that are no numbers: {listing(strays)}")
            self.remarks.warn(f"has numbers as labels, and {len(strays)} more that may stand for a missing value")
        for split, survey in self.surveys.items():
            unknown = [answer for answer in survey.answers if labels.key(answer) not in labels.by_key]
            if len(unknown) == len(survey.answers) and not survey.counts["choices"]:
                raise UserError(
                    f"{self.source.name_of(split)} shares no label with train: it has {unknown[0]!r}, and train has "
                    f"{labels.names()[0]!r}. Spell them alike, or remove the file."
                )
            if unknown:
                self.remarks.note(f"is scored on labels that train lacks: {listing(unknown)}")
                self.remarks.warn(f"has {counted(len(unknown), 'label')} in {split} that train lacks")

    def _instruction(self, labels: tuple[str, ...]) -> str:
        if self.settings.instruction is not None:
            return self.settings.instruction.strip()
        main = self.surveys[self.main]
        rows_have_their_own = (
            self.rows.first_shapes[self.main].instruction or main.counts["own instruction"] == main.rows
        )
        if self.source.instruction or rows_have_their_own:
            return self.source.instruction
        # Without one, the model could not tell two tasks apart.
        options = f" Choose one of: {', '.join(labels)}." if 0 < len(labels) <= MAX_GUESSED_LABELS else ""
        instruction = f"Task: {self.name}.{options}"
        self.remarks.note(f'is given the instruction "{instruction}"; {self.remarks.key("instruction")}= changes that')
        return instruction

    def _remark_on_rows(self, labels: tuple[str, ...], is_trained: bool) -> None:
        main, remarks = self.surveys[self.main], self.remarks
        self.rows.remark_on_unread(answers_are_letters=main.answers.keys() <= set(LETTERS))
        files = self.settings.files.get("train", ()) if is_trained else ()
        if any(path.stem == self.name for path in files) and EVALUATION_WORD.search(self.name):
            remarks.warn(
                "is trained on, though its name suggests a split for evaluation. List it in stream.held_out or, to "
                "train on it, make it the train file of a folder"
            )
        if main.share("list in a cell") >= answers.MANY:
            remarks.warn(
                "has answers that look like lists saved as text, and reads each as one answer, with its brackets. "
                "For alternatives, call the column answers"
            )
        if main.counts["several references"]:
            remarks.note("takes a list of answers as alternatives: it trains on the first and scores by the best")
        if count := sum(survey.counts["turns left"] for survey in self.surveys.values()):
            remarks.note(f"leaves out the turns after the assistant's last in {counted(count, 'conversation')}")
        first_answer_is_alone = next(iter(main.answers.values())) == 1 and main.rows >= 5 * len(labels)
        if self.source.has_no_header and labels and first_answer_is_alone:
            remarks.warn("has a label in its first row only. If that row is a header, name the columns as it does")
