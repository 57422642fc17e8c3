"""FOREVER: Feng et al., arXiv 2601.03938. Its file adds the clock that times the passes, a closing pass, and a new
optimiser and learning-rate schedule after each pass. Its `days` and `replay.closing` replace the run's ladder and
closing pass. The closing pass and the restart follow a third party's audit of the authors' code:
github.com/danionici-creator/pilot2-model-clock-audit.

In a replay pass, and only there, the adapter is held near θ_prev, where the previous task left it:

    loss = CE + strength × clip(mu / mu0, 0.5, 3) × ‖θ - θ_prev‖²

mu0 is the mean length of a step while the clock is calibrated, and mu a moving average of the later steps' lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cl_sweep.config.method import ClockSettings
from cl_sweep.methods import Example, Method, Model, NonNegative, Task, Tensor


@dataclass
class Forever(Method):
    clock: ClockSettings
    strength: NonNegative = 1e-3

    NEWEST_WEIGHT = 0.05
    PACE_LIMITS = (0.5, 3.0)

    def __post_init__(self) -> None:
        self.previous: Any = None
        self.steps, self.mu0, self.mu = 0, 0.0, 0.0

    def begin_task(self, model: Model, task: Task) -> None:
        self.previous = model.weights.detach().clone()
        if self.clock.scope == "task":
            self.steps, self.mu0, self.mu = 0, 0.0, 0.0

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        l2 = model.update(model.gradient(batch)).l2
        self.steps += 1
        if self.steps <= self.clock.calibration_steps:
            self.mu = self.mu0 = self.mu0 + l2 / self.clock.calibration_steps
        else:
            self.mu += self.NEWEST_WEIGHT * (l2 - self.mu)

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        if not replaying:
            return None
        slowest, fastest = self.PACE_LIMITS
        pace = min(max(self.mu / self.mu0, slowest), fastest) if self.mu0 else 1.0
        return self.strength * pace * ((model.weights - self.previous) ** 2).sum()
