"""A row is one method's runs on one stream. A block is rows with the same orders and seeds, whose means compare."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from cl_sweep.console import counted
from cl_sweep.report.collect import bunch, listed
from cl_sweep.report.finished import Run
from cl_sweep.report.statistics import standard_deviation
from cl_sweep.report.tuning import tunable_settings

Measure = str | Callable[[Run], float | None]  # a key of `Run.measures`, or how to compute it
Trials = frozenset[tuple[str, str]]  # orders with seeds

SPREAD_NOTE = (
    "Mean ± sample standard deviation over task orders, each averaged over its seeds first; "
    "where there is one order, over its seeds."
)
BLOCKS_NOTE = (
    "The methods do not all have the same orders and seeds, so compare means only under one heading. "
    "A method appears again with the runs that it shares with one that it is compared with."
)


def value_of(run: Run, measure: Measure) -> float | None:
    return run.measured.get(measure) if isinstance(measure, str) else measure(run)


@dataclass(eq=False)
class Row:
    runs: list[Run]
    all_runs: int  # how many the method has on this stream

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def stream(self) -> str:
        return self.first.stream

    @property
    def label(self) -> str:
        return self.first.label

    @property
    def name(self) -> str:
        is_whole = len(self.runs) == self.all_runs
        return self.label if is_whole else f"{self.label} ({len(self.runs)} of its {self.all_runs} runs)"

    @property
    def is_told_the_task(self) -> bool:
        return any(run.costs.get("told_the_task") for run in self.runs)

    @cached_property
    def trials(self) -> Trials:
        return frozenset(run.trial for run in self.runs)

    @cached_property
    def orders(self) -> dict[str, list[Run]]:
        return bunch(self.runs, lambda run: run.order)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return tunable_settings(self.first)

    def only(self, trials: Trials) -> "Row":
        return Row([run for run in self.runs if run.trial in trials], self.all_runs)

    def mean(self, measure: Measure) -> float:
        """NaN if any of the runs lacks the measure."""
        units = self._units(measure)
        return fmean(units) if units else math.nan

    def spread(self, measure: Measure) -> float:
        return standard_deviation(self._units(measure))

    def summary(self, *measures: str) -> dict[str, float]:
        """Each measure's mean, and its spread as NAME_std."""
        values: dict[str, float] = {}
        for measure in measures:
            values |= {measure: self.mean(measure), f"{measure}_std": self.spread(measure)}
        return values

    def _units(self, measure: Measure) -> list[float]:
        """A value for each order or, if there is only one, for each seed."""
        orders = []
        for runs in self.orders.values():
            values = [value for run in runs if (value := value_of(run, measure)) is not None]
            if len(values) < len(runs):
                return []
            orders.append(values)
        return orders[0] if len(orders) == 1 else list(map(fmean, orders))


@dataclass
class Block:
    rows: list[Row]
    number: int  # among the blocks of its stream, from 1
    is_alone: bool  # in its stream

    @property
    def stream(self) -> str:
        return self.rows[0].stream

    @property
    def heading(self) -> str:
        return f"{self.stream}, on {describe_trials(self.rows[0])}"


def describe_trials(row: Row) -> str:
    """Such as 'orders 1, 2 with seed 42; order 3 with seeds 1, 42'."""

    def numbered(noun: str, numbers: Sequence[str]) -> str:
        return f"{noun if len(numbers) == 1 else noun + 's'} {listed(numbers)}"

    alike = bunch(row.orders, lambda order: tuple(run.seed for run in row.orders[order]))
    if len(alike) > 3:
        return f"{counted(len(row.runs), 'run')} in {counted(len(row.orders), 'order')}"
    return "; ".join(f"{numbered('order', orders)} with {numbered('seed', seeds)}" for seeds, orders in alike.items())


def make_blocks(rows: Sequence[Row], compared: Iterable[tuple[Row, Row]]) -> list[Block]:
    """Each row with all of its runs, and each compared pair side by side with the runs that the two share.

    The means of such a pair then differ by just what its comparison reports. A stream's largest block is its first.
    """
    whole = {(row.stream, row.label): row for row in rows}
    places = {key: place for place, key in enumerate(whole)}
    found: dict[tuple[str, Trials], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        found[row.stream, row.trials][row.label] = row
    for pair in compared:
        first, second = (whole.get((row.stream, row.label)) for row in pair)
        if first and second and (shared := first.trials & second.trials):
            for row in (first, second):
                if row.label not in found[row.stream, shared]:
                    found[row.stream, shared][row.label] = row.only(shared)

    members = [sorted(block.values(), key=lambda row: places[row.stream, row.label]) for block in found.values()]
    blocks = []
    for of_stream in bunch(members, lambda block: block[0].stream).values():
        of_stream.sort(key=lambda block: (len(block) * len(block[0].runs), len(block)), reverse=True)
        blocks += [Block(block, number, len(of_stream) == 1) for number, block in enumerate(of_stream, 1)]
    return blocks


def headings_of(blocks: Sequence[Block]) -> dict[int, str]:
    """For a table of the blocks' rows: each heading by the row that follows it. None is needed for even runs."""
    if all(block.is_alone for block in blocks):
        return {}
    headings, start = {}, 0
    for block in blocks:
        headings[start] = block.heading
        start += len(block.rows)
    return headings
