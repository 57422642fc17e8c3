"""Elastic weight consolidation: Kirkpatrick et al., PNAS 2017, arXiv 1612.00796.

    loss = CE + strength / 2 × the sum over past tasks t of F_t (θ - θ_t)²

θ_t is the adapter after task t, and F_t its diagonal empirical Fisher from `samples` of that task's examples. A sum of
parabolas is one parabola, so a step costs the same after fourteen tasks as after one.

Departure: the Fisher of a task that is learned by heart is near 0, so no one strength suits all tasks. Without a
`strength`, each F_t is scaled to a sum of STIFFNESS / reach², where reach = lr × steps is as far as Adam can carry a
weight in the present task. A number is the paper's λ, on the Fisher as it is. Mammoth's values do not carry over.
"""

from dataclasses import dataclass, field
from typing import Any

from cl_sweep.methods import Count, Method, Model, NonNegative, Task, Tensor
from cl_sweep.seeds import shuffled

STIFFNESS = 300  # on the demo, 100 and 1,000 both hold the old tasks and learn the new


@dataclass
class Ewc(Method):
    strength: NonNegative | None = None
    samples: Count = 128
    total: float = field(default=0.0, init=False)  # to which each F_t is scaled now

    compares_weights = True

    def __post_init__(self) -> None:
        self.parabola: dict[str, Any] = {}

    def begin_task(self, model: Model, task: Task) -> None:
        if task.previous_examples:
            examples = shuffled(task.previous_examples, task.seed, "fisher", task.name)[: self.samples]
            fisher = model.fisher(examples)
            if self.strength is None:
                before, self.total = self.total, STIFFNESS / (task.train.lr * task.steps) ** 2
                fisher = (fisher / fisher.sum()).nan_to_num(0.0) * self.total
                if before:
                    self.parabola["fisher"] *= self.total / before
                    self.parabola["floor"] *= self.total / before
            self.add_task(fisher, model.weights.detach().clone())

    def add_task(self, fisher: Tensor, weights: Tensor) -> None:
        if not self.parabola:
            self.parabola = {"fisher": fisher, "centre": weights, "floor": 0.0}
            return
        earlier, centre = self.parabola["fisher"], self.parabola["centre"]
        share = (fisher / (earlier + fisher)).nan_to_num(0.0)  # 0/0 where no task cares about a weight
        gap = weights - centre
        floor = self.parabola["floor"] + (earlier * share * gap**2).sum().item()
        self.parabola = {"fisher": earlier + fisher, "centre": centre + share * gap, "floor": floor}

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        if not self.parabola:
            return None
        distance = (self.parabola["fisher"] * (model.weights - self.parabola["centre"]) ** 2).sum()
        return (1 if self.strength is None else self.strength) / 2 * (distance + self.parabola["floor"])
