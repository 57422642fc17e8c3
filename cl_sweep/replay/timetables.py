"""Timing controls: a given number of passes in each task, at steps that ignore the model."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, takewhile

from cl_sweep.config.fields import Count, Ladder
from cl_sweep.replay.probes import Prober
from cl_sweep.replay.schedule import Decision, Schedule, Stage, Step
from cl_sweep.seeds import shuffled


@dataclass
class Timetable(Schedule, ABC):
    needs_budget = True

    def __post_init__(self) -> None:
        self.due: Counter[int] = Counter()

    def start_task(self, stage: Stage) -> None:
        # Passes that round to the same step follow one another, so the budget is always spent in full.
        self.due = Counter(max(1, round_half_up(step)) for step in self.steps(stage)) if stage.memory else Counter()

    def after_step(self, step: Step, prober: Prober) -> Decision:
        return Decision(passes=self.due[step.number])

    @abstractmethod
    def steps(self, stage: Stage) -> list[float]: ...


def round_half_up(value: float) -> int:
    return int(value + 0.5)


class UniformSteps(Timetable):
    def steps(self, stage: Stage) -> list[float]:
        passes = stage.budget or 0
        return [j * stage.steps / (passes + 1) for j in range(1, passes + 1)]


class RandomSteps(Timetable):
    def steps(self, stage: Stage) -> list[float]:
        order = shuffled(range(1, stage.steps + 1), stage.seed, "replay steps", stage.name)
        return [order[j % len(order)] for j in range(stage.budget or 0)]


class LastStep(Timetable):
    def steps(self, stage: Stage) -> list[float]:
        return [stage.steps] * (stage.budget or 0)


@dataclass
class StepLadder(Timetable):
    """The clock's ladder in each task, with a `day` of so many optimiser steps."""

    day: Count
    ladder: Ladder

    needs_budget = False

    def steps(self, stage: Stage) -> list[float]:
        if stage.budget is None:
            days = self._days() if self.ladder == "doubling" else self.ladder
            return list(takewhile(lambda step: step <= stage.steps, (day * self.day for day in days)))
        # As with uniform steps, the pass after the last would fall on the task's end.
        *used, unused = islice(self._days(), stage.budget + 1)
        return [day / unused * stage.steps for day in used]

    def _days(self) -> Iterator[float]:
        """The ladder, and beyond the end of a list, further rungs at its last gap."""
        ladder = self.ladder
        if ladder == "doubling":
            yield from (2**rung for rung in count())
        else:
            yield from ladder
            gap = ladder[-1] - (0, *ladder)[-2]
            yield from (ladder[-1] + gap * beyond for beyond in count(1))


@dataclass(frozen=True)
class Window:
    """The steps at which a pass of a budget may fall, around its place in the uniform timetable."""

    opens: int
    uniform: int
    closes: int


def windows(steps: int, passes: int, earlier: float, later: float) -> list[Window]:
    """`earlier` and `later` count gaps between uniform passes. Half a gap stays free at each end of the task."""

    def step_at(gaps: float) -> int:
        return max(1, round_half_up(min(max(gaps, 0.5), passes + 0.5) * steps / (passes + 1)))

    return [Window(step_at(j - earlier), step_at(j), step_at(j + later)) for j in range(1, passes + 1)]
