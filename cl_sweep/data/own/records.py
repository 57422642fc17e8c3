"""A task's files or dataset as records: where each row is, and its values by column."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.data.own.layout import DATASET_FILE, SPLIT_NAMES
from cl_sweep.data.own.shapes import ANSWER_COLUMNS, NAME_THEM, choose_shape, column_key, fitting_shapes, named_columns
from cl_sweep.data.tasks import Remarks
from cl_sweep.errors import UserError, first_line
from cl_sweep.metrics.registry import PERPLEXITY

SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
HEADER_WITHIN_ROWS = 50
# Of a JSON object around the rows: Natural Instructions', BIG-bench's, and what people write.
INSTRUCTION_KEYS = ("definition", "task_prefix", "instruction", "instructions", "system", "system_prompt", "prompt")
JSON_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined end to end have several byte order marks

Rows = Iterable[tuple[int, Any]]  # each with its number in the file


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object has the key '{max(keys, key=keys.count)}' twice")
    return record


JSON = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)  # numbers stay as typed


class RecordReader:
    def __init__(self, task: OwnTaskSettings, remarks: Remarks) -> None:
        self.task, self.remarks = task, remarks
        self._name_the_separator = f"Set {remarks.key('separator')} to comma, semicolon, tab or bar, if need be."
        self.instruction = ""  # the files' own, once they have been read
        self.is_published = task.dataset is not None  # so its user cannot correct a row

    def sources(self, split: str) -> tuple[Path | str, ...]:
        return (f"{self.task.dataset.path} ({split})",) if self.task.dataset else self.task.files[split]

    def records(self, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
        has_no_other = [*(self.task.splits or self.task.files)] == ["train"]  # so some rows are set aside at random
        marked: set[str] = set()
        for source in self.sources(split):
            for number, row in self._file(source) if isinstance(source, Path) else self._dataset(split):
                where = f"{source}, row {number}"
                record = {column_key(key): value for key, value in row.items()} if isinstance(row, dict) else {}
                if not record or len(record) < len(row):
                    raise UserError(f"{where}: an example should be an object, whose keys differ in more than case.")
                if has_no_other and (own := SPLIT_NAMES.get(str(record.get("split")).strip().lower())):
                    marked.add(own)
                if {"train"} < marked:
                    raise UserError(f"{source} mixes splits in its column 'split'. Save a file for each split.")
                yield where, record

    def listed_labels(self) -> list[str]:
        """Those in a labels.json, as O-LoRA has."""
        labels = [label for _, label in self._file(self.task.labels_file)] if self.task.labels_file else []
        if not all(isinstance(label, str) for label in labels):
            raise UserError(f'{self.task.labels_file} should be a list of labels, such as ["yes", "no"].')
        return [label.strip() for label in labels]

    def _dataset(self, split: str) -> Rows:
        """A ClassLabel is read as its name; -1 is how `datasets` marks a label that is withheld."""
        assert self.task.dataset
        parts = _load_dataset(**asdict(self.task.dataset))
        if others := [name for name in parts if name not in self.task.splits.values()]:
            say = self.remarks.note if "train" in self.task.splits else self.remarks.warn
            say(f"does not read its dataset's {', '.join(others)}; train:, dev: and test: choose the splits")
        part = parts[self.task.splits[split]]
        classes = {column: feature.names for column, feature in part.features.items() if hasattr(feature, "int2str")}
        for number, row in enumerate(part.with_format("arrow")[:].to_pylist(), 1):
            yield number, row | {key: "" if row[key] in (-1, None) else classes[key][row[key]] for key in classes}

    def _file(self, path: Path) -> Rows:
        suffix = path.suffix.lower()
        try:
            if suffix == ".txt" and self.task.metric == PERPLEXITY:
                yield 1, {self.task.input or "text": path.read_text(self.task.encoding)}
            else:
                yield from (_parquet if suffix == ".parquet" else self._json if "json" in suffix else self._table)(path)
        except UnicodeError as error:
            key = self.remarks.key("encoding")  # for the whole stream, it would garble the files that are UTF-8
            raise UserError(
                f"{path} is not {self.task.encoding.removesuffix('-sig')} text.\nSave it as UTF-8, or name its "
                f"encoding: {key}=cp1252 for Excel's western CSV, {key}=utf-16 for Unicode Text."
            ) from error

    def _json(self, path: Path) -> Rows:
        """One document, or a value for each row."""
        text, values, end = path.read_text(self.task.encoding), [], 0
        while start := JSON_VALUE.search(text, end):
            try:
                value, end = JSON.raw_decode(text, start.start())
            except ValueError as error:
                line = text.count("\n", 0, start.start()) + 1
                raise UserError(f"{path}, from line {line} on, is not valid JSON: {error}.") from error
            values.append(value)
        return enumerate(self._unwrapped(values[0], path) if len(values) == 1 else values, 1)

    def _unwrapped(self, document: Any, path: Path) -> list[Any]:
        """The rows of a document that is their list, an object around that list, their columns, or the only row."""
        if not isinstance(document, dict):
            return document if isinstance(document, list) else [document]
        parts = {column_key(key): part for key, part in document.items()}
        lists = [key for key, part in parts.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
        for shape in fitting_shapes(parts, self.task) if path.suffix.lower() == ".json" else ():
            has_columns = all(isinstance(parts[it], list) for it in parts.keys() & {*shape.inputs, shape.output})
            if has_columns and shape.inputs and shape.inputs[0] not in lists:  # which would be a conversation's turns
                return _rows_of_columns({key: part for key, part in parts.items() if not isinstance(part, dict)}, path)
        if isinstance(parts.get("instances"), list):  # Natural Instructions
            lists, self.is_published = ["instances"], True
        if len(lists) != 1 or fitting_shapes(parts, self.task):
            return [document]
        key = next((key for key in INSTRUCTION_KEYS if parts.get(key) and isinstance(parts[key], str | list)), None)
        if key and self.task.instruction is None:
            instruction = str(parts[key][0] if isinstance(parts[key], list) else parts[key]).strip()
            self.instruction = self.instruction or instruction
            if instruction != self.instruction:
                self.remarks.warn(f"has another '{key}' in {path.name} than in the file that counts", "instruction")
        if unread := [other for other, part in parts.items() if part and other not in (key, *lists)]:
            self.remarks.note(f"does not read these keys of {path.name}: {', '.join(unread)}")
        return parts[lists[0]]

    def _table(self, path: Path) -> Rows:
        """By the csv module, since pandas and Arrow would pad a short row, or not say which line is at fault."""
        separator = SEPARATORS[self.task.separator or ("comma" if path.suffix.lower() == ".csv" else "tab")]
        rows = self._cells(path, separator)
        if not (top := list(islice(rows, HEADER_WITHIN_ROWS))):
            return
        header, start = self._header(path, top, separator)
        way_out = f"{self._name_the_separator} {NAME_THEM} Without a header, a COLUMN is its position, from 0."
        shape = choose_shape(header, self.task, f"{path}, split at {separator!r},", way_out)
        if twice := [name for name in shape.columns if header.count(name) > 1]:
            raise UserError(f"{path} has two columns called '{twice[0]}'. Rename one.")
        named, has_names = max(at for at, name in enumerate(header, 1) if name), not any(map(str.isdecimal, header))
        for line, cells in chain(top[start:], rows):
            if len(cells) != len(header) or "".join(cells[named:]).strip():
                raise UserError(
                    f"{path}, row {line}: its {len(cells)} cells do not line up with the {len(header)} columns.\nGive "
                    f"it a cell for each, quote any {separator!r}, or set stream.quotes=false if quotes are plain text."
                )
            if has_names and len(cells[0]) < 100 and set(map(column_key, cells)) == set(header):
                raise UserError(f"{path}, row {line}: the header comes again. Delete it, if its order is the same.")
            yield line, {name: cell for name, cell in zip(header, cells, strict=True) if name}

    def _cells(self, path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, each with the line on which it starts."""
        csv.field_size_limit(2**23)
        quoting: Any = csv.QUOTE_NONE if self.task.quotes is False else csv.QUOTE_MINIMAL
        line = 1
        with path.open(encoding=self.task.encoding) as file:
            reader = csv.reader(file, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
            try:
                for cells in reader:
                    if self.task.quotes is None and separator == "\t" and any("\n" in c and "\t" in c for c in cells):
                        raise csv.Error("it swallows whole rows; if that is meant, set stream.quotes=true")
                    if "".join(cells).strip():
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise UserError(
                    f"{path}, row {line}: a quoted cell does not end at a {separator!r} ({error}).\nClose the quote, "
                    f"or set stream.quotes=false if quotes are plain text. {self._name_the_separator}"
                    + (f" For raw text, set {self.remarks.key('metric')}=perplexity." if path.suffix == ".txt" else "")
                ) from error

    def _header(self, path: Path, top: list[tuple[int, list[str]]], separator: str) -> tuple[list[str], int]:
        """The columns' names or positions, and how many of the top rows are no data."""
        rows, wanted = [list(map(column_key, cells)) for _, cells in top], named_columns(self.task)
        by_position = self.task.output and len(wanted) > 1 and all(map(str.isdecimal, wanted))
        if by_position and max(map(int, wanted)) < len(rows[0]):
            is_unsettled = separator == "," and not self.task.separator
            if is_unsettled and any(all(other in "".join(cells) for _, cells in top) for other in ";\t|"):
                raise UserError(f"{path} could be split at commas or at another separator. {self._name_the_separator}")
            numbers = [name for name in rows[0] if name not in ("", "id", "index")]  # as pandas names its columns
            if set(wanted) <= set(numbers) and numbers == list(map(str, range(len(numbers)))):
                return rows[0], 1
            has_header = rows[0][int(wanted[-1])] in ANSWER_COLUMNS
            return list(map(str, range(len(rows[0])))), int(has_header)
        for at, names in enumerate(rows[:1] if by_position else rows):  # or a row of numbers would pass for a header
            if fitting_shapes(names, self.task):
                if at:
                    self.remarks.note(f"skips the lines above the header of {path.name}, which is line {top[at][0]}")
                return names, at + 1
        return rows[0], 1  # choose_shape says what it lacks


def _rows_of_columns(columns: dict[str, Any], path: Path) -> list[Any]:
    import pandas as pd

    try:
        return pd.DataFrame(columns, dtype=object).to_dict("records")
    except ValueError as error:
        raise UserError(
            f"{path} has a list for each column, but they differ in length. Save a list of rows."
        ) from error


def _parquet(path: Path) -> Rows:
    from pyarrow import ArrowException, parquet

    try:
        return enumerate(parquet.ParquetFile(path).read().to_pylist(), 1)
    except ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}.") from error


def _load_dataset(path: str, name: str | None = None, revision: str | None = None) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        is_saved = (Path(path) / DATASET_FILE).is_file()
        return datasets.load_from_disk(path) if is_saved else datasets.load_dataset(path, name, revision=revision)
    except Exception as error:  # `datasets` passes on the errors of the hub, of HTTP and of Arrow
        raise UserError(f"Cannot load the dataset {path}: {first_line(error)}. Check its name.") from error


@cache
def dataset_split_names(**dataset: str) -> tuple[str, ...]:
    """Remembered, since each run of a grid asks."""
    return tuple(_load_dataset(**dataset))
