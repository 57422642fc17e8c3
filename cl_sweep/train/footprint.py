"""How much a method keeps beside the trainable weights: examples, and bytes of all kinds."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from cl_sweep.data.encoding import Example
from cl_sweep.methods import Model, Task
from cl_sweep.model.adapter import own_part

BYTES_A_TOKEN = 4
NOT_KEPT = (Model, Task, ModuleType, Logger, type, str, bytes, int, float)


def footprint(kept: Iterable[Any], weights: Tensor) -> tuple[int, int]:
    """The examples in `kept`, and the bytes of their token ids and of its tensors and arrays."""
    examples: set[Example] = set()
    sizes: dict[int, int] = {}  # by address, so that a view adds nothing
    for value in _contents(kept):
        if isinstance(value, Example):
            examples.add(value)
        elif isinstance(value, np.ndarray):
            sizes[id(value)] = value.nbytes
        else:
            storage = own_part(value).to_dense().untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes() if own_part(value) is value else value.nbytes
    sizes.pop(own_part(weights).untyped_storage().data_ptr(), None)
    return len(examples), sum(sizes.values()) + BYTES_A_TOKEN * sum(example.length for example in examples)


def _contents(kept: Iterable[Any]) -> Iterator[Any]:
    """Each example, tensor and array that can be reached from `kept`, but not through the model or a task."""
    waiting = list(kept)
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, NOT_KEPT):
            continue
        seen[id(value)] = value  # which keeps its id taken
        if isinstance(value, Example | Tensor | np.ndarray):
            yield value
        elif isinstance(value, Mapping):
            waiting += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple | set | frozenset | deque):
            waiting += value
        else:
            waiting += getattr(value, "__dict__", {}).values()
