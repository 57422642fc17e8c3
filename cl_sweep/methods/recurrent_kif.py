"""Recurrent-KIF: Feng, Wang, Lu, Fu, Shi, Xu, Wang, Yu, Chu and Wu, ACL 2025, arXiv 2502.17510.

From the second task on, training goes in cycles. From θ_0, `task_steps` on the task move the weights by d_task, and
`memory_steps` on the memory by d_memory. Each phase marks the fifth of the weights that matter most to it, and

    θ = θ_0 + u × d_task + v × d_memory,

where (u, v) is (1, 0) if only the task marks a weight, (0, 1) if only the memory does, (0.4, 0.6) if both, and
(0.5, 0.5) if neither. Steps after the last whole cycle stay as they are. A schedule's pass within a cycle is part of
d_task, whose drift it corrects.

Departures: this follows the authors' code. The paper has binary masks, (1, 1) for both and (0, 0) for neither, and less
smoothing: `fusion=paper smoothing=0.55`. The authors' scripts accumulate four batches for a step on the task, and
divide a memory step's one loss by four too, hence the `memory_weight` of 0.25, where the paper has 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cl_sweep.methods import Count, Example, Method, Model, Positive, Share, Task, Tensor

# (u, v) where neither phase marks a weight, the memory alone, the task alone, and both.
SHARES = {"code": [(0.5, 0.5), (0, 1), (1, 0), (0.4, 0.6)], "paper": [(0, 0), (0, 1), (1, 0), (1, 1)]}


@dataclass
class Importance:
    """A weight's smoothed |θ g|, times the smoothed deviation from that."""

    smoothing: float
    mean: Any = 0.0
    deviation: Any = 0.0

    def add(self, weights: Tensor, gradient: Tensor) -> None:
        now = (weights.detach() * gradient).abs()
        self.mean = self.smoothing * self.mean + (1 - self.smoothing) * now
        self.deviation = self.smoothing * self.deviation + (1 - self.smoothing) * (now - self.mean).abs()

    def scores(self) -> Tensor:
        return self.mean * self.deviation


def above_quantile(scores: Tensor, quantile: float) -> Tensor:
    # The same as comparing with torch.quantile, which refuses more than 16 million numbers.
    return scores > scores.kthvalue(1 + math.floor(round(quantile * (len(scores) - 1), 9))).values


@dataclass
class RecurrentKif(Method):
    task_steps: Count = 8
    memory_steps: Count = 4
    smoothing: Share = 0.85
    quantile: Share = 0.8
    fusion: Literal["code", "paper"] = "code"
    memory_weight: Positive = 0.25

    needs_memory = True

    def begin_task(self, model: Model, task: Task) -> None:
        self.for_memory = Importance(self.smoothing)
        if self.memory and task.steps < self.task_steps:
            model.warn(f"{task.name} is too short for a cycle, so Recurrent-KIF does nothing in it. Lower task_steps.")

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        if not self.memory:
            model.update(model.gradient(batch))
            return
        if (step - 1) % self.task_steps == 0:
            self.start, self.for_task = model.weights.detach().clone(), Importance(self.smoothing)
        self.take_step(model, model.gradient(batch), self.for_task)
        if step % self.task_steps == 0:
            middle = model.weights.detach().clone()
            for _ in range(self.memory_steps):
                self.take_step(model, self.memory_weight * model.gradient(self.memory.sample(step)), self.for_memory)
            marks = [above_quantile(phase.scores(), self.quantile) for phase in (self.for_task, self.for_memory)]
            model.set_weights(self.start + self.fuse(middle - self.start, model.weights.detach() - middle, *marks))

    def take_step(self, model: Model, gradient: Tensor, importance: Importance) -> None:
        model.update(gradient)
        importance.add(model.weights, model.clipped(gradient))

    def fuse(self, by_task: Tensor, by_memory: Tensor, task_marks: Tensor, memory_marks: Tensor) -> Tensor:
        u, v = by_task.new_tensor(SHARES[self.fusion])[2 * task_marks.long() + memory_marks.long()].unbind(-1)
        return u * by_task + v * by_memory
