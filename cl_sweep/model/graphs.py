"""CUDA graphs: a function's kernels are recorded once for each shape of its inputs, and then launched as one."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Tensor]


def bucket(size: int, least: int, coarse: bool = False) -> int:
    """The next of least × (1, 1.5, 2, 3, 4, 6, ...), or with `coarse` of least × (1, 2, 4, ...)."""
    power = least
    while power < size:
        power *= 2
    return power * 3 // 4 if not coarse and power > least and power * 3 // 4 >= size else power


def record(function: Function, inputs: tuple[Tensor, ...], pool: Any) -> Function:
    """Later inputs are copied to where these are. Any other tensor that the function reads has to stay where it is."""
    graphed: Any = torch.cuda.make_graphed_callables(function, inputs, pool=pool) if inputs[0].is_cuda else function
    return graphed


class Graphs:
    """They share their memory, so one's result, and its backward pass, must be used up before another runs."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.recorded: dict[Hashable, Function] = {}
        self.pool: Any = None
        self.memory: Tensor | None = None

    def __call__(self, function: Function, inputs: list[Tensor], memory: Tensor, variant: Hashable) -> Tensor:
        """`memory` holds all that changes besides the inputs. `variant` tells apart functions with like inputs."""
        if memory is not self.memory:
            self.clear()
            self.memory, self.pool = memory, torch.cuda.graph_pool_handle() if memory.is_cuda else None
        key = variant, *(tensor.shape for tensor in inputs)
        if key not in self.recorded:
            buffers = tuple(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs)
            self.recorded[key] = record(function, buffers, self.pool)
        return self.recorded[key](*inputs)
