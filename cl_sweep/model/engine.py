"""What the fast path and the plain path both offer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from cl_sweep.data.encoding import Example

# From the logits of some rows of a batch, and those rows' numbers, to the next token of each.
Chooser = Callable[[Tensor, Sequence[int]], Tensor]


def greedy(logits: Tensor, rows: Sequence[int]) -> Tensor:
    return logits.argmax(-1)


@dataclass(frozen=True)
class Layout:
    """Where the tokens of some sequences stand in a flat input."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: list[np.ndarray]  # for each sequence, the place of each of its tokens
    source: "Layout | None" = None  # what an encoder reads; the rest is then the decoder's


@dataclass(frozen=True)
class AnswerStates:
    """One row for each answer token of a batch, example after example."""

    hidden: Tensor  # the final hidden states
    features: Tensor  # the least from which the engine can give the logits


class Engine(Protocol):
    name: str
    eos: int
    has_hooks: bool  # whether forward hooks are watching the layers

    def layout(self, batch: Sequence[Example]) -> Layout: ...

    def answer_logits(self, batch: Sequence[Example], layout: Layout) -> Tensor:
        """The logits that predict each answer token, with gradients."""

    def logits(self, features: Tensor) -> Tensor: ...

    def head_inputs(self, batch: Sequence[Example]) -> Tensor:
        """For each answer token; or its logits, in a model that changes them after the head."""

    def generate(self, batch: Sequence[Example], choose: Chooser = greedy) -> list[list[int]]:
        """Each example's continuation, without the stop token."""

    def probe(self, batch: Sequence[Example], generate: bool) -> tuple[AnswerStates, list[list[int]]]: ...

    def release(self) -> bool:
        """Frees the memory that is kept from batch to batch. True if CUDA graphs held some."""


def teacher_forced(example: Example) -> tuple[int, ...]:
    """The stop token is only ever a target, never an input."""
    return example.prompt + example.answer[:-1]


def answer_slots(batch: Sequence[Example], layout: Layout) -> np.ndarray:
    if layout.source:
        return np.concatenate(layout.slots)
    return np.concatenate(
        [slots[len(example.prompt) - 1 :] for example, slots in zip(batch, layout.slots, strict=True)]
    )
