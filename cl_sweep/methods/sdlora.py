"""SD-LoRA: Wu et al., ICLR 2025, OpenReview 5U1rlpX68A.

Each task trains a new pair. The old ones keep their directions, and a magnitude m_j for each, which all layers share,
goes on training. Without LoRA's scale, a layer computes

    W x + the sum over j < t of m_j B_j A_j x / (‖B_j‖ ‖A_j‖) + m_t B_t A_t x.

All magnitudes start each task at `magnitude`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cl_sweep.methods import Method, Model, Positive, Task

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class SdLora(Method):
    magnitude: Positive = 0.8
    normalize: bool = True

    restarts_adapter = True

    def add_weights(self, model: Model, tasks: int) -> dict[str, "Tensor"]:
        return {"magnitudes": model.weights.new_full((tasks,), self.magnitude)}

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index > 0:
            model.grow()
            model.extra_weights["magnitudes"].detach()[0 if self.normalize else task.index :] = self.magnitude

    def route_tokens(self, model: Model, layer: int, x: "Tensor") -> "Tensor":
        own = model.layer(layer)
        old = len(own.frozen_A) // len(own.A)
        lengths = x.new_ones(old + 1)
        if self.normalize and old:
            of_a, of_b = (ranks.reshape(old, -1).norm(dim=1) for ranks in (own.frozen_A, own.frozen_B.T))
            lengths[:old] = (of_a * of_b).clamp(min=1e-12)
        return (model.extra_weights["magnitudes"][: old + 1] / lengths / model.scale).expand(*x.shape[:-1], -1)
