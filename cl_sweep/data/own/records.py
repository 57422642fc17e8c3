"""The records of a task's files or dataset, one at a time, so that a large file is never held whole."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.console import counted
from cl_sweep.data.delimited import Layout, Table, column_index, column_key, open_text
from cl_sweep.data.own.dataset import dataset_rows, load_dataset, match_splits
from cl_sweep.data.own.discovery import FORMAT_NAMES
from cl_sweep.data.own.known_shapes import (
    ANSWER_COLUMNS,
    CHAT_COLUMNS,
    choose_shape,
    fitting_shapes,
    named_columns,
    wanted_columns,
)
from cl_sweep.data.own.remarks import Remarks
from cl_sweep.data.own.values import is_chat
from cl_sweep.errors import UserError, first_line

Records = Iterator[tuple[str, dict[str, Any]]]  # where each record is, and its values by column

# Of a JSON file that wraps its examples: Natural Instructions', BIG-bench's, and what people write.
INSTRUCTION_KEYS = ("definition", "task_prefix", "instruction", "instructions", "system", "system_prompt", "prompt")
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # files that were joined end to end have several byte order marks


class _RepeatedKey(Exception):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _RepeatedKey(max(keys, key=keys.count))
    return mapping


# Numbers stay as they were typed.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)


class TaskSource:
    def __init__(self, task: OwnTaskSettings, remarks: Remarks) -> None:
        self.task, self.remarks = task, remarks
        # For this task alone: named for the whole stream, an encoding would garble the files that are UTF-8.
        self.encoding_setting = f"{remarks.key('encoding')}="
        # Known once the files have been read.
        self.instruction = ""
        self.is_published = task.dataset is not None  # so its user cannot fix a row
        self.has_no_header = False

        self.datasets: dict[str, Any] = {}
        if task.dataset:
            loaded = load_dataset(task.dataset)
            names = match_splits(task.dataset, list(loaded), task.splits)
            self.datasets = {split: loaded[name] for split, name in names.items()}
            if others := [name for name in loaded if name not in names.values()]:
                say = remarks.note if "train" in names else remarks.warn
                say(f"does not read its dataset's {', '.join(others)}; train:, dev: and test: choose the splits")

    @property
    def splits(self) -> set[str]:
        return {*self.task.files, *self.datasets}

    def name_of(self, split: str) -> str:
        return f"{self.task.dataset.path} ({split})" if self.task.dataset else str(self.task.files[split][0])

    def records(self, split: str) -> Records:
        if self.datasets:
            yield from _numbered(dataset_rows(self.datasets[split]), self.name_of(split))
        for path in self.task.files.get(split, ()):
            suffix = path.suffix.lower()
            if suffix in (".csv", ".tsv", ".txt"):
                yield from self._delimited(path)
            elif suffix in (".jsonl", ".ndjson"):
                yield from self._json_lines(path)
            elif suffix == ".json":
                yield from self._json(path)
            elif suffix == ".parquet":
                yield from _parquet(path)
            else:
                raise UserError(f"{path} cannot be read. Save it as {FORMAT_NAMES}.")

    def listed_labels(self) -> list[str]:
        """O-LoRA's labels.json."""
        if (path := self.task.labels_file) is None:
            return []
        labels = next(_json_values(self._read(path), path), None)
        if not (isinstance(labels, list) and labels and all(isinstance(label, str) for label in labels)):
            raise UserError(f'{path} should be a list of labels, such as ["yes", "no"].')
        return [label.strip() for label in labels]

    def _read(self, path: Path) -> str:
        with open_text(path, self.task.encoding, self.encoding_setting) as file:
            return file.read()

    def _delimited(self, path: Path) -> Records:
        with open_text(path, self.task.encoding, self.encoding_setting) as file:
            table = Table(file, path, self.task.quotes, "stream.quotes")
            layout = self._layout(table)
            for name in choose_shape(layout.header, self.task, str(path)).columns:
                if name in layout.header:
                    column_index(layout.header, name, path)
            for line, header, cells in table.rows(layout):
                if len(cells) < len(header):
                    raise UserError(
                        f"{path}, row {line}: '{header[-1]}' is missing, or cells have shifted: the row has "
                        f"{len(cells)} of {len(header)}.\nGive it a cell for each column{table.or_plain_quotes}."
                    )
                yield f"{path}, row {line}", dict(zip(header, cells, strict=False))

    def _layout(self, table: Table) -> Layout:
        task, named, name = self.task, named_columns(self.task), table.path.name
        if task.output and len(named) > 1 and all(column.isdecimal() for column in named):
            answer = int(named[-1])
            layout = table.by_position(max(map(int, named)) + 1, lambda cells: cells[answer] in ANSWER_COLUMNS)
            if layout:
                self.has_no_header |= not layout.lines_above
                first = "from the row below its header" if layout.lines_above else "with no header row"
                self.remarks.note(f"reads {name} by position, {first}")
                return layout
        layout = table.find_header(lambda header: bool(fitting_shapes(header, task)), wanted_columns(task, True))
        if title := [line for line in table.top[: layout.lines_above - 1] if line.strip(",;|\t \n")]:
            self.remarks.note(f"skips {counted(len(title), 'line')} above the header of {name}")
        return layout

    def _json_lines(self, path: Path) -> Records:
        with open_text(path, self.task.encoding, self.encoding_setting) as file:
            for number, line in enumerate(file, 1):
                for row in _json_values(line, path, number):
                    yield _record(f"{path}, row {number}", row)

    def _json(self, path: Path) -> Records:
        """One document, or one for each row, as `datasets` saves under this suffix."""
        values = _json_values(self._read(path), path)
        first = list(islice(values, 2))
        rows = self._unwrapped(first[0], path) if len(first) == 1 else chain(first, values)
        return _numbered(rows, str(path))

    def _unwrapped(self, document: Any, path: Path) -> list[Any]:
        if isinstance(document, list):
            return document
        if not isinstance(document, dict):
            raise UserError(f"{path} should hold a list of examples.")
        _, parts = _record(str(path), document)
        lists = [key for key, part in parts.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
        if isinstance(parts.get("instances"), list):
            lists, self.is_published = ["instances"], True
        if len(lists) != 1 or (lists[0] in CHAT_COLUMNS and is_chat(parts[lists[0]])):
            return [document]
        rows = parts.pop(lists[0])
        self._take_instruction(parts, path)
        if unread := [key for key, part in parts.items() if part]:
            self.remarks.note(f"does not read these keys of {path.name}: {', '.join(unread)}")
        return rows

    def _take_instruction(self, parts: dict[str, Any], path: Path) -> None:
        """Removes it from the parts. Of several wordings, the first counts."""
        key = next((key for key in INSTRUCTION_KEYS if parts.get(key) and isinstance(parts[key], str | list)), None)
        if key is None or self.task.instruction is not None:
            return
        first, *parts[key] = parts[key] if isinstance(parts[key], list) else [parts[key]]
        self.instruction = self.instruction or str(first).strip()
        if self.instruction != str(first).strip():
            self.remarks.warn(
                f"has another '{key}' in {path.name} than in its first file, which alone counts. "
                f"Choose one with {self.remarks.key('instruction')}="
            )


def _json_values(text: str, path: Path, row: int | None = None) -> Iterator[Any]:
    end = 0
    while (start := BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"row {row}" if row else f"line {error.lineno}"
            hint = " JSON Lines has one whole object on each line." if row else ""
            raise UserError(f"{path}, {where}: not valid JSON ({error.msg}, column {error.colno}).{hint}") from error
        except _RepeatedKey as error:
            where = f"{path}, row {row}" if row else str(path)
            raise UserError(f"{where}: an object has the key '{error}' twice. Keep one.") from error
        yield value


def _numbered(rows: Iterable[Any], source: str) -> Records:
    return (_record(f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _record(where: str, row: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(row, dict):
        raise UserError(f'{where}: an example should be an object, such as {{"input": "...", "output": "..."}}.')
    record = dict(zip(_keys(tuple(row)), row.values(), strict=True))
    if len(record) < len(row):
        raise UserError(f"{where}: two of the keys {', '.join(row)} differ only in case or spaces. Rename one.")
    return where, record


@lru_cache(maxsize=64)
def _keys(names: tuple[str, ...]) -> list[str]:
    return [column_key(name) for name in names]


def _parquet(path: Path) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            yield from _numbered((row for batch in file.iter_batches(1024) for row in batch.to_pylist()), str(path))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}.") from error
