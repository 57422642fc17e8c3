"""Causal attention over a packed row. A sequence's keys are gathered for it alone, so it cannot see another.

Queries, keys and values all have the shape (tokens, heads, head size).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cl_sweep.model.engine import Layout
from cl_sweep.model.packing import padded_slots, to_device

# The CPU kernel computes masked scores too, so a long sequence is taken in pieces that stop at their last key.
PIECE_TOKENS = 96


def causal_mask(start: int, end: int, window: int | None, device: torch.device) -> Tensor:
    """To add to the scores of the queries from `start` to `end`, against all keys up to `end`."""
    hidden = torch.full((end - start, end), -torch.inf, device=device)
    return hidden.triu(start + 1) + hidden.tril(start - window) if window else hidden.triu(start + 1)


class PaddedAttention:
    """One call for the whole batch: the fewest kernel launches, for a GPU."""

    def __init__(self, gather: Tensor, scatter: Tensor, window: int | None) -> None:
        self.gather, self.scatter = gather, scatter
        width = gather.shape[1]
        self.mask = causal_mask(0, width, window, gather.device) == 0 if window and window < width else None

    @classmethod
    def of(
        cls, layout: Layout, device: torch.device, window: int | None, shape: tuple[int, int] | None = None
    ) -> "PaddedAttention":
        rows, width = shape or (len(layout.slots), max(map(len, layout.slots)))
        scatter = np.zeros_like(layout.tokens)
        for row, slots in enumerate(layout.slots):
            scatter[slots] = row * width + np.arange(len(slots))
        return cls(to_device(padded_slots(layout.slots, rows, width), device), to_device(scatter, device), window)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        padded = torch.cat([query, key, value], dim=1).index_select(0, self.gather.flatten())
        parts = padded.unflatten(0, self.gather.shape).split([part.shape[1] for part in (query, key, value)], dim=2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        # Padding follows the real tokens, so causality hides it.
        attended = scaled_dot_product_attention(q, k, v, self.mask, is_causal=self.mask is None, enable_gqa=True)
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, self.scatter)


class PiecewiseAttention:
    """A call for each stretch of new tokens, against the keys up to its end: the least arithmetic, for a CPU."""

    def __init__(self, gather: Tensor, masks: list[Tensor]) -> None:
        self.gather, self.masks = gather, masks
        self.grouped_masks: list[Tensor] = []

    @classmethod
    def of(cls, layout: Layout, device: torch.device, window: int | None) -> "PiecewiseAttention":
        keys, masks, covered = [], [], 0
        for slots in layout.slots:
            # Slots are handed out in order, so those that no earlier sequence had are this one's last.
            for start in range(int((slots < covered).sum()), len(slots), PIECE_TOKENS):
                end = min(start + PIECE_TOKENS, len(slots))
                keys.append(slots[:end])
                masks.append(causal_mask(start, end, window, device))
            covered = max(covered, slots[-1] + 1)
        return cls(to_device(np.concatenate(keys), device), masks)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key_heads, group = key.shape[1], query.shape[1] // key.shape[1]
        if not self.grouped_masks:
            self.grouped_masks = [mask.repeat_interleave(group, dim=0) for mask in self.masks]
        # The query heads that share a key head become one longer sequence, which the kernel takes in larger blocks.
        # In fp32 whatever the model's precision: a CPU's bf16 attention is several times slower, above all backwards.
        grouped = query.unflatten(1, (key_heads, group)).transpose(0, 1).flatten(1, 2).float()
        queries = grouped[None].split([len(mask) for mask in self.grouped_masks], dim=2)
        keys, values = (
            part.float().index_select(0, self.gather)[None].split([mask.shape[1] for mask in self.masks], dim=1)
            for part in (key, value)
        )
        outputs = [
            scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), attn_mask=mask)[0]
            .unflatten(1, (-1, group))
            .transpose(0, 1)
            for q, k, v, mask in zip(queries, keys, values, self.grouped_masks, strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2).to(query.dtype)
