"""The keys and values of the sequences that are being decoded, and guesses at an output that spare decoding it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cl_sweep.data.encoding import Example
from cl_sweep.model.device import in_any_order
from cl_sweep.model.fast.decoder import Attend, Decoder
from cl_sweep.model.layout import Batch, Layout, to_device

# A private operation, which also returns the logarithm of each query's sum. Without it, no instruction is held apart.
ATTENTION_WITH_SUMS = "_scaled_dot_product_flash_attention_for_cpu"
# A gold answer up to this long is cheaper to try than to decode.
SHORT_ANSWER_TOKENS = 16
# An output is taken to be in a loop once its last so many tokens have come before.
REPEATED_TOKENS = 5
# A pass reads about this many tokens in the time that decoding takes for one.
READ_FOR_ONE_DECODED = 24


class DecodingCache:
    """Each sequence has a row. An instruction that all of them share can be held once, apart from the rows."""

    def __init__(self, decoder: Decoder) -> None:
        self.layers, self.window, self.device = len(decoder.blocks), decoder.window, decoder.device
        self.token_shape = decoder.blocks[0].key_heads, decoder.blocks[0].head_size
        self.memory = torch.empty(0, dtype=decoder.dtype, device=self.device)
        # On a GPU, attending in two parts would cost more in launches than it saves in reading.
        self.can_share = self.memory.is_cpu and not self.window and hasattr(torch.ops.aten, ATTENTION_WITH_SUMS)

    def start_batch(self, batch: Batch, layout: Layout) -> Tensor:
        """Returns the packed token that each place is to be filled from."""
        has_one_instruction = len(batch) > 1 and all(slots[0] == 0 for slots in layout.slots)
        self.shared = batch[0].shared if has_one_instruction and self.can_share else 0
        self.rows = list(range(len(batch)))  # the example in each
        end = max(*(len(example.prompt) + example.max_new_tokens for example in batch), *map(len, layout.slots))
        shape = (self.layers, 2, len(batch), self._width(end), *self.token_shape)
        # Kept from batch to batch: on a CPU, fresh memory costs a page fault for every 4 kB.
        if len(self.memory) < math.prod(shape):
            self.release()
            self.memory = self.memory.new_empty(math.prod(shape))
        self.store = self.memory[: math.prod(shape)].view(shape)
        self.instruction = self.memory.new_empty(self.layers, 2, self.shared, *self.token_shape)
        # Padding copies tokens too, and keeps nothing that memory held: a masked NaN would still spread.
        return to_device(layout.in_rows(self.shared + self._width(end))[:, self.shared :].ravel(), self.device)

    def _width(self, end: int) -> int:
        """A multiple of 8, or a GPU's attention would pad the mask in every layer."""
        return math.ceil((end - self.shared) / 8) * 8

    def release(self) -> None:
        self.store = self.instruction = self.memory = self.memory.new_empty(0)

    def fill(self, layer: int, sources: Tensor, key: Tensor, value: Tensor) -> None:
        """From a packed row, which begins with any shared instruction."""
        for target, instruction, packed in zip(self.store[layer], self.instruction[layer], (key, value), strict=True):
            torch.index_select(packed, 0, sources, out=target.flatten(0, 1))
            if self.shared:
                instruction.copy_(packed[: self.shared])

    def fill_lowest_layers(self, rows: Sequence[int], sequences: Sequence[Tensor]) -> None:
        """From each row's keys and values, as tokens × layers × 2 × heads × head size."""
        layers = sequences[0].shape[1]
        if not self.memory.is_cpu:  # where finished rows are computed too, and must not read what memory held
            self.store[:layers] = 0
        self.instruction[:layers] = sequences[0][: self.shared].movedim(0, 2)
        for row, sequence in zip(rows, sequences, strict=True):
            own = sequence[self.shared :]
            self.store[:layers, :, row, : len(own)] = own.movedim(0, 2)
            self.store[:layers, :, row, len(own) :] = 0

    def keep(self, live: Sequence[int]) -> None:
        """Drops all other examples, by moving the last of these into their rows."""
        holes = [at for at in range(len(live)) if self.rows[at] not in live]
        movers = [at for at in range(len(live), len(self.rows)) if self.rows[at] in live]
        for hole, mover in zip(holes, movers, strict=True):
            self.store[:, :, hole], self.rows[hole] = self.store[:, :, mover], self.rows[mover]
        self.store, self.rows = self.store[:, :, : len(live)], self.rows[: len(live)]

    def attention(self, positions: Tensor, end: int) -> Attend:
        """For one new token in each row. All of `positions` are below `end`."""
        rows, places, width = (
            torch.arange(len(positions), device=self.device),
            positions - self.shared,
            self._width(end),
        )
        ages = places[:, None, None, None] - torch.arange(width, device=self.device)
        unseen = (ages < 0) | (ages >= self.window) if self.window else ages < 0
        mask = torch.zeros_like(unseen, dtype=self.memory.dtype).masked_fill_(unseen, -torch.inf)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.store[layer]
            with in_any_order():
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


def followed(example: Example, predictions: Tensor) -> list[int]:
    """The greedy output as far as a pass over the example's answer shows it: up to the first other token."""
    tokens = predictions.tolist()
    agreed = next((at for at, token in enumerate(example.answer) if tokens[at] != token), len(tokens))
    return tokens[: min(agreed + 1, example.max_new_tokens)]


def looping_on(batch: Batch, outputs: Sequence[list[int]]) -> list[Example] | None:
    """The examples with their loops, up to the limit, as answers. None unless all loop and a pass would be quicker."""
    left = max(example.max_new_tokens - len(output) for example, output in zip(batch, outputs, strict=True))
    if sum(len(example.prompt) + example.max_new_tokens for example in batch) > READ_FOR_ONE_DECODED * left:
        return None
    drafts = []
    for example, output in zip(batch, outputs, strict=True):
        ending = output[-REPEATED_TOKENS:]
        period = next((at for at in range(1, len(output)) if output[-REPEATED_TOKENS - at : -at] == ending), None)
        if period is None:
            return None
        loop = islice(cycle(output[-period:]), example.max_new_tokens - len(output))
        drafts.append(replace(example, answer=(*output, *loop)))
    return drafts
