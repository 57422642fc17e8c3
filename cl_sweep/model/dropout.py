"""The adapter's dropout. Masks are drawn for a whole batch, so they do not depend on how it is laid out or split."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# A GPU draws for many layers in one launch. A CPU draws for one at a time, which stays in its cache.
ELEMENTS_A_DRAW = {"cpu": 0, "cuda": 2**27}


class GivenDropout(nn.Module):
    """It takes the place of PEFT's dropout in one adapted layer."""

    def __init__(self, width: int, rate: float) -> None:
        super().__init__()
        self.width = width
        self.rate = rate
        self.keep: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return x if self.keep is None else torch.where(self.keep.view(x.shape), x, 0.0) / (1 - self.rate)


class Masks:
    """All layers' masks, one after another in memory that stays where it is, as a CUDA graph needs."""

    def __init__(self, dropouts: Sequence[GivenDropout], device: torch.device) -> None:
        self.dropouts = dropouts
        self.memory = torch.empty(0, dtype=torch.bool, device=device)
        self.drawn: Tensor | None = None  # the part of it that the next forward pass reads
        self.sizes: list[int] = []

    def draw(self, seed: int, tokens: int, rows: Sequence[Tensor] | None) -> None:
        """Draws for all `tokens` of a step's batch. Each layer then takes the given rows, or all."""
        if not self.dropouts:
            return
        widths = [dropout.width for dropout in self.dropouts]
        self.sizes = [width * (len(rows[at]) if rows else tokens) for at, width in enumerate(widths)]
        if len(self.memory) < sum(self.sizes):
            self.use(None)
            self.memory = self.memory.new_empty(0)
            self.memory = self.memory.new_empty(sum(self.sizes) * 2)
        self.use(self.memory[: sum(self.sizes)])
        generator, done = torch.Generator(self.memory.device).manual_seed(seed), 0
        together = max(1, ELEMENTS_A_DRAW[self.memory.device.type] // (tokens * max(widths)))
        for first in range(0, len(widths), together):
            sizes = [tokens * width for width in widths[first : first + together]]
            whole = self.memory.new_empty(sum(sizes)) if rows else self.memory[done : done + sum(sizes)]
            _fill(whole, self.dropouts[0].rate, generator)
            done += len(whole)
            if rows:
                for at, mask in enumerate(whole.split(sizes), first):
                    torch.index_select(mask.view(tokens, -1), 0, rows[at], out=self.dropouts[at].keep)

    def use(self, drawn: Tensor | None) -> None:
        """None turns dropout off."""
        self.drawn = drawn
        pieces = () if drawn is None else drawn.split(self.sizes)
        for at, dropout in enumerate(self.dropouts):
            dropout.keep = pieces[at].view(-1, dropout.width) if pieces else None


def _fill(mask: Tensor, rate: float, generator: torch.Generator) -> None:
    # Each 64-bit draw serves four elements, which is four times as quick as bernoulli_ on a CPU.
    draws = torch.empty((len(mask) + 3) // 4, dtype=torch.int64, device=mask.device)
    draws = draws.random_(-(2**63), None, generator=generator).view(torch.int16)[: len(mask)]
    torch.ge(draws, min(round(rate * 2**16), 2**16 - 1) - 2**15, out=mask)
