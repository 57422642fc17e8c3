"""Causal attention over a packed row. A sequence's keys are gathered for it alone, so it sees no other.

Each kind is made for a layout. It is called with queries, keys and values of the shape (tokens, heads, head size), and
with its own `indices`, which a CUDA graph has to take as inputs. On a GPU, sizes are rounded up for those graphs.
"""

import inspect
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from cl_sweep.errors import first_line
from cl_sweep.model.fast.decoder import Decoder
from cl_sweep.model.fast.kernels import Gather, gathering
from cl_sweep.model.layout import Layout, bucket, pack, to_device

log = logging.getLogger(__name__)

# The CPU kernel computes masked scores too, so a long sequence is taken in pieces that stop at their last key.
PIECE_TOKENS = 96
# torch 2.11 takes fewer key heads than query heads without being asked.
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def choose_attention(decoder: Decoder) -> Any:
    """On a GPU, FlashAttention if it runs, and its result and gradient are those of padded attention in fp32.

    No timing decides this: the two round differently, and a run's numbers must not depend on the machine's load.
    """
    if decoder.device.type == "cpu":
        return PiecewiseAttention
    if decoder.dtype == torch.float32:  # which FlashAttention does not take
        return PaddedAttention
    block, packed = decoder.blocks[0], pack([(*range(30), *[1] * 150), (*range(30), *[2] * 50)], [30, 30])
    layout, real, heads = packed.padded(decoder.device), len(packed.tokens), [block.heads, *[block.key_heads] * 2]
    qkv = torch.randn(len(layout.tokens), sum(heads), block.head_size, generator=torch.Generator().manual_seed(0))
    qkv = qkv.to(decoder.device, decoder.dtype)

    @torch.enable_grad()
    def both_ways(kind: Any, x: Tensor) -> tuple[Tensor, ...]:
        x, attention = x.detach().requires_grad_(), kind(layout, decoder)
        output = attention(*x.split(heads, dim=1), *attention.indices)[:real]
        return output.detach(), *torch.autograd.grad(output, x, x.detach().flip(0)[:real, : block.heads])

    try:
        for found, exact in zip(both_ways(VarlenAttention, qkv), both_ways(PaddedAttention, qkv.float()), strict=True):
            if not (found - exact).norm() <= 2 * torch.finfo(decoder.dtype).eps * exact.norm():
                raise RuntimeError("its result differs from that of padded attention")
    except (RuntimeError, TypeError) as error:  # torch may still change this function's arguments
        log.warning("Going on more slowly, without variable-length attention: %s.", first_line(error))
        return PaddedAttention
    return VarlenAttention


class PiecewiseAttention:
    """For a CPU: a call for each stretch of new tokens, against the keys up to its end, for the least arithmetic."""

    def __init__(self, layout: Layout, decoder: Decoder) -> None:
        self.group = decoder.blocks[0].heads // decoder.blocks[0].key_heads
        # A CPU's attention is quicker in bf16 only on AMX's tiles, and even there not backwards.
        has_tiles = torch.cpu.get_capabilities().get("amx_bf16") and not torch.is_grad_enabled()
        self.dtype = decoder.dtype if has_tiles else torch.float32
        keys, self.masks = [], []
        for slots, own in zip(layout.slots, _own_token_counts(layout), strict=True):
            for start in range(len(slots) - own, len(slots), PIECE_TOKENS):
                keys.append(slots[: start + PIECE_TOKENS])
                mask = _causal_mask(start, len(keys[-1]), decoder.window, decoder.device)
                self.masks.append(mask.repeat_interleave(self.group, dim=0).to(self.dtype))
        self.indices = [to_device(np.concatenate(keys), decoder.device)]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, gather: Tensor) -> Tensor:
        query_counts, key_counts = zip(*(mask.shape for mask in self.masks), strict=True)
        # The query heads that share a key head become one longer sequence, which the kernel takes in larger blocks.
        grouped = query.unflatten(1, (-1, self.group)).transpose(0, 1).flatten(1, 2).to(self.dtype)
        keys, values = (it.to(self.dtype).index_select(0, gather)[None].split(key_counts, 1) for it in (key, value))
        outputs = []
        for q, k, v, mask in zip(grouped[None].split(query_counts, dim=2), keys, values, self.masks, strict=True):
            attended = scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), attn_mask=mask)[0]
            outputs.append(attended.unflatten(1, (-1, self.group)).transpose(0, 1))
        return torch.cat(outputs).flatten(1, 2).to(query.dtype)


