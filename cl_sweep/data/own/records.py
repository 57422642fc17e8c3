"""The records of a task's file or `datasets` source, one at a time, so that a large file is never held whole."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.data.delimited import column_index, column_key, open_text, read_rows
from cl_sweep.data.own.discovery import FORMAT_NAMES, SPLIT_NAMES
from cl_sweep.data.own.shapes import choose_shape, fitting_shapes, wanted_columns
from cl_sweep.errors import UserError, first_line

Records = Iterator[tuple[str, dict[str, Any]]]  # where each record is, and its values by column

# Numbers stay as they were typed: 1.50 is not 1.5.
JSON = json.JSONDecoder(parse_int=str, parse_float=str)


class TaskSource:
    def __init__(self, name: str, task: OwnTaskSettings) -> None:
        self.task = task
        # For this task alone: named for the whole stream, an encoding would garble the files that are UTF-8.
        self.encoding_setting = f"stream.tasks.{name}.encoding="
        self.definition: str | None = None  # from a Natural Instructions file, once it has been read
        self.datasets = _load_dataset(task) if task.dataset else {}

    @property
    def splits(self) -> set[str]:
        return {*self.task.files, *self.datasets}

    def name_of(self, split: str) -> str:
        return f"{self.task.dataset.path} ({split})" if self.task.dataset else str(self.task.files[split][0])

    def records(self, split: str) -> Records:
        if self.datasets:
            yield from _dataset_records(self.datasets[split], self.name_of(split))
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

    def listed_labels(self) -> list[str] | None:
        """O-LoRA's labels.json."""
        if (path := self.task.labels_file) is None:
            return None
        with open_text(path, self.task.encoding, self.encoding_setting) as file:
            labels = _decode(file.read(), path)
        if not (isinstance(labels, list) and labels and all(isinstance(label, str) for label in labels)):
            raise UserError(f'{path} should be a list of labels, such as ["yes", "no"].')
        return [label.strip() for label in labels]

    def _delimited(self, path: Path) -> Records:
        task, columns = self.task, None
        with open_text(path, task.encoding, self.encoding_setting) as file:
            for line, header, cells in read_rows(
                file,
                path,
                lambda header: bool(fitting_shapes(header, task)),
                wanted_columns(task),
                task.quotes,
                "stream.quotes",
            ):
                if columns is None:
                    columns = [name for name in choose_shape(header, task, str(path)).columns if name in header]
                    for name in columns:
                        column_index(header, name, path)
                yield f"{path}, row {line}", dict.fromkeys(header) | dict(zip(header, cells, strict=False))

    def _json_lines(self, path: Path) -> Records:
        with open_text(path, self.task.encoding, self.encoding_setting) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield _record(f"{path}, row {number}", _decode(line, path, number))

    def _json(self, path: Path) -> Records:
        with open_text(path, self.task.encoding, self.encoding_setting) as file:
            text = file.read()
        if _is_json_lines(text):  # as `datasets` saves under this suffix
            yield from self._json_lines(path)
            return
        document = _decode(text, path) if text.strip() else []
        if isinstance(document, dict):
            parts = {column_key(key): value for key, value in document.items()}
            lists = [part for part in parts.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
            if isinstance(parts.get("instances"), list):
                definition = parts.get("definition") or ""
                self.definition = (
                    self.definition or str(definition[0] if isinstance(definition, list) else definition).strip()
                )
                document = parts["instances"]
            elif len(lists) == 1:
                document = lists[0]
            else:
                document = [document]
        if not isinstance(document, list):
            raise UserError(f"{path} should hold a list of examples.")
        yield from _numbered(document, str(path))


def _is_json_lines(text: str) -> bool:
    first, _, rest = text.lstrip().partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")


def _decode(text: str, path: Path, row: int | None = None) -> Any:
    try:
        return JSON.decode(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        where = f"row {row}" if row else f"line {error.lineno}"
        hint = " JSON Lines has one whole object on each line." if row else ""
        raise UserError(f"{path}, {where}: not valid JSON ({error.msg}, column {error.colno}).{hint}") from error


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


def _load_dataset(task: OwnTaskSettings) -> dict[str, Any]:
    import datasets

    source = task.dataset
    assert source is not None
    datasets.disable_progress_bars()
    try:
        if (Path(source.path) / "dataset_dict.json").is_file():
            loaded = datasets.load_from_disk(source.path)
        else:
            loaded = datasets.load_dataset(source.path, source.name, revision=source.revision)
    except Exception as error:  # `datasets` passes on the errors of the hub, of HTTP and of Arrow
        raise UserError(
            f"Cannot load the dataset {source.path}: {first_line(error)}. Check its name and the network."
        ) from error
    names = {SPLIT_NAMES[name]: name for name in loaded if name in SPLIT_NAMES} | {"train": "train"} | task.splits
    for split, name in names.items():
        if name not in loaded:
            raise UserError(
                f"The dataset {source.path} has no split '{name}'. Set `{split}:` to one of {', '.join(loaded)}."
            )
    return {split: loaded[name] for split, name in names.items()}


def _dataset_records(dataset: Any, source: str) -> Records:
    """A ClassLabel is read as its name; -1 is how `datasets` marks a label that is withheld."""
    named = {column: feature.names for column, feature in dataset.features.items() if hasattr(feature, "int2str")}

    def with_names(row: dict[str, Any]) -> dict[str, Any]:
        return row | {key: "" if row[key] in (-1, None) else names[row[key]] for key, names in named.items()}

    batches = dataset.with_format("arrow").iter(1024)
    return _numbered((with_names(row) for batch in batches for row in batch.to_pylist()), source)
