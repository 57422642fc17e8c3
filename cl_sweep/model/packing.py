"""Packing a batch into one row with no padding and each instruction once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cl_sweep.model.engine import Layout

# A larger batch keeps a GPU busy without a graph.
MAX_GRAPHED_TOKENS = 8192


def pack(sequences: Sequence[tuple[int, ...]], instruction_lengths: Sequence[int] | None = None) -> Layout:
    tokens: list[int] = []
    positions: list[int] = []
    instructions: dict[tuple[int, ...], np.ndarray] = {}

    def append(piece: tuple[int, ...], position: int) -> np.ndarray:
        tokens.extend(piece)
        positions.extend(range(position, position + len(piece)))
        return np.arange(len(tokens) - len(piece), len(tokens))

    slots = []
    for sequence, shared in zip(sequences, instruction_lengths or [0] * len(sequences), strict=True):
        instruction = sequence[:shared]
        if instruction not in instructions:
            instructions[instruction] = append(instruction, 0)
        slots.append(np.concatenate([instructions[instruction], append(sequence[shared:], shared)]))
    return Layout(np.array(tokens), np.array(positions), slots)


def own_token_counts(layout: Layout) -> list[int]:
    """How many of each sequence's tokens no earlier one had. Slots are handed out in order, so those are its last."""
    ends = np.maximum.accumulate([slots[-1] + 1 for slots in layout.slots])
    return np.diff(ends, prepend=0).tolist()


def bucket(size: int, step: int) -> int:
    """Rounded up to a multiple of `step`, and a large size to one of eight for each doubling."""
    step = max(step, 2 ** (size - 1).bit_length() // 16)
    return -(-size // step) * step


def padded_size(tokens: int, device: torch.device) -> int:
    """On a GPU, batches come in few sizes, so that they share CUDA graphs."""
    return bucket(tokens, 128) if device.type == "cuda" and tokens <= MAX_GRAPHED_TOKENS else tokens


def pad_layout(layout: Layout, size: int) -> Layout:
    """Adds tokens that belong to no sequence."""
    padding = (0, size - len(layout.tokens))
    return Layout(np.pad(layout.tokens, padding), np.pad(layout.positions, padding), layout.slots)


def padded_slots(slots: Sequence[np.ndarray], width: int) -> np.ndarray:
    padded = np.zeros((len(slots), width), dtype=np.int64)
    for row, places in enumerate(slots):
        padded[row, : len(places)] = places
    return padded


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    # A blocking copy would make the host wait for the GPU's queue.
    return torch.from_numpy(values).to(device, non_blocking=True)
