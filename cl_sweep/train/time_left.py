"""The time that a run has left: its workload, at a pace that is corrected by what the run has taken so far."""

import time
from collections import defaultdict
from typing import Literal

from cl_sweep.store.timings import Line, Pace, Timing
from cl_sweep.train.loop import Runner
from cl_sweep.train.workload import Rows, TaskSize, Workload

Kind = Literal["first task", "later tasks", "replay", "evaluation"]

# Without a timing, only the proportions count. The unit is a token's forward pass, and a GPU mostly waits for calls.
PROPORTIONS = {
    "cpu": (Line(80, 2.2), Line(40, 1), Line(40, 1.5)),
    "cuda": (Line(12000, 2.2), Line(5000, 1), Line(4000, 1.5)),
}
SETTLED_AFTER_PIECES, SETTLED_AFTER_SECONDS = 4, 60
TRUST_IN_A_TIMING_SECONDS = 10
OWN_PACE_AFTER = 0.01  # of the whole run; before that, a kind of work mostly goes by the pace of all kinds


class TimeLeft:
    def __init__(self, runner: Runner, timing: Timing | None) -> None:
        self.runner, learner = runner, runner.learner
        guess = Pace(*PROPORTIONS[learner.device.type], learner.score_tokens, learner.why_plain is None)
        sizes = [TaskSize(Rows.of(task.train), Rows.of(task.scored)) for task in runner.tasks]
        self.workload = Workload(runner.stages, sizes, runner.parts, timing.pace if timing else guess)
        self.trust = TRUST_IN_A_TIMING_SECONDS if timing else 0
        self.taken: dict[Kind, float] = defaultdict(float)
        self.expected: dict[Kind, float] = defaultdict(float)
        self.pieces = 0
        self.left = self._left()
        self.started = self.noted_at = time.monotonic()
        self.phase = runner.cursor.phase

    def note_a_piece(self) -> None:
        """After each piece of work."""
        now, left = time.monotonic(), self._left()
        if self.phase in ("train", "score", "zero_shot"):
            if self.pieces == 1:  # the very first pays for warming up
                self.taken.clear()
                self.expected.clear()
            kind = max(left.keys() - {"replay"}, key=lambda kind: self.left[kind] - left[kind])
            self.taken[kind] += now - self.noted_at
            self.expected[kind] += self.left[kind] - left[kind]
            self.pieces += 1
        self.left, self.noted_at, self.phase = left, now, self.runner.cursor.phase

    @property
    def share_done(self) -> float:
        return 1 - sum(self.left.values()) / self.workload.total.seconds

    def seconds(self) -> float | None:
        """None until there is something to go by."""
        is_slow = self.pieces > 0 and self.noted_at - self.started > SETTLED_AFTER_SECONDS
        expected = sum(self.expected.values()) + self.trust
        if not (expected and (self.trust or is_slow or self.pieces >= SETTLED_AFTER_PIECES)):
            return None
        overall = (sum(self.taken.values()) + self.trust) / expected
        weight = OWN_PACE_AFTER * self.workload.total.seconds
        return sum(
            left * (self.taken[kind] + weight * overall) / (self.expected[kind] + weight)
            for kind, left in self.left.items()
        )

    def _left(self) -> dict[Kind, float]:
        """As the workload expects it."""
        runner, cursor, columns = self.runner, self.runner.cursor, self.workload.columns
        left: dict[Kind, float] = {"first task": 0.0, "later tasks": 0.0, "replay": 0.0, "evaluation": 0.0}
        if runner.finished:
            return left
        for at, stage in enumerate(self.workload.stages[cursor.stage :], cursor.stage):
            steps, passes = (cursor.step, cursor.passes) if at == cursor.stage else (0, 0)
            training = (stage.training + stage.probes).seconds * (1 - steps / stage.training.steps)
            left["later tasks" if at else "first task"] += training
            if steps < stage.training.steps or cursor.passes_due:
                left["replay"] += stage.one_pass.seconds * max(0, stage.passes - passes)
            left["evaluation"] += stage.scoring.seconds
        if cursor.phase == "zero_shot":
            left["evaluation"] += self.workload.zero_shot.seconds
        left["evaluation"] -= sum(columns[column].seconds for column in runner.columns[: cursor.scored])
        if cursor.outputs:
            rows = len(runner.tasks[runner.column].scored)
            left["evaluation"] -= columns[runner.column].seconds * len(cursor.outputs) / rows
        return left
