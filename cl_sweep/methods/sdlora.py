"""SD-LoRA: Wu et al., ICLR 2025, OpenReview 5U1rlpX68A.

Each task trains a new pair. The old ones keep their directions, and a magnitude m_j for each, which all layers share,
goes on training. In place of LoRA's scale, a layer computes

    W x + the sum over j < t of m_j B_j A_j x / (‖B_j‖ ‖A_j‖) + m_t B_t A_t x.

Departures: the authors' code, for images, sets all magnitudes to 0.8 when a task begins. That shrinks the old pairs at
once, and a language model's short task does not win them back. Here a new magnitude starts at LoRA's scale, and that
of a pair that is frozen takes up its mean norm. `restart=true magnitude=0.8` is the authors' code.
"""

from dataclasses import dataclass

from cl_sweep.methods import Method, Model, Positive, Task, Tensor


@dataclass
class SdLora(Method):
    magnitude: Positive | None = None
    restart: bool = False

    restarts_adapter = True

    def add_weights(self, model: Model, tasks: int) -> dict[str, Tensor]:
        return {"magnitudes": model.weights.new_full((tasks,), self.magnitude or model.scale)}

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index == 0:
            return
        magnitudes, layers = model.extra_weights["magnitudes"].detach(), model.layers(model.weights.detach())
        magnitudes[task.index - 1] *= sum(layer.A.norm() * layer.B.norm() for layer in layers) / len(layers)
        magnitudes[0 if self.restart else task.index :] = self.magnitude or model.scale
        model.grow()

    def route_tokens(self, model: Model, layer: int, x: Tensor) -> Tensor:
        own = model.layer(layer)
        old = len(own.frozen_A) // len(own.A)
        norms = x.new_ones(old + 1)
        if old:
            of_a, of_b = (ranks.reshape(old, -1).norm(dim=1) for ranks in (own.frozen_A, own.frozen_B.T))
            norms[:old] = (of_a * of_b).clamp(min=1e-12)
        return (model.extra_weights["magnitudes"][: old + 1] / norms / model.scale).expand(*x.shape[:-1], -1)
