"""AIMMerging: Feng et al., EMNLP 2025, arXiv 2509.17348.

From the second task on, training goes in cycles of a planned length S, and each step reads the loss of a memory batch.
The first two thirds of S set a threshold, twice their mean. A later reading at or above it is an alarm, and so is any
reading after 2 S steps. After three alarms, or one and S steps, some steps on the memory follow, and

    θ = θ_0 + u × d_task + (1 - u) × d_memory,

with the two movements since the cycle's start at θ_0. S shrinks when the weights move faster than in the cycle before,
and grows when they move more slowly. A schedule's pass is part of d_task, whose drift it corrects.

Departures: this follows the authors' code, which takes u from a table of three values; the paper is said to derive it
from the signals. No checkpoint is chosen by a validation score, and a merge has at least one memory step. As in
Recurrent-KIF, their scripts quarter the memory's gradient, hence the `memory_weight` of 0.25, where the paper has 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from cl_sweep.methods import Count, Example, Method, Model, Positive, Task


@dataclass
class AimMerging(Method):
    task_steps: Count = 8
    memory_steps: Count = 8
    memory_weight: Positive = 0.25

    needs_memory = True

    def begin_task(self, model: Model, task: Task) -> None:
        self.planned, self.merges, self.pace = self.task_steps, 0, 0.0
        self.begin_cycle(model)

    def begin_cycle(self, model: Model) -> None:
        self.start, self.alarms = model.weights.detach().clone(), 0
        self.readings: list[float] = []

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        model.update(model.gradient(batch))
        if not self.memory:
            return
        sample = self.memory.sample(step)
        loss = fmean(model.losses(sample).tolist(), weights=[len(example.answer) for example in sample])
        model.log(memory_loss=loss)
        if self.is_due(loss):
            self.merge(model, step)

    def end_task(self, model: Model, task: Task) -> None:
        if self.memory and not self.merges:
            model.warn(f"{task.name} is too short for a merge, so AIMMerging did nothing in it. Lower task_steps.")

    def is_due(self, loss: float) -> bool:
        self.readings.append(loss)
        steps, calibration = len(self.readings), 2 * self.planned // 3 + 1
        if steps > calibration and (loss >= 2 * fmean(self.readings[:calibration]) or steps >= 2 * self.planned):
            self.alarms += 1
        return self.alarms >= 3 or (self.alarms >= 1 and steps >= self.planned)

    def merge(self, model: Model, step: int) -> None:
        middle = model.weights.detach().clone()
        for _ in range(max(1, self.planned * self.memory_steps // self.task_steps)):
            model.update(self.memory_weight * model.gradient(self.memory.sample(step)))
        by_task, by_memory, u = middle - self.start, model.weights.detach() - middle, self.task_share()
        model.set_weights(self.start + u * by_task + (1 - u) * by_memory)
        model.log(merged_with=u)

        before, self.pace = self.pace, by_task.abs().sum().item() / self.planned
        self.merges += 1
        if self.merges >= 5 and before and self.pace:
            self.planned = next_length(self.planned, self.pace / before)
        self.begin_cycle(model)

    def task_share(self) -> float:
        if self.alarms <= 1 and self.planned <= 70:
            return 0.6
        return 0.4 if self.alarms > 1 and self.planned > 70 else 0.5


def next_length(planned: int, pace_ratio: float) -> int:
    if pace_ratio >= 1:
        shorter = max(2, math.floor(planned / pace_ratio))
        return shorter // 2 if shorter >= 64 else shorter
    return min(128, math.floor(planned * (1 / pace_ratio + (1 if planned < 64 else 0.5))))
