"""The keys and values of the sequences that are still being decoded."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cl_sweep.model.packing import padded_slots, to_device


class DecodingCache:
    def __init__(self, model: Any) -> None:
        self.config, self.device = model.config, model.device
        self.memory = torch.empty(0, dtype=model.dtype, device=self.device)

    def start_batch(self, slots: Sequence[np.ndarray], width: int) -> None:
        config = self.config
        shape = (config.num_hidden_layers, 2, len(slots), width, config.num_key_value_heads, config.head_dim)
        # Kept from batch to batch: on a CPU, fresh memory costs a page fault for every 4 kB.
        if len(self.memory) < math.prod(shape):
            self.release()
            self.memory = self.memory.new_empty(math.prod(shape))
        self.store = self.memory[: math.prod(shape)].view(shape)
        # Padding copies slot 0, not whatever memory held: a masked NaN would still spread.
        self.source = to_device(padded_slots(slots, width).ravel(), self.device)

    def release(self) -> None:
        self.store = self.memory = self.memory.new_empty(0)

    def fill(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Copies a packed row's keys and values out to the sequences; an instruction's go to all that share it."""
        for target, packed in zip(self.store[layer], (key, value), strict=True):
            torch.index_select(packed, 0, self.source, out=target.flatten(0, 1))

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

    def start_step(self, positions: Sequence[int]) -> Tensor:
        """Readies attention for one new token in each sequence, and returns the positions as a tensor."""
        self.positions = to_device(np.array(positions), self.device)
        self.rows = torch.arange(len(positions), device=self.device)
        self.width = max(positions) + 1
        self.visible = (torch.arange(self.width, device=self.device) <= self.positions[:, None])[:, None, None]
        return self.positions

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.store[layer]
        keys[self.rows, self.positions], values[self.rows, self.positions] = key, value
        # The query heads that share a key head stand in for a sequence of queries, so no key is repeated.
        grouped = query.unflatten(1, (key.shape[1], -1))
        k, v = (part[:, : self.width].transpose(1, 2) for part in (keys, values))
        return scaled_dot_product_attention(grouped, k, v, attn_mask=self.visible).flatten(1, 2)
