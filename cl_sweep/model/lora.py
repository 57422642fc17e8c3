"""What goes inside PEFT's LoRA layers: factors with frozen ranks, gates between them, and dropout with given masks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cl_sweep.errors import UserError
from cl_sweep.model.layout import Batch, to_device

# A GPU draws dropout for many layers in one launch. A CPU draws for one at a time, which stays in its cache.
ELEMENTS_A_DRAW = {"cpu": 0, "cuda": 2**27}


class Factor(nn.Module):
    """A layer's A or B. Frozen ranks stand before the trainable ones, so all read the same dropped-out input."""

    def __init__(self, weight: nn.Parameter, rank_dim: int) -> None:
        super().__init__()
        self.weight, self.rank_dim = weight, rank_dim
        self.frozen = self.no_ranks()
        self.gate: Tensor | None = None  # set before each forward pass, if the adapter is routed

    def no_ranks(self) -> Tensor:
        return self.weight.detach().narrow(self.rank_dim, 0, 0).clone()

    def joined(self) -> Tensor:
        return torch.cat([self.frozen, self.weight], self.rank_dim) if self.frozen.numel() else self.weight

    def forward(self, x: Tensor) -> Tensor:
        # With the ranks as rows, B's gradient is a product that MKL makes eight times as fast.
        ranks = nn.functional.linear(x, self.joined().T.contiguous().T if self.rank_dim else self.joined())
        return ranks if self.gate is None else gated(ranks, self.gate)


def gated(ranks: Tensor, gate: Tensor) -> Tensor:
    """A gate has one number for each equal block of consecutive ranks."""
    if gate.shape[:-1] != ranks.shape[:-1] or ranks.shape[-1] % gate.shape[-1]:
        raise UserError(
            f"A gate of shape {tuple(gate.shape)} does not fit the adapter's {tuple(ranks.shape)}. "
            "It needs a row for each token or example, and a number of columns that divides the rank."
        )
    return (ranks.unflatten(-1, (gate.shape[-1], -1)) * gate[..., None]).flatten(-2)


class Router:
    """Gives each layer its gate, by a method's rule for tokens or for examples. Without a rule, there is no gate."""

    def __init__(self) -> None:
        self.by_token: Callable[[int, Tensor], Tensor] | None = None
        self.by_example: Callable[[Batch], Tensor] | None = None
        self.is_suspended = False
        self.example_gates: Tensor | None = None
        self.token_gates: Tensor | None = None  # the same, for each token of a packed row

    @property
    def has_rule(self) -> bool:
        return bool(self.by_token or self.by_example)

    def begin(self, batch: Batch) -> None:
        """An engine calls this before a batch's first forward pass."""
        self.token_gates = None
        self.example_gates = self.by_example(batch) if self.by_example and not self.is_suspended else None

    def assign(self, examples: Sequence[int]) -> None:
        """The next forward pass is a packed row, whose tokens belong to these examples."""
        if self.example_gates is not None:
            self.token_gates = self.example_gates.index_select(0, to_device(examples, self.example_gates.device))

    def gate(self, layer: int, x: Tensor) -> Tensor | None:
        if self.is_suspended:
            return None
        if self.by_token:
            return self.by_token(layer, x.float())
        if self.token_gates is not None or self.example_gates is None:
            return self.token_gates
        width = x.shape[:-1].numel() // len(self.example_gates)  # of a padded batch
        return self.example_gates.repeat_interleave(width, dim=0).view(*x.shape[:-1], -1)


class GivenDropout(nn.Module):
    def __init__(self, width: int, rate: float) -> None:
        super().__init__()
        self.width, self.rate = width, rate
        self.keep: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        # A CPU multiplies by bytes six times as fast as it selects by booleans.
        return x if self.keep is None else x * self.keep.view(torch.uint8).view(x.shape) / (1 - self.rate)


class Masks:
    """All layers' dropout masks, one after another in memory that stays where it is, as a CUDA graph needs."""

    def __init__(self, dropouts: Sequence[GivenDropout], rate: float, device: torch.device) -> None:
        self.dropouts, self.rate = dropouts, rate
        self.memory = torch.empty(0, dtype=torch.bool, device=device)
        self.drawn: Tensor | None = None  # the part of it that the next forward pass reads
        self.sizes: list[int] = []

    def draw(self, seed: int, tokens: int, rows: Sequence[Tensor] | None) -> None:
        """Draws for all `tokens` of a step's batch. Each layer then takes the given rows, or all."""
        widths = [dropout.width for dropout in self.dropouts]
        self.sizes = [width * (len(rows[at]) if rows else tokens) for at, width in enumerate(widths)]
        if len(self.memory) < sum(self.sizes):
            self.use(None)
            self.memory = self.memory.new_empty(0)  # freed first
            self.memory = self.memory.new_empty(sum(self.sizes) * 2)
        self.use(self.memory[: sum(self.sizes)])
        generator, done = torch.Generator(self.memory.device).manual_seed(seed), 0
        together = max(1, ELEMENTS_A_DRAW[self.memory.device.type] // (tokens * max(widths)))
        for first in range(0, len(widths), together):
            sizes = [tokens * width for width in widths[first : first + together]]
            whole = self.memory.new_empty(sum(sizes)) if rows else self.memory[done : done + sum(sizes)]
            # Each 64-bit draw serves four elements, which is four times as quick as bernoulli_ on a CPU.
            draws = whole.new_empty((len(whole) + 3) // 4, dtype=torch.int64)
            draws = draws.random_(-(2**63), None, generator=generator).view(torch.int16)[: len(whole)]
            torch.ge(draws, min(round(self.rate * 2**16), 2**16 - 1) - 2**15, out=whole)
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
