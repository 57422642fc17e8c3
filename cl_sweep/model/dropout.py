"""The adapter's dropout. Masks are drawn for a whole batch, so they do not depend on how it is laid out or split."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class GivenDropout(nn.Module):
    """It takes the place of PEFT's dropout in one adapted layer."""

    def __init__(self, width: int, rate: float) -> None:
        super().__init__()
        self.width = width
        self.rate = rate
        self.keep: Tensor | None = None

    def draw(self, tokens: int, generator: torch.Generator, out: Tensor) -> Tensor:
        # Each 64-bit draw serves four elements, which is four times as quick as bernoulli_ on a CPU.
        size = tokens * self.width
        draws = torch.empty((size + 3) // 4, dtype=torch.int64, device=out.device)
        draws = draws.random_(-(2**63), None, generator=generator).view(torch.int16)[:size]
        return torch.ge(draws.view(tokens, self.width), min(round(self.rate * 2**16), 2**16 - 1) - 2**15, out=out)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.keep is None else torch.where(self.keep.view(x.shape), x, 0.0) / (1 - self.rate)


class Masks:
    """All layers' masks, one after another in memory that stays where it is, as a CUDA graph needs."""

    def __init__(self, dropouts: Sequence[GivenDropout], device: torch.device) -> None:
        self.dropouts = dropouts
        self.memory = torch.empty(0, dtype=torch.bool, device=device)
        self.drawn: Tensor | None = None  # the part of it that the next forward pass reads
        self.sizes: list[int] = []

    def draw(self, seed: int, tokens: int, rows: Sequence[Tensor | int]) -> None:
        """Draws for all `tokens` of a step's batch. Each layer then takes the given rows, or that many from the top."""
        if not self.dropouts:
            return
        counts = [chosen if isinstance(chosen, int) else len(chosen) for chosen in rows]
        self.sizes = [count * dropout.width for count, dropout in zip(counts, self.dropouts, strict=True)]
        if len(self.memory) < sum(self.sizes):
            self.memory = self.memory.new_empty(0)
            self.memory = self.memory.new_zeros(sum(self.sizes) * 3 // 2)
        self.use(self.memory[: sum(self.sizes)])
        generator = torch.Generator("cpu" if self.memory.is_meta else self.memory.device).manual_seed(seed)
        for dropout, chosen in zip(self.dropouts, rows, strict=True):
            assert dropout.keep is not None
            if isinstance(chosen, int):
                dropout.draw(tokens, generator, out=dropout.keep[:tokens])
            else:
                whole = dropout.draw(tokens, generator, out=self.memory.new_empty(tokens, dropout.width))
                torch.index_select(whole, 0, chosen, out=dropout.keep)

    def use(self, drawn: Tensor | None) -> None:
        """None turns dropout off."""
        self.drawn = drawn
        pieces = () if drawn is None else drawn.split(self.sizes)
        for at, dropout in enumerate(self.dropouts):
            dropout.keep = pieces[at].view(-1, dropout.width) if pieces else None
