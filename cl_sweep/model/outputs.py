"""Statistics of the adapted layers' outputs during a training pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_sweep.model.adapter import Adapter
from cl_sweep.model.engine import Layout
from cl_sweep.model.packing import to_device


class OutputSums:
    """For each layer, the sums over a batch's tokens of function(A x) and of function(the layer's whole output)."""

    def __init__(self, adapter: Adapter, function: Callable[[Tensor], Tensor]) -> None:
        self.adapter, self.function = adapter, function
        layers = adapter.layers(adapter.weights.detach())
        self.sums = [(layer.A.new_zeros(len(layer.A)), layer.B.new_zeros(len(layer.B))) for layer in layers]

    def reset(self) -> None:
        for pair in self.sums:
            for values in pair:
                values.zero_()

    @contextmanager
    def of_pass(self, layout: Layout) -> Iterator[None]:
        adapter = self.adapter
        own, of_source = self._weights(layout), self._weights(layout.source or layout)
        with ExitStack() as hooks:
            for at, sums in enumerate(self.sums):
                weights = of_source if adapter.reads_source[at] else own
                for module, total in zip((adapter.factors[2 * at], adapter.modules[at]), sums, strict=True):
                    hooks.enter_context(module.register_forward_hook(partial(self._add, total, weights)))
            yield

    def _weights(self, layout: Layout) -> Tensor:
        """A shared instruction counts once for each of its examples, and padding not at all."""
        counts = np.bincount(np.concatenate(layout.slots), minlength=len(layout.tokens)).astype(np.float32)
        return to_device(counts, self.adapter.weights.device)

    @torch.no_grad()
    def _add(self, total: Tensor, weights: Tensor, module: Any, inputs: Any, output: Tensor) -> None:
        trainable = output.flatten(0, -2)[:, -len(total) :]  # frozen ranks come first
        total += weights @ self.function(trainable.float())
