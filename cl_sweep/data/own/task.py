"""One of the user's tasks: its examples, its split, its instruction, and the checksums of all that."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.console import counted
from cl_sweep.data.own.answers import MAX_GUESSED_LABELS, Splits, as_normalized, letter_the_choices, settle_metric
from cl_sweep.data.own.examples import example_of
from cl_sweep.data.own.layout import EVALUATION_WORD
from cl_sweep.data.own.records import RecordReader
from cl_sweep.data.own.shapes import BOOKKEEPING, Shape, choose_shape
from cl_sweep.data.tasks import Remarks, Selection, TextExample, TextTask, select_rows, train_order
from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import VERSIONS, normalized
from cl_sweep.seeds import shuffled

SPLIT_SHARE, MAX_SPLIT_ROWS = 0.2, 1000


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
        aside, is_regrouped = _set_aside(train, shuffled(range(len(train)), "split", name), size)
        remarks.note(f"has no file to score on, so a seeded split sets aside {len(aside)} of its {len(train)} rows")
        scored, train = [train[at] for at in sorted(aside)], [row for at, row in enumerate(train) if at not in aside]
        reading += [sorted(aside)] if is_regrouped else []
    holdout = None
    if 0 < selection.holdout < len(train):
        holdout, is_regrouped = _set_aside(train, train_order(name, len(train))[::-1], selection.holdout)
        reading += [sorted(holdout)] if is_regrouped else []
    reading += [VERSIONS[metric]] if metric in VERSIONS else []
    if (scored_by := as_normalized(metric, normalize, splits)) != normalized(metric, normalize):
        remarks.note("keeps its punctuation in exact match, since that tells its answers apart")
        reading.append(scored_by)

    checksums = {it: _checksum((row.instruction, row.input, row.references) for row in splits[it]) for it in splits}
    task = TextTask(name, instruction, scored_by, labels, tuple(remarks.notes), tuple(remarks.warnings))
    return select_rows(task, train, scored, selection, holdout), checksums | {"reading": _checksum([tuple(reading)])}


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


def _set_aside(rows: Sequence[TextExample], order: list[int], size: int) -> tuple[set[int], bool]:
    """Takes each input in turn whose copies all fit. It also tells if that is other than the first `size` rows."""
    inputs = [hash(row.input_key) for row in rows]
    copies, taken, room = Counter(inputs), set(), size
    if len(copies) == 1:  # nothing can be kept apart, and the run warns of the overlap
        return set(order[:size]), False
    for key in dict.fromkeys(inputs[at] for at in order):
        if copies[key] <= room:
            taken.add(key)
            room -= copies[key]
    taken = taken or {min((inputs[at] for at in order), key=copies.__getitem__)}
    aside = {at for at, key in enumerate(inputs) if key in taken}
    return aside, aside != set(order[:size])


def _checksum(items: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(ascii, items)).encode()).hexdigest()
