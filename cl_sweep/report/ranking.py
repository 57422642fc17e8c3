"""The best of a column of means, and the rows that cannot be told apart from it."""

import math
from collections.abc import Sequence

from cl_sweep.report.comparisons import Comparison, Question
from cl_sweep.report.pairing import pair_up
from cl_sweep.report.rows import Measure, Row
from cl_sweep.report.statistics import LEVEL, holm
from cl_sweep.report.table import Mark, number


def advantage(row: Row) -> str | None:
    """Why a row is a point of reference, and takes no part in a ranking."""
    if not row.first.is_sequential:
        return "all tasks at once"
    return "told the task" if row.is_told_the_task else None


class Ranking:
    def __init__(self, question: Question, comparisons: Sequence[Comparison]) -> None:
        self.question = question
        self.comparisons = {
            (each.row.stream, frozenset({each.row.label, each.against.label})): each for each in comparisons
        }

    def marks(self, rows: Sequence[Row], measure: Measure, unit: str | None = None) -> dict[Row, Mark]:
        """For rows with the same orders and seeds. Means that are printed alike are all the best."""
        means = {row: row.mean(measure) for row in rows if not advantage(row)}
        means = {row: mean for row, mean in means.items() if not math.isnan(mean)}
        if len(means) < 2:
            return {}
        best = max(means, key=means.__getitem__)
        others = [row for row in means if row is not best]
        tests = [pair_up(row, best, measure, unit or self.question.unit).test(self.question.margin) for row in others]
        marks: dict[Row, Mark] = {best: "best"}
        for row, own_p in zip(others, holm([test.p for test in tests]), strict=True):
            comparison = self._comparison(row, best, measure)
            p = comparison.p_holm if comparison else own_p
            if number(means[row]) == number(means[best]):
                marks[row] = "best"
            elif math.isnan(p) or p >= LEVEL:
                marks[row] = "tie"
        return marks

    def _comparison(self, row: Row, best: Row, measure: Measure) -> Comparison | None:
        """Where the table of comparisons has tested the same runs, its verdict holds here too."""
        found = self.comparisons.get((row.stream, frozenset({row.label, best.label})))
        is_the_same = found and measure == self.question.measure and len(found.paired.pairs) == len(row.runs)
        return found if is_the_same else None
