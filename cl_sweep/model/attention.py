"""Causal attention over a packed row, for a CPU. A sequence's keys are gathered for it alone, so it sees no other.

Queries, keys and values all have the shape (tokens, heads, head size).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cl_sweep.model.engine import Layout
from cl_sweep.model.packing import own_token_counts, to_device

# The CPU kernel computes masked scores too, so a long sequence is taken in pieces that stop at their last key.
PIECE_TOKENS = 96


def causal_mask(start: int, end: int, window: int | None, device: torch.device) -> Tensor:
    """To add to the scores of the queries from `start` to `end`, against all keys up to `end`."""
    hidden = torch.full((end - start, end), -torch.inf, device=device)
    return hidden.triu(start + 1) + hidden.tril(start - window) if window else hidden.triu(start + 1)


class PiecewiseAttention:
    """A call for each stretch of new tokens, against the keys up to its end: the least arithmetic."""

    def __init__(self, gather: Tensor, masks: list[Tensor]) -> None:
        self.gather, self.masks = gather, masks
        self.grouped_masks: list[Tensor] = []

    @classmethod
    def of(cls, layout: Layout, device: torch.device, window: int | None) -> "PiecewiseAttention":
        keys, masks = [], []
        for slots, own in zip(layout.slots, own_token_counts(layout), strict=True):
            for start in range(len(slots) - own, len(slots), PIECE_TOKENS):
                end = min(start + PIECE_TOKENS, len(slots))
                keys.append(slots[:end])
                masks.append(causal_mask(start, end, window, device))
        return cls(to_device(np.concatenate(keys), device), masks)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key_heads, group = key.shape[1], query.shape[1] // key.shape[1]
        if not self.grouped_masks:
            # A CPU's attention is quicker in bf16 only on AMX's tiles, and even there not backwards.
            has_tiles = torch.cpu.get_capabilities().get("amx_bf16") and not torch.is_grad_enabled()
            dtype = query.dtype if has_tiles else torch.float32
            self.grouped_masks = [mask.repeat_interleave(group, dim=0).to(dtype) for mask in self.masks]
        dtype = self.grouped_masks[0].dtype
        # The query heads that share a key head become one longer sequence, which the kernel takes in larger blocks.
        grouped = query.unflatten(1, (key_heads, group)).transpose(0, 1).flatten(1, 2).to(dtype)
        queries = grouped[None].split([len(mask) for mask in self.grouped_masks], dim=2)
        keys, values = (
            part.to(dtype).index_select(0, self.gather)[None].split([mask.shape[1] for mask in self.masks], dim=1)
            for part in (key, value)
        )
        outputs = [
            scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), attn_mask=mask)[0]
            .unflatten(1, (-1, group))
            .transpose(0, 1)
            for q, k, v, mask in zip(queries, keys, values, self.grouped_masks, strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2).to(query.dtype)
