"""Causal attention over a packed row in one call, for a GPU. Its sizes are rounded up, so that batches share graphs.

Queries, keys and values all have the shape (tokens, heads, head size).
"""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from cl_sweep.errors import first_line
from cl_sweep.model.attention import causal_mask
from cl_sweep.model.decoder import Block
from cl_sweep.model.engine import Layout
from cl_sweep.model.packing import bucket, own_token_counts, pack, pad_layout, padded_slots, to_device

log = logging.getLogger(__name__)

# torch 2.11 takes fewer key heads than query heads without being asked.
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def choose_attention(block: Block, window: int | None) -> Any:
    """FlashAttention if it runs here, and its result and gradient are those of padded attention in fp32.

    No timing decides this: the two round differently, and a run's numbers must not depend on the machine's load.
    """
    like, heads = block.attention_norm, [block.heads, block.key_heads, block.key_heads]
    if like.dtype == torch.float32:  # which FlashAttention does not take
        return PaddedAttention
    packed = pack([(*range(30), *[1] * 150), (*range(30), *[2] * 50)], instruction_lengths=[30, 30])
    layout, real = pad_layout(packed, 256), len(packed.tokens)
    qkv = torch.randn(256, sum(heads), block.head_size, generator=torch.Generator().manual_seed(0)).to(like)

    @torch.enable_grad()
    def both_ways(kind: Any, x: Tensor) -> tuple[Tensor, ...]:
        x = x.detach().requires_grad_()
        output = kind.of(layout, like.device, window)(0, *x.split(heads, dim=1))[:real]
        return output.detach(), *torch.autograd.grad(output, x, x.detach().flip(0)[:real, : block.heads])

    try:
        for found, exact in zip(both_ways(VarlenAttention, qkv), both_ways(PaddedAttention, qkv.float()), strict=True):
            if not (found - exact).norm() <= 2 * torch.finfo(like.dtype).eps * exact.norm():
                raise RuntimeError("its result differs from that of padded attention")
    except (RuntimeError, TypeError) as error:  # torch may still change this function's arguments
        log.warning("Going on more slowly, without variable-length attention: %s.", first_line(error))
        return PaddedAttention
    return VarlenAttention


@dataclass(frozen=True)
class VarlenAttention:
    """FlashAttention on sequences of any lengths. The queries stay packed, and each sequence's keys are gathered.

    A sequence whose instruction came earlier has more keys than queries. The kernel aligns the two at their ends.
    """

    indices: Sequence[Tensor]
    width: int
    window: int | None

    @classmethod
    def of(cls, layout: Layout, device: torch.device, window: int | None) -> "VarlenAttention":
        tokens, queries = len(layout.tokens), own_token_counts(layout)
        keys = [*layout.slots, np.arange(sum(queries), tokens)]  # the padding is one more sequence
        width, needed = bucket(max(map(len, keys)), 512), sum(map(len, keys))
        # Spare keys belong to sequences without queries, so their gradient is zero.
        spare = np.arange(-needed % -(-tokens // 2))
        keys += np.split(spare, range(width, len(spare), width))
        bounds = np.zeros((2, bucket(len(keys), 4) + 1), dtype=np.int32)
        bounds[0, 1 : len(queries) + 2] = *queries, tokens - sum(queries)
        bounds[1, 1 : len(keys) + 1] = list(map(len, keys))
        gather = np.concatenate(keys)
        copies = np.argsort(gather, kind="stable")
        first_copies = np.searchsorted(gather[copies], np.arange(tokens))
        indices = bounds.cumsum(axis=1, dtype=np.int32), gather, copies, first_copies
        return cls([to_device(values, device) for values in indices], width, window)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (query_bounds, key_bounds), *gather = self.indices
        keys, values = (_Gather.apply(part, *gather) for part in (key, value))
        options: dict[str, Any] = {"window_size": ((self.window or 0) - 1, 0), **GROUPED}
        attended: Any = varlen_attn(query, keys, values, query_bounds, key_bounds, self.width, self.width, **options)
        return attended


class _Gather(torch.autograd.Function):
    """index_select's own backward pass adds up a row's copies in no fixed order, and rounds after each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, gather: Tensor, copies: Tensor, first_copies: Tensor) -> Tensor:
        ctx.save_for_backward(copies, first_copies)
        return rows.index_select(0, gather)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None, None]:
        [slope], (copies, first_copies) = slopes, ctx.saved_tensors
        summed = embedding_bag(copies, slope.flatten(1), first_copies, mode="sum")
        return summed.unflatten(1, slope.shape[1:]), None, None, None


@dataclass(frozen=True)
class PaddedAttention:
    """Where FlashAttention cannot run, as in fp32 or before Ampere: a row for each sequence."""

    indices: Sequence[Tensor]
    width: int
    window: int | None

    @classmethod
    def of(cls, layout: Layout, device: torch.device, window: int | None) -> "PaddedAttention":
        width = bucket(max(map(len, layout.slots)), 64)
        scatter = np.zeros_like(layout.tokens)
        for row, slots in enumerate(layout.slots):
            scatter[slots] = row * width + np.arange(len(slots))
        return cls([to_device(padded_slots(layout.slots, width), device), to_device(scatter, device)], width, window)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (gather, scatter), group = self.indices, query.shape[1] // key.shape[1]
        # The memory-efficient kernel wants a key head for each query head. Without it, all scores would be kept.
        repeated = [part[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for part in (key, value)]
        padded = torch.cat([query, *repeated], dim=1).index_select(0, gather.flatten())
        q, k, v = padded.unflatten(0, gather.shape).transpose(1, 2).chunk(3, dim=1)
        mask = None
        if self.window and self.window < self.width:
            mask = causal_mask(0, self.width, self.window, query.device).to(query.dtype)
        # Padding follows the real tokens, so causality hides it.
        attended = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, scatter)
