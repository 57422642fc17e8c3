"""InfLoRA: Liang and Li, CVPR 2024, arXiv 2404.00228.

Each task gets a new pair, whose A is chosen and frozen. Each layer keeps an orthonormal basis M of the old tasks'
inputs. With C the sum of x xᵀ over the task's tokens, and Ĉ = (I - M Mᵀ) C:

    the rows of A are the top left singular vectors of Ĉ, over √3, and only B trains.

After task t of T, Ĉ's top vectors join M until it holds a share ε = threshold + (1 - threshold) (t - 1) / T of ‖C‖².

Departures: the authors' T5 baseline skips the first measurement, and projects a random A away from M, which is
`start=random`. Padding is not counted, and each layer has the statistics of its own input.
"""

from dataclasses import dataclass
from typing import Literal

from cl_sweep.methods import Count, Example, Method, Model, Share, Task, Tensor


@dataclass
class InfLora(Method):
    threshold: Share = 0.995
    start: Literal["svd", "random"] = "svd"
    samples: Count = 8000  # of a task's examples, for C

    needs_pairs = True
    restarts_adapter = True

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index == 0:
            self.bases = [no_basis(layer.A) for layer in model.layers()]
        else:
            model.grow()
        rows = [layer.A.detach() for layer in model.layers()]
        if self.start == "svd":
            moments = zip(self.input_moments(model), self.bases, rows, strict=True)
            rows = [top_directions(moment, basis, len(drawn)) / 3**0.5 for moment, basis, drawn in moments]
        elif task.index > 0:
            rows = [
                unit_rows(outside(basis, drawn.T).T) / 3**0.5 for basis, drawn in zip(self.bases, rows, strict=True)
            ]
        model.set_pairs(A=rows)
        model.freeze("A")

    def end_task(self, model: Model, task: Task) -> None:
        if task.index + 1 < task.stream_length:
            self.bases = self.grown(self.bases, self.input_moments(model))

    def measured(self) -> list[Example]:
        return self.task.random("moments").sample(self.task.examples, min(self.samples, len(self.task.examples)))

    def input_moments(self, model: Model) -> list[Tensor]:
        return model.sum_over_inputs(self.measured(), lambda x: x.T @ x)

    def grown(self, bases: list[Tensor], moments: list[Tensor]) -> list[Tensor]:
        share = self.threshold + (1 - self.threshold) * self.task.index / self.task.stream_length
        return [extended(basis, moment, share) for basis, moment in zip(bases, moments, strict=True)]


def no_basis(rows: Tensor) -> Tensor:
    return rows.new_zeros(rows.shape[-1], 0)


def outside(basis: Tensor, columns: Tensor) -> Tensor:
    return columns - basis @ (basis.T @ columns)


def unit_rows(matrix: Tensor) -> Tensor:
    return matrix / matrix.norm(dim=-1, keepdim=True).clamp(min=1e-12)


def top_directions(moment: Tensor, basis: Tensor, count: int) -> Tensor:
    """As rows. Where Ĉ has a lower rank, the others are arbitrary, and must still keep away from the basis."""
    return outside(basis, outside(basis, moment).svd().U[:, :count]).T


def extended(basis: Tensor, moment: Tensor, share: float) -> Tensor:
    import torch

    vectors, values, _ = outside(basis, moment / moment.norm()).svd()
    # For each vector, the share of ‖C‖² that lacks until it has joined.
    lacking = values.cpu().double().square().flip(0).cumsum(0).flip(0)
    count = int((lacking > 1 - share).sum())
    if not basis.numel():
        count = max(1, count - 1)  # the authors' first task stops one short
    return torch.cat([basis, vectors[:, : min(count, len(basis) - basis.shape[1])]], dim=1)
