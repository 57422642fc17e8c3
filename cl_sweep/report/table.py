"""A table, before it takes the form of text, Markdown, LaTeX, HTML or CSV."""

import math
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

import pandas as pd

from cl_sweep.report.power import MAX_PAIRS

NO_VALUE = "–"

Mark = Literal["best", "tie"]


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int
    values: pd.DataFrame  # unrounded, for the CSV file
    notes: list[str] = field(default_factory=list)
    headings: dict[int, str] = field(default_factory=dict)  # each stands above the row with its index
    spanners: list[str] = field(default_factory=list)  # a title above each column; equal neighbours share theirs
    marks: dict[tuple[int, int], Mark] = field(default_factory=dict)  # by row and column

    def notes_with_marks(self, best: str, tie: str) -> list[str]:
        """Each format shows the marks in its own way, which `best` and `tie` name."""
        legend = (
            f"{best} marks the highest mean of a column. {tie} marks a tie with it: a Holm-corrected paired t-test "
            "shows no difference, or the runs allow no test."
        )
        return [*self.notes, legend] if self.marks else self.notes

    def spans(self) -> list[tuple[str, int]]:
        """Each spanner with the number of its columns."""
        return [(title, len(list(columns))) for title, columns in groupby(self.spanners)]


def number(value: Any, digits: int = 2, sign: bool = False) -> str:
    if value is None or math.isnan(value):
        return NO_VALUE
    return f"{value:{'+' if sign else ''}z,.{digits}f}"


def count(value: Any) -> str:
    """A mean of whole numbers: 9, or 9.3."""
    return number(value, 1).removesuffix(".0")


def how_many(pairs: float) -> str:
    return f"over {MAX_PAIRS:,}" if math.isinf(pairs) else number(pairs, 0)


def with_spread(mean: Any, spread: Any) -> str:
    return number(mean) if number(spread) == NO_VALUE else f"{number(mean)} ± {number(spread)}"
