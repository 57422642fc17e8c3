"""The runs of two rows, paired by order and seed."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from cl_sweep.report.collect import bunch
from cl_sweep.report.finished import Run
from cl_sweep.report.rows import Measure, Row, value_of
from cl_sweep.report.statistics import PairedTest, paired_test

Pair = tuple[Run, Run]


@dataclass(frozen=True)
class Paired:
    units: list[list[Pair]]  # a unit of replication is one pair, or all pairs of an order
    differences: list[float]  # one for each unit

    @property
    def pairs(self) -> list[Pair]:
        return [pair for unit in self.units for pair in unit]

    @property
    def weights(self) -> list[float]:
        """Each order counts equally however many seeds it has, as in the tables of means."""
        orders = [unit[0][0].order for unit in self.units]
        units_in = Counter(orders)
        return [1 / (len(units_in) * units_in[order]) for order in orders]

    def test(self, margin: float) -> PairedTest:
        return paired_test(self.differences, margin, self.weights)


def pair_up(row: Row, other: Row, measure: Measure, unit: str) -> Paired:
    partners = {run.trial: run for run in other.runs}
    found = []
    for run in row.runs:
        if partner := partners.get(run.trial):
            ours, theirs = value_of(run, measure), value_of(partner, measure)
            if ours is not None and theirs is not None:
                found.append(((run, partner), ours - theirs))
    units = bunch(found, lambda item: item[0][0].trial if unit == "pair" else item[0][0].order).values()
    return Paired(
        [[pair for pair, _ in members] for members in units],
        [fmean(difference for _, difference in members) for members in units],
    )
