"""The keys and values of the sequences that are still being decoded."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cl_sweep.model.decoder import Attention, Decoder
from cl_sweep.model.packing import padded_slots, to_device

# A private operation, which also returns the logarithm of each query's sum. Without it, no instruction is held apart.
ATTENTION_WITH_SUMS = "_scaled_dot_product_flash_attention_for_cpu"


def _aligned(width: int) -> int:
    """A GPU's attention would otherwise pad the mask, in every layer."""
    return -(-width // 8) * 8


class DecodingCache:
    """Each sequence has a row. An instruction that all of them share can be held once, apart from the rows."""

    def __init__(self, model: Any, decoder: Decoder, window: int | None) -> None:
        self.layers, self.window, self.device = len(decoder.blocks), window, model.device
        self.token_shape = decoder.blocks[0].key_heads, decoder.blocks[0].head_size
        self.memory = torch.empty(0, dtype=model.dtype, device=self.device)
        # On a GPU, attending in two parts would cost more in launches than it saves in reading.
        self.can_share = self.device.type == "cpu" and not window and hasattr(torch.ops.aten, ATTENTION_WITH_SUMS)

    def start_batch(self, slots: Sequence[np.ndarray], width: int, shared: int) -> Tensor:
        """`width` counts the `shared` tokens too. Returns the packed token that each place is to be filled from."""
        width = _aligned(width - shared)
        shape = (self.layers, 2, len(slots), width, *self.token_shape)
        # Kept from batch to batch: on a CPU, fresh memory costs a page fault for every 4 kB.
        if len(self.memory) < math.prod(shape):
            self.release()
            self.memory = self.memory.new_empty(math.prod(shape))
        self.store, self.shared = self.memory[: math.prod(shape)].view(shape), shared
        self.instruction = self.memory.new_empty(self.layers, 2, shared, *self.token_shape)
        # Padding copies slot 0, not whatever memory held: a masked NaN would still spread.
        return to_device(padded_slots([places[shared:] for places in slots], width).ravel(), self.device)

    def release(self) -> None:
        self.store = self.instruction = self.memory = self.memory.new_empty(0)

    def fill(self, layer: int, sources: Tensor, key: Tensor, value: Tensor) -> None:
        """From a packed row, which begins with any shared instruction."""
        for target, instruction, packed in zip(self.store[layer], self.instruction[layer], (key, value), strict=True):
            torch.index_select(packed, 0, sources, out=target.flatten(0, 1))
            if self.shared:
                instruction.copy_(packed[: self.shared])

    def fill_row(self, row: int, lowest: Tensor) -> None:
        """With one sequence's keys and values in the lowest layers, as layers × 2 × tokens × heads × head size."""
        layers, own = len(lowest), lowest.shape[2] - self.shared
        self.instruction[:layers] = lowest[:, :, : self.shared]
        self.store[:layers, :, row, :own] = lowest[:, :, self.shared :]
        self.store[:layers, :, row, own:] = 0

    def keep(self, alive: Sequence[bool]) -> list[int]:
        """Drops finished sequences by moving the last ones into their places. Returns each new row's old one."""
        count = sum(alive)
        holes = [row for row in range(count) if not alive[row]]
        movers = [row for row in range(count, len(alive)) if alive[row]]
        order = list(range(count))
        for hole, mover in zip(holes, movers, strict=True):
            self.store[:, :, hole] = self.store[:, :, mover]
            order[hole] = mover
        self.store = self.store[:, :, :count]
        return order

    def attention(self, positions: Tensor, end: int) -> Attention:
        """For one new token in each row. All of `positions` are below `end`."""
        rows, places = torch.arange(len(positions), device=self.device), positions - self.shared
        width = _aligned(end - self.shared)
        ages = places[:, None, None, None] - torch.arange(width, device=self.device)
        unseen = (ages < 0) | (ages >= self.window) if self.window else ages < 0
        mask = torch.zeros_like(unseen, dtype=self.memory.dtype).masked_fill_(unseen, -torch.inf)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.store[layer]
            keys[rows, places], values[rows, places] = key, value
            # The query heads that share a key head stand in for a sequence of queries, so no key is repeated.
            grouped = query.unflatten(1, (key.shape[1], -1))
            k, v = (part[:, :width].transpose(1, 2) for part in (keys, values))
            if self.shared:
                return self._with_instruction(layer, grouped, k, v, mask).flatten(1, 2)
            return scaled_dot_product_attention(grouped, k, v, attn_mask=mask).flatten(1, 2)

        return attend

    def _with_instruction(self, layer: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attends to the two parts in turn, and weighs them by the sums of their exponentiated scores."""
        attend = getattr(torch.ops.aten, ATTENTION_WITH_SUMS)
        own, own_sum = attend(query, key, value, attn_mask=mask)
        # For the instruction, all rows' queries are one sequence.
        shared, shared_sum = (
            part[0].unflatten(1, (len(query), -1)).transpose(0, 1)
            for part in attend(
                query.transpose(0, 1).flatten(1, 2)[None], *self.instruction[layer, :, None].transpose(2, 3)
            )
        )
        return torch.lerp(own.float(), shared.float(), torch.sigmoid(shared_sum - own_sum)[..., None]).to(own.dtype)
