"""Where the tokens of a batch stand in a flat input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cl_sweep.data.encoding import Example

# A larger batch keeps a GPU busy without a CUDA graph.
MAX_GRAPHED_TOKENS = 8192

Batch = Sequence[Example]


@dataclass(frozen=True)
class Layout:
    tokens: np.ndarray
    slots: list[np.ndarray]  # for each sequence, the place of each of its tokens
    source: "Layout | None" = None  # what an encoder reads; the rest is then the decoder's
    has_fixed_shapes: bool = False  # as CUDA graphs need

    def answer_slots(self, batch: Batch) -> np.ndarray:
        """The places whose logits predict the answers, example after example."""
        starts = [0 if self.source else len(example.prompt) - 1 for example in batch]
        return np.concatenate([slots[start:] for start, slots in zip(starts, self.slots, strict=True)])

    def positions(self) -> np.ndarray:
        """Of each token in its sequence."""
        positions = np.zeros_like(self.tokens)
        for slots in self.slots:
            positions[slots] = np.arange(len(slots))
        return positions

    def counts(self) -> np.ndarray:
        """How many sequences have each token: several for a shared instruction, and none for padding."""
        return np.bincount(np.concatenate(self.slots), minlength=len(self.tokens)).astype(np.float32)

    def padded(self, device: torch.device) -> "Layout":
        """On a GPU, tokens of no sequence bring a batch to one of a few sizes, so that batches share CUDA graphs."""
        is_gpu, size = device.type == "cuda", len(self.tokens)
        padding = bucket(size, 128) - size if is_gpu and size <= MAX_GRAPHED_TOKENS else 0
        return Layout(np.pad(self.tokens, (0, padding)), self.slots, has_fixed_shapes=is_gpu)

    def in_rows(self, width: int) -> np.ndarray:
        """Each sequence's slots, followed by any. They differ, since a GPU adds up one slot's copies in turn."""
        rows = np.arange(len(self.slots) * width).reshape(-1, width) % len(self.tokens)
        for row, slots in zip(rows, self.slots, strict=True):
            row[: len(slots)] = slots
        return rows


def pack(sequences: Sequence[tuple[int, ...]], instruction_lengths: Sequence[int] | None = None) -> Layout:
    """One row with no padding, and each instruction once."""
    tokens: list[int] = []
    instructions: dict[tuple[int, ...], np.ndarray] = {}

    def append(piece: tuple[int, ...]) -> np.ndarray:
        tokens.extend(piece)
        return np.arange(len(tokens) - len(piece), len(tokens))

    slots = []
    for sequence, shared in zip(sequences, instruction_lengths or [0] * len(sequences), strict=True):
        instruction = sequence[:shared]
        if instruction not in instructions:
            instructions[instruction] = append(instruction)
        slots.append(np.concatenate([instructions[instruction], append(sequence[shared:])]))
    return Layout(np.array(tokens), slots)


def teacher_forced(batch: Batch) -> list[tuple[int, ...]]:
    """The stop token is only ever a target, never an input."""
    return [example.prompt + example.answer[:-1] for example in batch]


def by_example(values: torch.Tensor, batch: Batch) -> list[torch.Tensor]:
    """Splits what has a row for each answer token."""
    return list(values.split([len(example.answer) for example in batch]))


def bucket(size: int, step: int) -> int:
    """Rounded up to a multiple of `step`, and a large size to one of eight for each doubling."""
    step = max(step, 2 ** (size - 1).bit_length() // 16)
    return -(-size // step) * step


def to_device(values: np.ndarray | Sequence, device: torch.device) -> torch.Tensor:
    # A blocking copy would make the host wait for the GPU's queue.
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)
