"""One of the user's tasks: its examples, its split, its instruction, and the checksums of all that."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.console import counted
from cl_sweep.data.own.answers import MAX_GUESSED_LABELS, Splits, as_normalized, letter_the_choices, settle_metric
from cl_sweep.data.own.examples import example_of
from cl_sweep.data.own.layout import EVALUATION_WORD
from cl_sweep.data.own.records import RecordReader
from cl_sweep.data.own.shapes import BOOKKEEPING, Shape, choose_shape, fitting_shapes
from cl_sweep.data.tasks import Remarks, Selection, TextExample, TextTask, holdout_with_copies, select_rows, set_aside
from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import PERPLEXITY, VERSIONS, normalized
from cl_sweep.seeds import shuffled

SPLIT_SHARE, MAX_SPLIT_ROWS = 0.2, 1000
ROW_CHARACTERS, LEAST_CHARACTERS = 2000, 200  # of a single document: what counts as a row, and what can be divided


def read_task(
    name: str, settings: OwnTaskSettings, split: str, normalize: str | None, selection: Selection
) -> tuple[TextTask, dict[str, str]]:
    """The checksums are of the rows as read, so how a file was saved, and where, makes no difference."""
    remarks, present = Remarks(name), settings.splits or settings.files
    # With eval.split=holdout too, so that tuning trains on the final run's rows.
    evaluated = next((it for it in ("dev" if split == "dev" else "test", "test", "dev") if it in present), None)
    if evaluated and split not in (evaluated, "holdout"):
        remarks.note(f"has no {split} file, so it is scored on {evaluated}")
    if selection.train_limit == 0:
        remarks.note("is held out or has no train split, so it is evaluated and never trained on")
    elif EVALUATION_WORD.search(name) and name in (path.stem for path in settings.files.get("train", ())):
        remarks.warn("is trained on, though its name suggests a split for evaluation. List it in stream.held_out")
    main = evaluated if evaluated and selection.train_limit == 0 else "train"

    reader = RecordReader(settings, remarks)
    if settings.metric == PERPLEXITY:
        splits = {it: list(_documents(reader, it)) for it in dict.fromkeys((main, evaluated or main))}
        checksums = {it: _checksum(row.input for row in splits[it]) for it in splits} | {"reading": PERPLEXITY}
        return _raw_text(splits.get("train", []), splits[evaluated] if evaluated else [], selection, remarks), checksums
    splits, shape = _examples(reader, dict.fromkeys((main, evaluated or main)))
    letter_the_choices(splits, settings.choice_answer, remarks)
    metric, labels = settle_metric(splits, reader, normalize, is_label_column=shape.output == "label")
    instruction = reader.instruction if settings.instruction is None else settings.instruction.strip()
    has_own = instruction or shape.instruction or all(row.instruction for row in splits[main])
    if settings.instruction is None and not has_own:  # without one, the model could not tell two tasks apart
        options = f" Choose one of: {', '.join(labels)}." if 0 < len(labels) <= MAX_GUESSED_LABELS else ""
        instruction = f"Task: {name}.{options}"
        remarks.note(f'is given the instruction "{instruction}"', "instruction")

    reading: list[object] = [instruction, metric, labels]  # the rest joins these only where it applies
    train, scored = splits.get("train", []), splits[evaluated] if evaluated else []
    if not evaluated:
        if len(train) < 2:
            raise UserError(f"{reader.sources('train')[0]} has one row and no test file. Add rows, or that file.")
        size = min(math.ceil(SPLIT_SHARE * len(train)), MAX_SPLIT_ROWS)
        aside, is_regrouped = set_aside(train, shuffled(range(len(train)), "split", name), size)
        remarks.note(f"has no file to score on, so a seeded split sets aside {len(aside)} of its {len(train)} rows")
        scored, train = [train[at] for at in sorted(aside)], [row for at, row in enumerate(train) if at not in aside]
        reading += [sorted(aside)] if is_regrouped else []
    holdout, is_regrouped = holdout_with_copies(name, train, selection.holdout)
    reading += [sorted(holdout)] if holdout and is_regrouped else []
    reading += [VERSIONS[metric]] if metric in VERSIONS else []
    if (scored_by := as_normalized(metric, normalize, splits)) != normalized(metric, normalize):
        remarks.note("keeps its punctuation in exact match, since that tells its answers apart")
        reading.append(scored_by)

    checksums = {it: _checksum((row.instruction, row.input, row.references) for row in splits[it]) for it in splits}
    task = TextTask(name, instruction, scored_by, labels, tuple(remarks.notes), tuple(remarks.warnings))
    return select_rows(task, train, scored, selection, holdout), checksums | {"reading": _checksum([tuple(reading)])}


def _documents(reader: RecordReader, split: str) -> Iterator[TextExample]:
    number, with_answers = 0, replace(reader.task, metric=None)
    for where, record in reader.records(split):
        text = record[choose_shape(record, reader.task, where).output] or ""
        # UTF-16 passes for UTF-8 that is full of NULs, and JSON can hold half of an escaped character.
        if not isinstance(text, str) or 4 * text.count("\0") > len(text) or re.search("[\ud800-\udfff]", text):
            raise UserError(f"{where} is not plain text. Check stream.encoding, or name another column as the input.")
        if not (number or reader.task.input) and fitting_shapes(record, with_answers):
            reader.remarks.warn("is read as raw text, though its rows seem to have answers", "input")
        if text.strip():
            yield TextExample(f"{reader.remarks.task}-{split}-{(number := number + 1)}", text, ("",), where=where)
    if not number:
        raise UserError(f"{reader.sources(split)[0]} has no text. Add some, or remove it.")


def _raw_text(train: list[TextExample], scored: list[TextExample], selection: Selection, remarks: Remarks) -> TextTask:
    """Documents are chosen here, and no more than the limits. The encoder applies the limits to their windows."""
    name, is_one_document, holdout = remarks.task, len(train) == 1, selection.holdout

    def divided(rows: list[TextExample], most: int, use: str) -> tuple[list[TextExample], list[TextExample]]:
        if len(rows) > 1:
            size = min(math.ceil(SPLIT_SHARE * len(rows)), most)
            aside = set_aside(rows, shuffled(range(len(rows)), use, name), size)[0]
            return [row for at, row in enumerate(rows) if at not in aside], [rows[at] for at in sorted(aside)]
        if len(text := rows[0].input) < LEAST_CHARACTERS or not is_one_document:
            raise UserError(f"{name} has too little text to set some aside for {use}. Add documents, or a test file.")
        at = len(text) - min(int(SPLIT_SHARE * len(text)), most * ROW_CHARACTERS)
        at = next((near for near in range(at, at - 30, -1) if text[near].isspace()), at)
        end = replace(rows[0], id=f"{rows[0].id}-{use}", input=text[at:])
        return [replace(rows[0], input=text[:at], goes_on=True)], [end]

    remarks.note("is raw text, whose score is 100 / perplexity; train.limit and eval.limit count its windows")
    if not scored:
        train, scored = divided(train, MAX_SPLIT_ROWS, "evaluation")
        left, taken = (sum(len(row.input) for row in rows) for rows in (train, scored))
        remarks.note(f"has no file to score on, so it sets aside {taken:,} of its {left + taken:,} characters")
    kept, aside = divided(train, holdout, "holdout") if holdout else (train, [])
    evaluated = min(selection.eval_limit or holdout, holdout) if selection.scores_holdout else selection.eval_limit
    task = TextTask(name, "", PERPLEXITY, (), tuple(remarks.notes), tuple(remarks.warnings))
    task = select_rows(task, aside + kept, scored, replace(selection, holdout=len(aside)), range(len(aside)))
    return replace(task, train_rows=len(train), window_limits=(selection.train_limit, evaluated, holdout))


def _examples(reader: RecordReader, names: Iterable[str]) -> tuple[Splits, Shape]:
    """The examples of these splits, and the first one's shape. It tells of each row and column that is not read."""
    settings, remarks = reader.task, reader.remarks
    splits: Splits = {name: [] for name in names}
    shapes: dict[tuple[str, ...], Shape] = {}  # the objects of a JSON file need not all have the same keys
    unread: dict[str, list[str]] = defaultdict(list)
    for split, rows in splits.items():
        left_out = 0
        for where, record in reader.records(split):
            shape = shapes[tuple(record)] = shapes.get(tuple(record)) or choose_shape(record, settings, where)
            if not rows and shape.instruction != next(iter(shapes.values())).instruction:
                raise UserError(f"{where}: either it or train has an 'instruction'. Give both the same columns.")
            for column in record.keys() - shape.columns:
                if record[column] not in (None, "", [], {}):
                    unread[column].append(str(record[column]))
            example = example_of(record, shape, settings.template, where)
            if example.references:
                rows.append(replace(example, id=f"{remarks.task}-{split}-{len(rows) + 1}", where=where))
            elif reader.is_published:
                left_out += 1
            else:
                raise UserError(f"{where}: '{shape.output}' is empty. Fill it in, or delete the row.")
        if left_out:
            remarks.note(f"leaves out {counted(left_out, 'row')} of {split} with no answer")
        if not rows:
            raise UserError(f"{reader.sources(split)[0]} has no examples with an answer. Add some, or remove it.")
    read = dict.fromkeys(column for keys, shape in shapes.items() for column in shape.columns if column in keys)
    remarks.note(f"reads {'/'.join(read)}" + (f" (not {', '.join(sorted(unread)[:20])})" if unread else ""))
    lost = sorted(column for column, values in unread.items() if not _is_bookkeeping(column, values))
    if lost and not settings.template:
        # An export withholds the names that follow these words.
        remarks.warn(f"does not read the column{'s' if len(lost) > 1 else ''} {', '.join(lost[:20])}", "template")
    return splits, next(iter(shapes.values()))


def _is_bookkeeping(column: str, values: list[str]) -> bool:
    """A source that changes with the row may be the text to translate, and such a subject an e-mail's."""
    may_be_text = column.endswith(("source", "subject")) and len(set(values)) > max(1, len(values) / 2)
    return bool(BOOKKEEPING.fullmatch(column)) and not may_be_text


def _checksum(items: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(ascii, items)).encode()).hexdigest()
