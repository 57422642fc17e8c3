"""CSV and TSV files as people save them. Task files and score files are both read here."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from cl_sweep.errors import UserError

DELIMITERS = (",", ";", "\t", "|")
HEADER_WITHIN_LINES = 50
FIELD_LIMIT = 2**23


def column_key(name: object) -> str:
    """Case and stray spaces make no difference to a column's name."""
    return "_".join(str(name).replace("\ufeff", "").casefold().split())


@contextmanager
def open_text(path: Path, encoding: str, setting: str | None) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        other_way = f", or name its encoding: {setting}cp1252 for Excel's western CSV, {setting}utf-16 for Unicode Text"
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig')} text.\nSave it as UTF-8{other_way if setting else ''}."
        ) from error


def read_rows(
    file: TextIO,
    path: Path,
    is_header: Callable[[Sequence[str]], bool],
    wanted: str,
    quotes_setting: str | None = None,
    quotes: bool = True,
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's line number, the header and the row's cells, as text.

    The header is the first line that, split at one of the usual delimiters, holds the columns that the caller needs.
    That settles the delimiter and any title above it without a guess.
    """
    top = list(islice(file, HEADER_WITHIN_LINES))
    csv.field_size_limit(FIELD_LIMIT)
    splits = [
        (
            at,
            delimiter,
            [column_key(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])],
        )
        for at, line in enumerate(top)
        for delimiter in DELIMITERS
    ]
    found = next((split for split in splits if is_header(split[2])), None)
    if found is None:
        first = next((line.strip() for line in top if line.strip()), None)
        if first is None:
            raise UserError(f"{path} is empty.")
        raise UserError(f"{path} has no header row with the columns needed; it begins {first[:80]!r}.\n{wanted}")
    at, delimiter, header = found
    while not header[-1]:
        header.pop()

    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(
        chain(top[at + 1 :], file), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    line, first_name = at + 2, header[0]
    try:
        for cells in reader:
            if len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, row {line}: {len(cells)} cells, but the header has {len(header)}. "
                    f"Put double quotes around a cell that holds {delimiter!r}."
                )
            # Files that were joined end to end repeat their header.
            repeats_header = (
                cells and column_key(cells[0]) == first_name and list(map(column_key, cells[: len(header)])) == header
            )
            if "".join(cells).strip() and not repeats_header:
                yield line, header, cells
            line = at + 2 + reader.line_num
    except csv.Error as error:
        way_out = f", or set {quotes_setting} if quotes are plain text in this file" if quotes_setting else ""
        cause = "a cell is far over 1 MB, or its quote" if "field limit" in str(error) else "a quote"
        raise UserError(
            f"{path}, row {line}: {cause} is not closed where its cell ends. Double any quote inside a quoted cell{way_out}."
        ) from error


def column_index(header: Sequence[str], name: str, path: Path) -> int:
    if header.count(name) > 1:
        raise UserError(f"{path} has {header.count(name)} columns called '{name}'. Rename all but one.")
    return header.index(name)
