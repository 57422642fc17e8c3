"""What a run trains of its model, as one flat fp32 vector. `lora_adapter.py` and `full.py` have the kinds."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cl_sweep.errors import UserError
from cl_sweep.model.layout import Layout, to_device
from cl_sweep.model.lora import Masks, Router

Snapshot = list[Tensor]  # the trainable weights, and then `frozen`

# The layers of T5 that read the prompt. The others read the answer.
READS_SOURCE = re.compile(r"^encoder\.|EncDecAttention\.[kv]$")


class Adapter(ABC):
    """One vector makes the optimiser, the clip and `l2` a few operations each, however many layers there are."""

    kind: str  # as `adapter=` names it
    has_pairs = False
    shard, shards = 0, 1  # which of the run's processes this is
    targets: tuple[str, ...] = ()

    def __init__(self, backbone: Any, layer_names: Sequence[str], precision: str) -> None:
        self.backbone, self.layer_names, self.precision = backbone, layer_names, precision
        self.modules = [backbone.get_submodule(name) for name in layer_names]
        self.masks, self.router = Masks([], 0.0, backbone.device), Router()
        self.extra: dict[str, nn.Parameter] = {}  # a method's own weights, at the end of the vector
        self.held: tuple[str, ...] = ()  # "A" or "B", while it is kept from training
        self.swaps = 0  # how many `using` blocks are open
        self.pairs_started = 1

    def _flatten(self, parts: Sequence[nn.Parameter]) -> None:
        """Makes each parameter a view of one vector."""
        self.parts, self.sizes = parts, [part.numel() for part in parts]
        self.weights = nn.Parameter(torch.cat([part.detach().float().flatten() for part in parts]))
        for part, view in zip(parts, self.views(self.weights.data), strict=True):
            part.data = view

    def _point_gradients_at(self, vector: Tensor | None) -> None:
        self.weights.grad = vector
        views = [None] * len(self.parts) if vector is None else self.views(vector)
        for part, view in zip(self.parts, views, strict=True):
            part.grad = view

    def views(self, vector: Tensor) -> list[Tensor]:
        """Of the weights, or of any vector like them: one for each trained tensor."""
        self.checked(vector, "a vector")
        # The views that `split` gives cannot be used once the optimiser has stepped, and a method may keep these.
        pieces = torch.unsafe_split_with_sizes(vector, self.sizes)
        return [piece.view_as(part) for piece, part in zip(pieces, self.parts, strict=True)]

    @abstractmethod
    def layers(self, vector: Tensor) -> list[Any]: ...

    def for_each_layer(self, layout: Layout, function: Callable[[Layout], np.ndarray]) -> list[Tensor]:
        """`function` of the tokens that the layer reads: in T5, either the prompt's or the answer's."""
        own = to_device(function(layout), self.weights.device)
        of_source = to_device(function(layout.source), self.weights.device) if layout.source else own
        return [of_source if READS_SOURCE.search(name) else own for name in self.layer_names]

    @abstractmethod
    def outputs_of(self, layer: int) -> list[tuple[nn.Module, int]]:
        """For each trained matrix of a layer, the module whose last outputs are its rows', and their number."""

    @property
    def trained_count(self) -> int:
        return sum(self.sizes)

    def set_weights(self, weights: Tensor) -> None:
        self.weights.data.copy_(self.checked(weights, "weights"))

    def checked(self, vector: Any, what: str) -> Tensor:
        """torch would silently broadcast a vector of another shape."""
        if isinstance(vector, Tensor) and vector.shape == self.weights.shape:
            return vector.detach()
        given = f"has shape {tuple(vector.shape)}" if isinstance(vector, Tensor) else f"is a {type(vector).__name__}"
        raise UserError(f"What the method gave as {what} {given}. It should be a vector like model.weights.")

    # Passes and optimiser steps.

    def working(self) -> AbstractContextManager[Any]:
        """Around all of a run's work."""
        return nullcontext()

    def before_passes(self) -> None:  # noqa: B027
        """Puts the vector into the model, where its parameters are no views of it."""

    @abstractmethod
    def zero_gradient(self) -> None: ...

    @abstractmethod
    def take_gradient(self) -> Tensor:
        """What the backward passes since `zero_gradient` have added up. It is the caller's to keep."""

    def plus_gradient_of(self, penalty: Tensor, gradient: Tensor) -> Tensor:
        return gradient + torch.autograd.grad(penalty, self.weights)[0]

    def pieces(self, vector: Tensor) -> Sequence[Tensor]:
        """The optimiser steps through these in turn."""
        return [vector.detach()]

    def held_in(self, vector: Tensor) -> list[Tensor]:
        """Views of the parts that do not train."""
        return [getattr(layer, name) for name in self.held for layer in self.layers(vector)]

    def total(self, value: Tensor) -> Tensor:
        """The sum over the run's processes."""
        return value

    # Other weights in place of the present ones.

    @property
    def frozen(self) -> list[Tensor]:
        """What is neither trained nor the backbone's own."""
        return []

    def set_frozen(self, frozen: Sequence[Tensor]) -> None:
        assert not frozen

    @abstractmethod
    def untrained(self) -> Snapshot:
        """The bare backbone."""

    def reset(self, seed: int) -> None:
        self.pairs_started += 1
        self.restore(self.untrained())

    def snapshot(self, weights: Any, what: str = "weights") -> Snapshot:
        return [self.checked(weights, what).to(self.weights, copy=True), *self.frozen]

    def restore(self, snapshot: Snapshot) -> None:
        self.set_weights(snapshot[0])
        self.set_frozen(snapshot[1:])

    @contextmanager
    def using(self, snapshot: Snapshot | None, routed: bool = True) -> Iterator[None]:
        """None goes on with the present weights, and only undoes any edit."""
        before = self.snapshot(self.weights)
        state = self.swaps, self.pairs_started, self.held, self.router.is_suspended
        self.restore(snapshot or before)
        self.swaps += 1
        self.router.is_suspended |= not routed
        try:
            yield
        finally:
            self.swaps, self.pairs_started, self.held, self.router.is_suspended = state
            self.restore(before)

    def switched_off(self) -> AbstractContextManager[None]:
        return self.using(self.untrained(), routed=False)

    @contextmanager
    def pass_set_aside(self) -> Iterator[None]:
        """For other passes between a forward pass and its backward one, which may compute it again."""
        masks, gates = self.masks.drawn, (self.router.example_gates, self.router.token_gates)
        self.masks.use(None)
        yield
        self.masks.use(masks)
        self.router.example_gates, self.router.token_gates = gates

    def for_checkpoint(self, state: Any) -> Any:
        """With plain tensors only."""
        return state

    def from_checkpoint(self, state: Any) -> Any:
        return state

    @abstractmethod
    def save(self, folder: Path, tokenizer: Any, base_model: str, revision: str | None) -> None: ...


def are_equal(one: Snapshot, other: Snapshot) -> bool:
    return all(a is b or a.equal(b.to(a.device)) for a, b in zip(one, other, strict=True))


def own_part(tensor: Any) -> Tensor:
    """What this process holds of a vector that is sharded, and any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
