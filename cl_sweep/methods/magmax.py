"""MagMax: Marczak, Twardowski, Trzciński and Cygert, ECCV 2024, arXiv 2407.06322.

Training is plain and sequential. After task t, its task vector is v_t = θ_t - θ_0. Each entry of the merged vector is
that of largest magnitude among all v_t, the later one in a tie, and what is evaluated is

    θ_0 + strength × merged.

Training goes on from θ_t. `rule=mean` averages the task vectors instead, which is task arithmetic.

Departures: the paper merges whole models, as adapter=full does. With LoRA, the task vector is each layer's dense update
B A. `merge=factors` merges A and B themselves, which is small but another method: the strength then acts on both.
"""

from dataclasses import dataclass
from typing import Literal

from cl_sweep.methods import Method, Model, NonNegative, Task, Tensor, UserError, Weights


@dataclass
class MagMax(Method):
    strength: NonNegative = 0.5
    merge: Literal["dense", "factors"] = "dense"
    rule: Literal["largest", "mean"] = "largest"

    compares_weights = True

    def begin_task(self, model: Model, task: Task) -> None:
        if self.merge == "dense" and (model.adapter == "dora" or model.extra_weights):
            lost = "the router's weights" if model.extra_weights else "DoRA's magnitudes"
            raise UserError(f"A merge of each layer's B A would lose {lost}. Use method.merge=factors.")
        if task.index == 0:
            self.first = model.weights.detach().clone()
            self.merged: list[Tensor] = []

    def end_task(self, model: Model, task: Task) -> None:
        weights = model.weights.detach()
        # B starts at zero, so B A is the whole change of a layer.
        vectors = [it.B @ it.A for it in model.layers(weights)] if self._is_dense(model) else [weights - self.first]
        if task.index > 0:
            vectors = [self.combine(old, new, task.index + 1) for old, new in zip(self.merged, vectors, strict=True)]
        self.merged = vectors

    def _is_dense(self, model: Model) -> bool:
        return self.merge == "dense" and model.adapter != "full"

    def combine(self, old: Tensor, new: Tensor, tasks: int) -> Tensor:
        return new.where(new.abs() >= old.abs(), old) if self.rule == "largest" else old + (new - old) / tasks

    def weights_for(self, model: Model, task: Task) -> Weights:
        if not self._is_dense(model):
            return self.first + self.strength * self.merged[0]
        return [as_pair(self.strength * update) for update in self.merged]


def as_pair(update: Tensor) -> tuple[Tensor, Tensor]:
    """An A and a B whose product is exactly the update."""
    outputs, inputs = update.shape
    identity = update.new_ones(min(outputs, inputs)).diag()
    return (update, identity) if outputs <= inputs else (identity, update)
