"""A clock with a budget: its passes come at even steps of drift, where the doubling ladder spends them early.

Pass j of n comes at j / (n + 1) of the drift expected from the last task, or at j / n with `last=at_end`. At the
latest, it comes where `uniform` would make its next one, or half a gap before the task's end.
"""

from dataclasses import dataclass, field
from typing import Literal

from cl_sweep.replay.clock import RELATIVE_TOLERANCE
from cl_sweep.replay.probes import Prober
from cl_sweep.replay.schedule import Decision, Schedule, Stage, Step
from cl_sweep.replay.timetables import windows


@dataclass
class Ladder:
    """One task's."""

    rung: float = 0.0  # the drift between passes; 0 if it is not known
    deadlines: list[int] = field(default_factory=list)  # the last step for each pass of the budget
    rates: list[float] = field(default_factory=list)  # what each step's length is divided by
    tau: float = 0.0
    spent: int = 0

    @property
    def next_threshold(self) -> float:
        return self.rung * (self.spent + 1)


@dataclass
class EvenDrift(Schedule):
    drift: Literal["l2", "l2_over_lr"] = "l2_over_lr"  # a step's length, or that over its learning rate
    last: Literal["before_end", "at_end"] = "before_end"  # the last rung, against the task's expected drift

    needs_budget = True

    def __post_init__(self) -> None:
        self.ladder = Ladder()

    def start_task(self, stage: Stage) -> None:
        passes = (stage.budget or 0) if stage.memory else 0
        # A task is expected to drift as far in a step as the one before it did.
        expected = self.ladder.tau / max(1, len(self.ladder.rates)) * stage.steps
        gaps = passes + 1 if self.last == "before_end" else max(1, passes)
        steps = range(1, stage.steps + 1)
        self.ladder = Ladder(
            rung=expected / gaps,
            deadlines=[window.closes for window in windows(stage.steps, passes, earlier=0, later=1)],
            rates=[stage.train.lr_at(step, stage.steps) if self.drift == "l2_over_lr" else 1.0 for step in steps],
        )

    def after_step(self, step: Step, prober: Prober) -> Decision:
        ladder, before = self.ladder, self.ladder.spent
        if rate := ladder.rates[step.number - 1]:
            ladder.tau += step.l2 / rate
        while self._is_due(step.number):
            ladder.spent += 1
        trace = {"tau": ladder.tau}
        if ladder.rung and ladder.spent < len(ladder.deadlines):
            trace["next_threshold"] = ladder.next_threshold
        return Decision(passes=ladder.spent - before, trace=trace)

    def _is_due(self, step: int) -> bool:
        ladder = self.ladder
        if ladder.spent == len(ladder.deadlines):
            return False
        threshold = ladder.next_threshold * (1 - RELATIVE_TOLERANCE)
        return 0 < threshold <= ladder.tau or step >= ladder.deadlines[ladder.spent]
