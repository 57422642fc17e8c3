"""A-GEM: Chaudhry, Ranzato, Rohrbach and Elhoseiny, ICLR 2019, arXiv 1812.00420.

With g the gradient of the task's batch and m that of a random batch from the memory, the step follows

    g - (g · m / m · m) m   if g · m < 0,   and g otherwise,

so that, to first order, it does not raise the memory's loss. That loss itself is never descended.

Departures: the paper steps with SGD, for which the guarantee holds. AdamW rescales a projected gradient and adds
momentum, which loses it. So the default, `projects=step`, projects the optimiser's step in the same
way; with SGD the two are one. The memory's batch has the size of the task's, unless `samples` is set.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cl_sweep.methods import Count, Example, Method, Model, Tensor


@dataclass
class AGem(Method):
    samples: Count | None = None
    projects: Literal["gradient", "step"] = "step"

    needs_memory = True

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        gradient = model.gradient(batch)
        if not self.memory:
            model.update(gradient)
            return
        old = model.gradient(self.memory.sample(step, self.samples))
        if self.projects == "gradient":
            model.update(project(gradient, old))
        else:
            before = model.weights.detach().clone()
            model.update(gradient)
            model.set_weights(before - project(before - model.weights.detach(), old))


def project(new: Tensor, old: Tensor) -> Tensor:
    # In float64: the gradient on a memory that is learned by heart can be too small to square in float32.
    overlap, square = new.double() @ old.double(), old.double() @ old.double()
    return (new - (overlap / square * old.double()).float()).where(overlap < 0, new)