class VarlenAttention:
    """FlashAttention on sequences of any lengths. The queries stay packed, and each sequence's keys are gathered.

    A sequence whose instruction came earlier has more keys than queries. The kernel aligns the two at their ends.
    """

    def __init__(self, layout: Layout, decoder: Decoder) -> None:
        tokens, queries = len(layout.tokens), _own_token_counts(layout)
        keys = [*layout.slots, np.arange(sum(queries), tokens)]  # the padding is one more sequence
        self.width, self.window = bucket(max(map(len, keys)), 512), decoder.window
        # Spare keys belong to sequences without queries, so their gradient is zero.
        spare = np.arange(-sum(map(len, keys)) % -(-tokens // 2))
        keys += np.split(spare, range(self.width, len(spare), self.width))
        bounds = np.zeros((2, bucket(len(keys), 4) + 1), dtype=np.int32)
        bounds[0, 1 : len(queries) + 2] = *queries, tokens - sum(queries)
        bounds[1, 1 : len(keys) + 1] = list(map(len, keys))
        indices = bounds.cumsum(axis=1, dtype=np.int32), *gathering(np.concatenate(keys), tokens)
        self.indices = [to_device(values, decoder.device) for values in indices]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, *gather: Tensor) -> Any:
        keys, values = (Gather.apply(part, *gather) for part in (key, value))
        options: dict[str, Any] = {"window_size": ((self.window or 0) - 1, 0), **GROUPED}
        return varlen_attn(query, keys, values, bounds[0], bounds[1], self.width, self.width, **options)


class PaddedAttention:
    """Where FlashAttention cannot run, as in fp32 or before Ampere: a row for each sequence."""

    def __init__(self, layout: Layout, decoder: Decoder) -> None:
        self.width, self.window = bucket(max(map(len, layout.slots)), 64), decoder.window
        scatter = np.zeros_like(layout.tokens)
        for row, slots in enumerate(layout.slots):
            scatter[slots] = row * self.width + np.arange(len(slots))
        rows = layout.in_rows(self.width)
        indices = *gathering(rows.ravel(), len(scatter)), *gathering(scatter, rows.size)
        self.indices = [to_device(values, decoder.device) for values in indices]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *indices: Tensor) -> Tensor:
        group = query.shape[1] // key.shape[1]
        # The memory-efficient kernel wants a key head for each query head. Without it, all scores would be kept.
        repeated = [part[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for part in (key, value)]
        padded = Gather.apply(torch.cat([query, *repeated], dim=1), *indices[:3])
        q, k, v = padded.unflatten(0, (-1, self.width)).transpose(1, 2).chunk(3, dim=1)
        mask = None
        if self.window and self.window < self.width:
            mask = _causal_mask(0, self.width, self.window, query.device).to(query.dtype)
        # Padding follows the real tokens, so causality hides it.
        attended = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return Gather.apply(attended.transpose(1, 2).flatten(0, 1), *indices[3:])


def _causal_mask(start: int, end: int, window: int | None, device: torch.device) -> Tensor:
    """To add to the scores of the queries from `start` to `end`, against all keys up to `end`."""
    hidden = torch.full((end - start, end), -torch.inf, device=device)
    return hidden.triu(start + 1) + hidden.tril(start - window) if window else hidden.triu(start + 1)


def _own_token_counts(layout: Layout) -> list[int]:
    """How many of each sequence's tokens no earlier one had. Slots are handed out in order, so those are its last."""
    ends = np.maximum.accumulate([slots[-1] + 1 for slots in layout.slots])
    return np.diff(ends, prepend=0).tolist()
