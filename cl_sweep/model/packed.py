"""The fast path: no padding, each instruction once a batch, and the vocabulary head at answer positions only."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_sweep.config.run import ComputeSettings
from cl_sweep.data.encoding import Example
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.attention import PiecewiseAttention
from cl_sweep.model.cache import DecodingCache
from cl_sweep.model.decoder import Attention, Decoder, sliding_window
from cl_sweep.model.drafts import SHORT_ANSWER_TOKENS, followed, looping_on
from cl_sweep.model.engine import AnswerStates, Chooser, Layout, answer_slots, greedy, teacher_forced
from cl_sweep.model.frozen import FrozenBlocks
from cl_sweep.model.gpu_attention import choose_attention
from cl_sweep.model.graphs import Graphs
from cl_sweep.model.kernels import Kernels
from cl_sweep.model.packing import MAX_GRAPHED_TOKENS, pack, pad_layout, padded_size, to_device
from cl_sweep.model.shelf import Shelf
from cl_sweep.model.stacks import Stacks, Updates

# Training frees a larger decoding cache. On a GPU that of the probes stays, since their graphs read it.
KEPT_CACHE_BYTES = {"cpu": 0, "cuda": 2**30}


class PackedEngine:
    name = "fast"

    def __init__(self, adapter: Adapter, eos: int, compute: ComputeSettings) -> None:
        self.model = model = adapter.model.get_base_model()
        self.eos, self.router, self.masks = eos, adapter.router, adapter.masks
        self.has_hooks = False  # then the adapted layers are called one by one
        self.device: torch.device = model.device
        self.window = sliding_window(model)
        kernels = Kernels(model)
        self.decoder = Decoder(model, kernels, compute.gradient_checkpointing)
        kernels.install(model)
        self.stacks = Stacks(adapter, [block.projections for block in self.decoder.blocks], kernels.dtype)
        self.cache = DecodingCache(model, self.decoder, self.window)
        self.is_gpu = self.device.type == "cuda"
        self.attention = choose_attention(self.decoder.blocks[0], self.window) if self.is_gpu else PiecewiseAttention
        self.frozen: FrozenBlocks | None = None
        # Apart, since a method's loss may make a pass of its own between a forward and a backward pass.
        self.training_graphs, self.inference_graphs = Graphs(compute.cuda_graphs), Graphs(compute.cuda_graphs)

    def keep_frozen_blocks_on(self, shelf: Shelf) -> None:
        if self.decoder.first_adapted:
            self.frozen = FrozenBlocks(self.decoder, self._attention, shelf)

    def layout(self, batch: Sequence[Example]) -> Layout:
        return self._pack(batch, [teacher_forced(example) for example in batch])

    def answer_logits(self, batch: Sequence[Example], layout: Layout) -> Tensor:
        if self.cache.memory.nbytes > KEPT_CACHE_BYTES[self.device.type]:
            self.cache.release()
        self.router.begin(batch)
        return self.logits(self._hidden(batch, layout, self._pairs()))

    def logits(self, features: Tensor) -> Tensor:
        head = self.model.lm_head
        if features.dtype == head.weight.dtype:
            return head(features)
        return torch.nn.functional.linear(features, head.weight.to(features.dtype))

    def head_inputs(self, batch: Sequence[Example]) -> Tensor:
        return self.probe(batch, generate=False)[0].hidden

    def generate(self, batch: Sequence[Example], choose: Chooser = greedy) -> list[list[int]]:
        if choose is greedy and all(len(example.answer) <= SHORT_ANSWER_TOKENS for example in batch):
            return self.probe(batch, generate=True)[1]
        layout, pairs = self._pack(batch, [example.prompt for example in batch]), self._pairs()
        self.router.begin(batch)
        logits = self.logits(self._hidden(batch, layout, pairs, will_decode=True))
        outputs = [[token] for token in choose(logits, range(len(batch))).tolist()]
        return self._finish(batch, layout, pairs, outputs, choose, tries_loops=choose is greedy)

    def probe(
        self, batch: Sequence[Example], generate: bool, tries_loops: bool = True
    ) -> tuple[AnswerStates, list[list[int]]]:
        layout, pairs = self.layout(batch), self._pairs()
        self.router.begin(batch)
        hidden = self._hidden(batch, layout, pairs, will_decode=generate)
        states = AnswerStates(hidden, features=hidden)
        if not generate:
            return states, []
        # While argmax agrees with the gold answer, this pass has already done the decoding.
        predictions = self.logits(hidden).argmax(-1).cpu().split([len(example.answer) for example in batch])
        outputs = [followed(example, tokens.tolist()) for example, tokens in zip(batch, predictions, strict=True)]
        return states, self._finish(batch, layout, pairs, outputs, greedy, tries_loops)

    def release(self) -> bool:
        self.cache.release()
        return self.training_graphs.release() | self.inference_graphs.release()

    @property
    def _is_fused(self) -> bool:
        return self.stacks.can_serve and not self.has_hooks

    @property
    def _has_fixed_shapes(self) -> bool:
        """As graphs need. It does not depend on whether they are on, so neither do the numbers."""
        return self.is_gpu and self._is_fused

    def _pairs(self) -> list[Tensor]:
        return self.stacks.tensors() if self._is_fused else []

    def _pack(self, batch: Sequence[Example], sequences: Sequence[tuple[int, ...]]) -> Layout:
        # With a gate for each example, an instruction's states differ from one example to the next.
        is_by_example = self.router.by_example is not None
        self.decoder.splits_mlp = not is_by_example
        layout = pack(sequences, None if is_by_example else [example.shared for example in batch])
        return pad_layout(layout, padded_size(len(layout.tokens), self.device)) if self._has_fixed_shapes else layout

    def _attention(self, layout: Layout) -> Any:
        return self.attention.of(layout, self.device, self.window)

    def _hidden(
        self, batch: Sequence[Example], layout: Layout, pairs: list[Tensor], will_decode: bool = False
    ) -> Tensor:
        """The final hidden states that predict the answers, as far as the layout holds them."""
        if self.router.by_example:
            self.router.pack(layout.slots)
        sources = self._start_cache(batch, layout) if will_decode else self.cache.memory.new_empty(0)
        attention, masks = self._attention(layout), self.masks.drawn
        if self.frozen:
            start, hidden = len(self.frozen.blocks), self.frozen.hidden(batch, layout, will_decode)
        else:
            start, hidden = 0, self.decoder.body.embed_tokens(self._tensor(layout.tokens))
        positions, wanted = self._tensor(layout.positions), self._tensor(answer_slots(batch, layout))
        if not self._has_fixed_shapes or len(hidden) > MAX_GRAPHED_TOKENS:
            updates = self.stacks.updates(pairs, masks)
            return self.decoder(hidden, positions, self._caching(attention, sources), updates, start, wanted)

        def run(hidden: Tensor, positions: Tensor, sources: Tensor, *rest: Tensor) -> Tensor:
            attend = self._caching(replace(attention, indices=rest[len(pairs) :]), sources)
            return self.decoder(hidden, positions, attend, self.stacks.updates(rest[: len(pairs)], masks), start)

        graphs = self.training_graphs if torch.is_grad_enabled() else self.inference_graphs
        variant = attention.width, masks is not None and _place(masks), will_decode and _place(self.cache.store)
        return graphs(run, [hidden, positions, sources, *pairs, *attention.indices], variant).index_select(0, wanted)

    def _caching(self, attention: Attention, sources: Tensor) -> Attention:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self.cache.fill(layer, sources, key, value)
            return attention(layer, query, key, value)

        return attend if len(sources) else attention

    def _start_cache(self, batch: Sequence[Example], layout: Layout) -> Tensor:
        width = max(*(len(example.prompt) + example.max_new_tokens for example in batch), *map(len, layout.slots))
        has_one_instruction = len(batch) > 1 and all(slots[0] == 0 for slots in layout.slots)
        shared = batch[0].shared if has_one_instruction and self.cache.can_share else 0
        return self.cache.start_batch(layout.slots, width, shared)

    def _finish(
        self,
        batch: Sequence[Example],
        layout: Layout,
        pairs: list[Tensor],
        outputs: list[list[int]],
        choose: Chooser,
        tries_loops: bool,
    ) -> list[list[int]]:
        """Extends each output, whose last token is not in the cache yet, until it stops or reaches its limit."""

        def goes_on(row: int) -> bool:
            return outputs[row][-1] != self.eos and len(outputs[row]) < batch[row].max_new_tokens

        held = list(range(len(batch)))  # the example in each row of the cache
        if self.frozen and (live := list(filter(goes_on, held))):
            if self._has_fixed_shapes:  # then finished rows are computed too, and must not read what memory held
                self.cache.store[: len(self.frozen.blocks)] = 0
            for row, keys in zip(live, self.frozen.keys(batch, layout, live), strict=True):
                self.cache.fill_row(row, keys)
        updates = {} if self._has_fixed_shapes else self.stacks.updates(pairs, None)  # a graph makes its own
        tries_loops &= not self.frozen  # whose cache would fill up with guesses
        while live := list(filter(goes_on, held)):
            if tries_loops and (drafts := looping_on([batch[row] for row in live], [outputs[row] for row in live])):
                for row, output in zip(live, self.probe(drafts, generate=True, tries_loops=False)[1], strict=True):
                    outputs[row] = output
                break
            if not self._has_fixed_shapes:
                held = [held[old] for old in self.cache.keep(list(map(goes_on, held)))]
            self.router.choose(np.array(held))
            positions = [len(batch[row].prompt) + len(outputs[row]) - 1 for row in held]
            news = self._tensor(np.array([[outputs[row][-1] for row in held], positions]))
            if self._has_fixed_shapes:
                logits = self.inference_graphs(self._fixed_step, [news, *pairs], _place(self.cache.store))
            else:
                logits = self._next_logits(news, max(positions) + 1, updates)
            for row, token in zip(held, choose(logits, held).tolist(), strict=True):
                if goes_on(row):
                    outputs[row].append(token)
        return [output[:-1] if output[-1:] == [self.eos] else output for output in outputs]

    def _fixed_step(self, news: Tensor, *pairs: Tensor) -> Tensor:
        return self._next_logits(news, self.cache.store.shape[3], self.stacks.updates(pairs, None))

    def _next_logits(self, news: Tensor, end: int, updates: Updates) -> Tensor:
        """`news` holds a token for each row of the cache, and its position."""
        tokens, positions = news
        attend = self.cache.attention(positions, end)
        return self.logits(self.decoder(self.decoder.body.embed_tokens(tokens), positions, attend, updates))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, self.device)


def _place(tensor: Tensor) -> tuple[int, torch.Size]:
    """What a graph remembers of a tensor that is not among its inputs."""
    return tensor.data_ptr(), tensor.shape
