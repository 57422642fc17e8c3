"""TreeLoRA: Qian, Xu, Zhang, Zhao and Zhou, ICML 2025, arXiv 2506.10355.

One adapter trains throughout. A task's signature G is each layer's A, summed over its last epoch. In step n of an epoch
of N, a bandit draws an old task j for each layer l, helped by a tree of the signatures. With sg stopping the gradient:

    R = - the sum over layers of A_l · G_jl,      loss = CE - strength × n / N × sg(CE) × R / sg(R)

Departures: this is the authors' code, which compares weights and favours distant tasks. The paper compares gradients,
seeks the nearest task, and has a tree of adapters. We build the tree's top two levels, as no others are read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

import numpy as np

from cl_sweep.methods import Example, Method, Model, NonNegative, Task, Tensor

Signature = list[Tensor]  # for each layer


@dataclass
class TreeLora(Method):
    strength: NonNegative = 0.5

    needs_pairs = True
    compares_weights = True

    def __post_init__(self) -> None:
        self.signatures: list[Signature] = []

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        steps, layers = self.task.steps // self.task.train.epochs, model.layers(model.weights.detach())
        n = (step - 1) % steps
        if n == 0:
            self.sums = [layer.A * 0 for layer in layers]
            self.counts, self.distances = np.zeros((2, len(self.signatures), len(layers)))
        self.sums = [total + len(layers) * layer.A / steps for total, layer in zip(self.sums, layers, strict=True)]
        self.drawn, self.ramp = self.draw(n, steps, step) if self.signatures else [], n / steps
        model.update(model.gradient(batch))

    def draw(self, n: int, steps: int, step: int) -> list[int]:
        """An old task for each layer."""
        random, tasks = self.task.random("bandit", step), range(len(self.signatures))
        u = self.distances + np.sqrt(math.log(2 * steps * (n + 1) * (n + 2)) / (2 * self.counts + 1e-5))
        u += u.min()
        [first] = random.choices(tasks, _odds(u.sum(1)))
        for members, factor in self.branches:
            u[members] *= factor if first in members else 1
        drawn = [random.choices(tasks, _odds(column))[0] for column in u.T / (u.max() - u.min() + 1e-5)]
        for layer, task in enumerate(drawn):
            gap = (self.sums[layer] - self.signatures[task][layer]).abs().sum().item()
            self.counts[task, layer] += 1
            self.distances[task, layer] += (gap - self.distances[task, layer]) / self.counts[task, layer]
        return drawn

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        if replaying or not (self.strength and self.signatures) or model.loss is None:
            return None
        layers = model.layers()
        terms = [(layers[at].A * self.signatures[task][at]).sum() for at, task in enumerate(self.drawn)]
        return scaled(-sum(terms[1:], start=terms[0]), model.loss, self.strength * self.ramp)

    def end_task(self, model: Model, task: Task) -> None:
        self.signatures.append(self.sums)
        changes = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(self.signatures)]
        self.branches = branches([self.signatures[0], *changes])


def scaled(r: Tensor, cross_entropy: Tensor, weight: float) -> Tensor:
    return -weight * cross_entropy * r / (r.detach() + 1e-5)


def branches(changes: list[Signature]) -> list[tuple[list[int], float]]:
    """The root's two children: the tasks of each, and its factor on their bounds."""

    def likeness(members: list[int], depth: int) -> list[float]:
        mean = sum(changes[task][depth] for task in members) / len(members)
        return [(changes[task][depth] * mean).sum().item() for task in members]

    tasks = list(range(len(changes)))
    if len(tasks) == 1:
        return []
    scores = likeness(tasks, 0)
    left = [task for task in tasks if scores[task] >= median_low(scores)]
    left = left if left != tasks else tasks[: len(tasks) // 2]
    children = left, [task for task in tasks if task not in left]
    is_deep = len(changes[0]) > 1
    return [(it, min(median_low(likeness(it, 1)), 1.5) if len(it) > 1 and is_deep else 1) for it in children]


def _odds(scores: np.ndarray) -> list[float]:
    return np.exp(scores - scores.max()).tolist()
