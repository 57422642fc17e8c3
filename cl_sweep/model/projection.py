"""Linear layers that read the same input, such as q, k and v, as one product with one low-rank update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from cl_sweep.model.kernels import Kernels, Product


class Update(NamedTuple):
    """The adapters of a projection's layers."""

    A: Tensor  # adapters × rank × inputs
    B: Tensor  # outputs × (adapters × rank), scaled, and zero where a rank is another layer's
    keep: Tensor | None  # adapters × tokens × inputs

    def add_to(self, output: Tensor, x: Tensor) -> Tensor:
        x = x.to(self.A.dtype)
        if self.keep is None:
            ranks = x @ self.A.flatten(0, 1).t()
        elif x.is_cpu:
            # A CPU multiplies by booleans one at a time, and the batched product's backward pass reads across rows.
            kept = self.keep.view(torch.uint8).to(x.dtype)
            ranks = torch.cat([(x * mask) @ down.t() for mask, down in zip(kept, self.A, strict=True)], dim=1)
        else:
            ranks = torch.bmm(self.A, (x * self.keep).transpose(1, 2)).flatten(0, 1).t()
        return output.addmm_(ranks, self.B.t()) if output.dtype == x.dtype else output.add_(ranks @ self.B.t())


class Projection:
    def __init__(self, layers: Sequence[Any], kernels: Kernels) -> None:
        self.layers = layers
        self.adapted = [layer for layer in layers if isinstance(layer, LoraLayer)]
        bases = [layer.get_base_layer() if isinstance(layer, LoraLayer) else layer for layer in layers]
        self.widths: list[int] = [base.out_features for base in bases]
        self.product: Product | None = None
        if all(type(base) is nn.Linear for base in bases):  # and not quantised
            bias = None if bases[0].bias is None else _joined([base.bias for base in bases])
            self.product = kernels.product(_joined([base.weight for base in bases]), bias)

    def __call__(self, x: Tensor, update: Update | None, residual: Tensor | None = None) -> Tensor:
        """Without an update, adapted layers are called one by one, with their hooks and gates."""
        if self.product is None or (self.adapted and update is None):
            output = torch.cat([layer(x) for layer in self.layers], dim=-1)
            return output if residual is None else residual + output
        output = self.product(x, residual)
        return output if update is None else update.add_to(output, x)


def _joined(parts: Sequence[nn.Parameter]) -> Tensor:
    """The parts become views of the result, so that no weight is held twice."""
    if len(parts) == 1:
        return parts[0].data
    joined = torch.cat([part.data for part in parts])
    for part, view in zip(parts, joined.split([len(part) for part in parts]), strict=True):
        part.data = view
    return joined
