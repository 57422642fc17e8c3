"""CSV and TSV files as people save them. Task files and score files are both read here."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from cl_sweep.errors import UserError

DELIMITERS = (",", ";", "\t", "|")
HEADER_WITHIN_LINES = 50
HEADER_CHARACTERS = 100_000
FIELD_LIMIT = 2**23


def column_key(name: object) -> str:
    """Case and stray spaces make no difference to a column's name."""
    return "_".join(str(name).replace("\ufeff", "").strip('"').casefold().split())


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


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: list[str]
    lines_above: int  # the first row of data
    has_names: bool = True  # or else the header holds the columns' positions


class Table:
    """An open file's cells, as text. pandas and Arrow would pad a short row, or not say which line is at fault."""

    def __init__(self, file: TextIO, path: Path, quotes: bool | None = None, quotes_setting: str | None = None) -> None:
        csv.field_size_limit(FIELD_LIMIT)
        self.file, self.path, self.quotes, self.quotes_setting = file, path, quotes, quotes_setting
        self.top = list(islice(file, HEADER_WITHIN_LINES))
        if not "".join(self.top).strip():
            raise UserError(f"{path} is empty.")
        self.or_plain_quotes = (
            f", or set {quotes_setting}=false if quotes are plain text here" if quotes_setting else ""
        )

    def find_header(self, is_header: Callable[[Sequence[str]], bool], wanted: str) -> Layout:
        """The first line that holds the columns needed. That settles the delimiter, and any title, without a guess."""
        for number, line in enumerate(self.top, 1):
            for delimiter in DELIMITERS:
                cells = next(csv.reader([line[:HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
                if is_header(header := list(map(column_key, cells))):
                    return Layout(delimiter, header, number)
        first = next(line.strip() for line in self.top if line.strip())
        raise UserError(f"{self.path} has no header row with the columns needed; it begins {first[:80]!r}.\n{wanted}")

    def by_position(self, columns: int, is_header: Callable[[Sequence[str]], bool]) -> Layout | None:
        """For a file that needs no header. None if its first row has fewer columns, whatever the delimiter."""
        above = int(self.top[0].lower().startswith("sep="))  # Excel's
        samples = {delimiter: self._sample(self.top[above:], delimiter) for delimiter in DELIMITERS}
        wide = [delimiter for delimiter, rows in samples.items() if rows and len(rows[0][1]) >= columns]
        even = [delimiter for delimiter in wide if len({len(cells) for _, cells in samples[delimiter]}) == 1]
        if not wide:
            return None
        if len(even) > 1 and "\t" not in even:
            raise UserError(f"{self.path} could be split at {even[0]!r} or at {even[1]!r}. Give it a header row.")
        delimiter = "\t" if "\t" in wide else (even or wide)[0]
        line, cells = samples[delimiter][0]
        names = list(map(column_key, cells))
        numbered = [name for name in names if name not in ("", "id", "index")]
        if len(numbered) >= columns and numbered == list(map(str, range(len(numbered)))):  # as pandas names them
            return Layout(delimiter, names, above + line, has_names=False)
        positions = list(map(str, range(len(cells))))
        return Layout(delimiter, positions, above + line if is_header(names) else above, has_names=False)

    def rows(self, layout: Layout) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's line number, the header and the row's cells."""
        header, first_width = list(layout.header), 0
        while not header[-1]:
            header.pop()
        reader = self._reader(chain(self.top[layout.lines_above :], self.file), layout.delimiter, strict=True)
        next_line = layout.lines_above + 1
        try:
            for cells in reader:
                line, next_line = next_line, layout.lines_above + 1 + reader.line_num
                where = f"{self.path}, row {line}"
                if not "".join(cells).strip() or (layout.has_names and _repeats_header(cells, header, where)):
                    continue
                # A delimiter at the end of every row is a habit; on some rows only, it shows that cells have shifted.
                first_width = first_width or len(cells)
                is_ragged = len(cells) != first_width and max(len(cells), first_width) > len(layout.header)
                if is_ragged or "".join(cells[len(header) :]).strip():
                    has_header = f"the header has {len(header)} and " if layout.has_names else ""
                    raise UserError(
                        f"{where}: {len(cells)} cells, but {has_header}the first row has {first_width}. "
                        f"Put double quotes around a cell that holds {layout.delimiter!r}."
                    )
                if self.quotes is None and layout.delimiter == "\t" and any("\n" in c and "\t" in c for c in cells):
                    meant = f" (set {self.quotes_setting}=true if it is meant)" if self.quotes_setting else ""
                    raise UserError(f"{where}: a quote swallows whole rows{meant}. Close it{self.or_plain_quotes}.")
                yield line, header, cells
        except csv.Error as error:
            cause = "a cell is far over 1 MB, or its quote" if "field limit" in str(error) else "a quote"
            raise UserError(
                f"{self.path}, row {next_line}: {cause} is not closed where its cell ends. "
                f"Double any quote inside a quoted cell{self.or_plain_quotes}."
            ) from error

    def _sample(self, lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
        """The rows in these lines, each with the line on which it ends."""
        reader = self._reader((line[:HEADER_CHARACTERS] for line in lines), delimiter, strict=False)
        rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
        return rows[:-1] if len(self.top) == HEADER_WITHIN_LINES and len(rows) > 1 else rows  # the last may go on

    def _reader(self, lines: Iterable[str], delimiter: str, strict: bool) -> Any:
        quoting: Any = csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)


def read_rows(
    file: TextIO, path: Path, is_header: Callable[[Sequence[str]], bool], wanted: str
) -> Iterator[tuple[int, list[str], list[str]]]:
    """The rows below a header. `wanted` tells the user what a header needs."""
    table = Table(file, path)
    return table.rows(table.find_header(is_header, wanted))


def _repeats_header(cells: list[str], header: list[str], where: str) -> bool:
    """As in files that were joined end to end."""
    if len(cells[0]) > 100 or column_key(cells[0]) not in header:
        return False
    names = list(map(column_key, cells[: len(header)]))
    if names != header and sorted(names) == sorted(header):
        raise UserError(f"{where}: the header comes again, in another order. Keep the columns in one order.")
    return names == header


def column_index(header: Sequence[str], name: str, path: Path) -> int:
    if header.count(name) > 1:
        raise UserError(f"{path} has {header.count(name)} columns called '{name}'. Rename all but one.")
    return header.index(name)
