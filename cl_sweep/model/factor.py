"""The module that takes the place of PEFT's A or B in each adapted layer."""

import torch
from torch import Tensor, nn

from cl_sweep.model.routing import gated


class Factor(nn.Module):
    """A layer's A or B. Frozen ranks stand before the trainable ones, so all read the same dropped-out input."""

    frozen: Tensor

    def __init__(self, weight: nn.Parameter, rank_dim: int) -> None:
        super().__init__()
        self.weight = weight
        self.rank_dim = rank_dim
        self.gate: Tensor | None = None  # set before each forward pass, if the adapter is routed
        self.register_buffer("frozen", self.no_ranks(), persistent=False)

    def no_ranks(self) -> Tensor:
        return self.weight.detach().narrow(self.rank_dim, 0, 0).clone()

    def joined(self) -> Tensor:
        return torch.cat([self.frozen, self.weight], self.rank_dim) if self.frozen.numel() else self.weight

    def forward(self, x: Tensor) -> Tensor:
        ranks = nn.functional.linear(x, self.joined())
        return ranks if self.gate is None else gated(ranks, self.gate)
