"""The fast path: no padding, each instruction once a batch, and the vocabulary head at answer positions only."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_sweep.config.run import ComputeSettings
from cl_sweep.data.encoding import Example
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.allocator import reuse_freed_memory
from cl_sweep.model.attention import PaddedAttention, PiecewiseAttention
from cl_sweep.model.cache import DecodingCache
from cl_sweep.model.decoder import Attention, Decoder, sliding_window
from cl_sweep.model.engine import AnswerStates, Chooser, Layout, answer_slots, greedy, teacher_forced
from cl_sweep.model.frozen import FrozenBlocks
from cl_sweep.model.graphs import Graphs, bucket
from cl_sweep.model.kernels import Kernels
from cl_sweep.model.packing import pack, pad_layout, to_device
from cl_sweep.model.shelf import Shelf
from cl_sweep.model.stacks import Stacks, Updates

# Compiled code and CUDA graphs pad to buckets from these up, so that they meet few shapes.
LEAST_TOKENS, LEAST_WIDTH, LEAST_ROWS = 256, 128, 8
# A gold answer up to this long is cheaper to try than to decode.
SHORT_ANSWER_TOKENS = 16


class PackedEngine:
    name = "fast"

    def __init__(self, adapter: Adapter, eos: int, compute: ComputeSettings) -> None:
        self.model = model = adapter.model.get_base_model()
        self.eos, self.router, self.masks = eos, adapter.router, adapter.masks
        self.has_hooks = False  # then the adapted layers are called one by one
        self.device: torch.device = model.device
        self.window = sliding_window(model)
        kernels = Kernels(model, for_compiler=compute.compile)
        self.decoder = Decoder(model, kernels, compute.gradient_checkpointing)
        kernels.install(model)
        if self.device.type == "cpu":
            reuse_freed_memory()
        self.stacks = Stacks(adapter, [block.projections for block in self.decoder.blocks], kernels.dtype)
        self.cache = DecodingCache(model, self.decoder, self.window)
        self.attention: Any = PiecewiseAttention if self.device.type == "cpu" else PaddedAttention
        self.frozen: FrozenBlocks | None = None
        self.compute = compute
        self.static_pass = torch.compile(self._static_pass) if compute.compile else self._static_pass
        self.training_graphs, self.decoding_graphs = Graphs(), Graphs()

    def keep_frozen_blocks_on(self, shelf: Shelf) -> None:
        if self.decoder.first_adapted:
            self.frozen = FrozenBlocks(self.decoder, self._attention, shelf)

    def layout(self, batch: Sequence[Example]) -> Layout:
        layout = self._pack(batch, [teacher_forced(example) for example in batch])
        return pad_layout(layout, bucket(len(layout.tokens), LEAST_TOKENS)) if self._trains_in_buckets else layout

    def answer_logits(self, batch: Sequence[Example], layout: Layout) -> Tensor:
        if not self.compute.cuda_graphs:
            self.cache.release()  # training needs the memory
        self.router.begin(batch)
        if not self._trains_in_buckets:
            return self.logits(self._hidden(batch, layout, self._pairs()))
        width = bucket(max(map(len, layout.slots)), LEAST_WIDTH, coarse=True)
        padded = PaddedAttention.of(layout, self.device, None, (bucket(len(batch), LEAST_ROWS, coarse=True), width))
        inputs = [self._input(batch, layout), self._tensor(layout.positions), padded.gather, padded.scatter]
        inputs += self._pairs()
        run = partial(self.static_pass, self.masks.drawn)
        if self.compute.cuda_graphs:
            hidden = self.training_graphs(run, inputs, self.masks.memory, variant=self.masks.drawn is None)
        else:
            hidden = run(*inputs)
        return self.logits(hidden.index_select(0, self._tensor(answer_slots(batch, layout))))

    def logits(self, features: Tensor) -> Tensor:
        head = self.model.lm_head
        if features.dtype == head.weight.dtype:
            return head(features)
        return torch.nn.functional.linear(features, head.weight.to(features.dtype))

    def generate(self, batch: Sequence[Example], choose: Chooser = greedy) -> list[list[int]]:
        if choose is greedy and all(len(example.answer) <= SHORT_ANSWER_TOKENS for example in batch):
            return self.probe(batch, generate=True)[1]
        layout, pairs = self._pack(batch, [example.prompt for example in batch]), self._pairs()
        self.router.begin(batch)
        logits = self.logits(self._hidden(batch, layout, pairs, will_decode=True))
        outputs = [[token] for token in choose(logits, range(len(batch))).tolist()]
        return self._finish(batch, layout, pairs, outputs, choose)

    def probe(self, batch: Sequence[Example], generate: bool) -> tuple[AnswerStates, list[list[int]]]:
        layout, pairs = self._pack(batch, [teacher_forced(example) for example in batch]), self._pairs()
        self.router.begin(batch)
        hidden = self._hidden(batch, layout, pairs, will_decode=generate)
        states = AnswerStates(hidden, features=hidden)
        if not generate:
            return states, []
        # While argmax agrees with the gold answer, this pass has already done the decoding.
        predictions = self.logits(hidden).argmax(-1).cpu().split([len(example.answer) for example in batch])
        outputs = []
        for example, prediction in zip(batch, predictions, strict=True):
            tokens = prediction.tolist()
            agreed = next((at for at, gold in enumerate(example.answer) if tokens[at] != gold), len(tokens))
            outputs.append(tokens[: min(agreed + 1, example.max_new_tokens)])
        return states, self._finish(batch, layout, pairs, outputs, greedy)

    def release(self) -> None:
        self.training_graphs.clear()
        self.decoding_graphs.clear()
        self.cache.release()

    @property
    def _is_fused(self) -> bool:
        return self.stacks.can_serve and not self.has_hooks

    @property
    def _trains_in_buckets(self) -> bool:
        return (self.compute.compile or self.compute.cuda_graphs) and self._is_fused and torch.is_grad_enabled()

    @property
    def _decodes_in_graphs(self) -> bool:
        return self.compute.cuda_graphs and self._is_fused

    def _pairs(self) -> list[Tensor]:
        return self.stacks.tensors() if self._is_fused else []

    def _pack(self, batch: Sequence[Example], sequences: Sequence[tuple[int, ...]]) -> Layout:
        # With a gate for each example, an instruction's states differ from one example to the next.
        is_by_example = self.router.by_example is not None
        self.decoder.splits_mlp = not is_by_example
        return pack(sequences, None if is_by_example else [example.shared for example in batch])

    def _attention(self, layout: Layout) -> Attention:
        return self.attention.of(layout, self.device, self.window)

    @property
    def _start(self) -> int:
        return len(self.frozen.blocks) if self.frozen else 0

    def _input(self, batch: Sequence[Example], layout: Layout, will_decode: bool = False) -> Tensor:
        """Of block `_start`."""
        if self.frozen:
            return self.frozen.hidden(batch, layout, will_decode)
        return self.decoder.body.embed_tokens(self._tensor(layout.tokens))

    def _hidden(
        self, batch: Sequence[Example], layout: Layout, pairs: list[Tensor], will_decode: bool = False
    ) -> Tensor:
        """The final hidden states that predict the answers, as far as the layout holds them."""
        if self.router.by_example:
            self.router.pack(layout.slots)
        if will_decode:
            self._start_cache(batch, layout)
        separate = self._attention(layout)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if will_decode:
                self.cache.fill(layer, key, value)
            return separate(layer, query, key, value)

        hidden, positions = self._input(batch, layout, will_decode), self._tensor(layout.positions)
        updates, wanted = self.stacks.updates(pairs, self.masks.drawn), self._tensor(answer_slots(batch, layout))
        return self.decoder(hidden, positions, attend, updates, self._start, wanted)

    def _static_pass(
        self, masks: Tensor | None, hidden: Tensor, positions: Tensor, gather: Tensor, scatter: Tensor, *pairs: Tensor
    ) -> Tensor:
        attend = PaddedAttention(gather, scatter, self.window)
        return self.decoder(hidden, positions, attend, self.stacks.updates(pairs, masks), self._start)

    def _start_cache(self, batch: Sequence[Example], layout: Layout) -> None:
        rows, shared = len(batch), 0
        width = max(*(len(example.prompt) + example.max_new_tokens for example in batch), *map(len, layout.slots))
        if self._decodes_in_graphs:
            rows, width = bucket(rows, LEAST_ROWS), bucket(width, LEAST_WIDTH)
        elif self.attention is PiecewiseAttention and not self.window:
            # On a GPU, attending in two parts would cost more in launches than it saves in reading.
            has_one_instruction = all(slots[0] == 0 for slots in layout.slots)
            shared = batch[0].shared if has_one_instruction and rows > 1 else 0
        self.cache.start_batch(layout.slots, rows, width, shared)

    def _finish(
        self, batch: Sequence[Example], layout: Layout, pairs: list[Tensor], outputs: list[list[int]], choose: Chooser
    ) -> list[list[int]]:
        """Extends each output, whose last token is not in the cache yet, until it stops or reaches its limit."""

        def goes_on(row: int) -> bool:
            return outputs[row][-1] != self.eos and len(outputs[row]) < batch[row].max_new_tokens

        held = list(range(len(batch)))  # the example in each row of the cache
        if self.frozen and (live := list(filter(goes_on, held))):
            for row, keys in zip(live, self.frozen.keys(batch, layout, live), strict=True):
                self.cache.fill_row(row, keys)
        step = self._graphed_step(pairs) if self._decodes_in_graphs else self._eager_step(pairs)
        while any(alive := list(map(goes_on, held))):
            if not self._decodes_in_graphs:  # whose rows stay where they are
                held = [held[old] for old in self.cache.keep(alive)]
            self.router.choose(np.array(held))
            positions = [len(batch[row].prompt) + len(outputs[row]) - 1 for row in held]
            logits = step(np.array([[outputs[row][-1] for row in held], positions]))
            for row, token in zip(held, choose(logits, held).tolist(), strict=True):
                if goes_on(row):
                    outputs[row].append(token)
        return [output[:-1] if output[-1] == self.eos else output for output in outputs]

    def _eager_step(self, pairs: list[Tensor]) -> Callable[[np.ndarray], Tensor]:
        updates = self.stacks.updates(pairs, None)
        return lambda news: self._next_logits(self._tensor(news), int(news[1].max()) + 1, updates)

    def _graphed_step(self, pairs: list[Tensor]) -> Callable[[np.ndarray], Tensor]:
        rows, width = self.cache.store.shape[2:4]

        def run(news: Tensor, *pairs: Tensor) -> Tensor:
            return self._next_logits(news, width, self.stacks.updates(pairs, None))

        def step(news: np.ndarray) -> Tensor:
            padded = self._tensor(np.pad(news, ((0, 0), (0, rows - news.shape[1]))))
            return self.decoding_graphs(run, [padded, *pairs], self.cache.memory, variant=width)[: news.shape[1]]

        return step

    def _next_logits(self, news: Tensor, end: int, updates: Updates) -> Tensor:
        """`news` holds a token for each row of the cache, and its position."""
        tokens, positions = news
        attend = self.cache.attention(positions, end)
        return self.logits(self.decoder(self.decoder.body.embed_tokens(tokens), positions, attend, updates))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, self.device)
