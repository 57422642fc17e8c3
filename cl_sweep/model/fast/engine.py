"""A batch as one row of tokens: no padding, each instruction once, and the vocabulary head at answer positions only."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_sweep.config.run import ComputeSettings, TrainSettings
from cl_sweep.model.engines import Chooser, Outputs, PlainEngine, greedy
from cl_sweep.model.fast.attention import choose_attention
from cl_sweep.model.fast.decoder import Decoder, StackedAdapter, Updates
from cl_sweep.model.fast.decoding import SHORT_ANSWER_TOKENS, DecodingCache, followed, looping_on
from cl_sweep.model.fast.frozen import DiskCache, FrozenBlocks
from cl_sweep.model.fast.graphs import Graphs, address
from cl_sweep.model.fast.kernels import Kernels
from cl_sweep.model.layout import MAX_GRAPHED_TOKENS, Batch, Layout, by_example, pack, teacher_forced, to_device
from cl_sweep.model.lora_adapter import LoraAdapter

# On a GPU, a decoding cache up to this size stays after its batch, since the probes' graphs read it.
KEPT_CACHE_BYTES = 2**30
WIDENED_ROWS = 2**14  # of the head at once, whose whole copy in fp32 may be larger than the free memory


def why_plain(compute: ComputeSettings, train: TrainSettings, config: Any, adapter: str = "lora") -> str | None:
    """Why the fast path is not taken, or None if it is."""
    if compute.path == "plain":
        return "compute.path=plain"
    if adapter in ("dora", "full"):
        return f"adapter={adapter}"
    if config.model_type in ("t5", "mt5"):
        return None
    if config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        return f"the fast path serves Llama, Mistral, Qwen2, Qwen3 and T5, and this is {config.model_type}"
    if len(set(getattr(config, "layer_types", None) or ())) > 1:
        return "only some of the model's layers attend through a sliding window"
    if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3", "yarn"):
        return "the model's position encoding depends on the length of the batch"
    if train.backbone_dropout and config.attention_dropout:
        return "the model's attention has dropout"
    if config.hidden_act != "silu":
        return f"the model's activation is {config.hidden_act}"
    if getattr(getattr(config, "quantization_config", None), "quant_method", "bitsandbytes") != "bitsandbytes":
        return "the model is quantised"
    return None


class PackedEngine(PlainEngine):
    name = "fast"

    def __init__(self, adapter: LoraAdapter, eos: int, compute: ComputeSettings) -> None:
        super().__init__(adapter, eos, compute)
        self.router, kernels = adapter.router, Kernels(self.model)
        self.decoder = Decoder(self.model, kernels, self.router, compute.gradient_checkpointing)
        kernels.install(self.model)
        self.stacked = StackedAdapter(adapter, [block.projections for block in self.decoder.blocks], kernels.dtype)
        self.attention = choose_attention(self.decoder)
        self.cache = DecodingCache(self.decoder)
        self.frozen: FrozenBlocks | None = None
        # Apart, since a method's loss may make a pass of its own between a forward and a backward pass.
        self.training_graphs, self.inference_graphs = Graphs(compute.cuda_graphs), Graphs(compute.cuda_graphs)

    def cache_frozen_blocks(self, disk: DiskCache) -> None:
        if self.decoder.first_adapted:
            self.frozen = FrozenBlocks(self.decoder, self.attention, disk)

    def layout(self, batch: Batch) -> Layout:
        return self._pack(batch, teacher_forced(batch))

    def answer_logits(self, batch: Batch, layout: Layout) -> Tensor:
        if self.cache.memory.is_cpu:
            self.cache.release()
        return self.logits(self._hidden(batch, layout, self._pairs()))

    def probe(self, batch: Batch, generate: bool, tries_loops: bool = True) -> tuple[Tensor, Tensor, Outputs]:
        layout, pairs = self.layout(batch), self._pairs()
        hidden = self._hidden(batch, layout, pairs, will_decode=generate)
        if not generate:
            return hidden, hidden, []
        # While argmax agrees with the gold answer, this pass has already done the decoding.
        outputs = list(map(followed, batch, by_example(self.logits(hidden).argmax(-1).cpu(), batch)))
        return hidden, hidden, self._decode(batch, layout, pairs, outputs, greedy, tries_loops)

    def logits(self, features: Tensor) -> Tensor:
        head = self.model.lm_head
        if features.dtype == head.weight.dtype:
            return head(features)
        return torch.cat([features @ rows.to(features.dtype).T for rows in head.weight.split(WIDENED_ROWS)], dim=-1)

    def head_inputs(self, batch: Batch) -> Tensor:
        return self.probe(batch, generate=False)[0]

    def generate(self, batch: Batch, choose: Chooser = greedy) -> Outputs:
        if choose is greedy and all(len(example.answer) <= SHORT_ANSWER_TOKENS for example in batch):
            return self.probe(batch, generate=True)[2]
        layout, pairs = self._pack(batch, [example.prompt for example in batch]), self._pairs()
        logits = self.logits(self._hidden(batch, layout, pairs, will_decode=True))
        outputs = [[token] for token in choose(logits, range(len(batch))).tolist()]
        return self._decode(batch, layout, pairs, outputs, choose, tries_loops=choose is greedy)

    def release(self) -> bool:
        self.cache.release()
        return self.training_graphs.release() | self.inference_graphs.release()

    @property
    def _is_stacked(self) -> bool:
        """If not, the adapted layers are called one by one, with their hooks and gates."""
        return self.stacked.can_serve and not self.has_hooks

    def _pairs(self) -> list[Tensor]:
        return self.stacked.pairs() if self._is_stacked else []

    def _pack(self, batch: Batch, sequences: Sequence[tuple[int, ...]]) -> Layout:
        # With a gate for each example, an instruction's states differ from one example to the next.
        layout = pack(sequences, None if self.router.by_example else [example.shared for example in batch])
        # Whether graphs are on plays no part in the shapes, and so none in the numbers.
        return layout.padded(self.device) if self._is_stacked else layout

    def _hidden(self, batch: Batch, layout: Layout, pairs: list[Tensor], will_decode: bool = False) -> Tensor:
        """The final hidden states that predict the answers, as far as the layout holds them."""
        self.router.begin(batch)
        if self.router.by_example:
            self.router.assign([row for row, slots in enumerate(layout.slots) for _ in slots])
        sources = self.cache.start_batch(batch, layout) if will_decode else self.cache.memory.new_empty(0)
        attention, masks = self.attention(layout, self.decoder), self.adapter.masks.drawn
        if self.frozen:
            start, hidden = self.decoder.first_adapted, self.frozen.hidden(batch, layout, will_decode)
        else:
            start, hidden = 0, self.decoder.embed(to_device(layout.tokens, self.device))
        positions, wanted = (to_device(it, self.device) for it in (layout.positions(), layout.answer_slots(batch)))

        def run(
            hidden: Tensor, positions: Tensor, sources: Tensor, *rest: Tensor, only: Tensor | None = None
        ) -> Tensor:
            def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                if will_decode:
                    self.cache.fill(layer, sources, key, value)
                return attention(query, key, value, *rest[len(pairs) :])

            updates = self.stacked.updates(rest[: len(pairs)], masks)
            return self.decoder(hidden, positions, attend, updates, start, only)

        inputs = [hidden, positions, sources, *pairs, *attention.indices]
        if not layout.has_fixed_shapes or len(hidden) > MAX_GRAPHED_TOKENS:
            return run(*inputs, only=wanted)
        graphs = self.training_graphs if torch.is_grad_enabled() else self.inference_graphs
        variant = attention.width, masks is not None and address(masks), will_decode and address(self.cache.store)
        return graphs(run, inputs, variant).index_select(0, wanted)

    def _decode(
        self, batch: Batch, layout: Layout, pairs: list[Tensor], outputs: Outputs, choose: Chooser, tries_loops: bool
    ) -> Outputs:
        """Extends each output, whose last token is not in the cache yet, until it stops or reaches its limit."""

        def goes_on(row: int) -> bool:
            return outputs[row][-1] != self.eos and len(outputs[row]) < batch[row].max_new_tokens

        if self.frozen and (live := list(filter(goes_on, self.cache.rows))):
            self.cache.fill_lowest_layers(live, self.frozen.keys(batch, layout, live))
        if layout.has_fixed_shapes:
            step = partial(self._step_all_rows, pairs)
        else:
            step = partial(self._step_live_rows, self.stacked.updates(pairs, None))
        tries_loops &= not self.frozen  # whose cache would fill up with guesses
        while live := list(filter(goes_on, self.cache.rows)):
            if tries_loops and (drafts := looping_on([batch[row] for row in live], [outputs[row] for row in live])):
                for row, output in zip(live, self.probe(drafts, generate=True, tries_loops=False)[2], strict=True):
                    outputs[row] = output
                break
            positions = [len(example.prompt) + len(output) - 1 for example, output in zip(batch, outputs, strict=True)]
            logits = step(np.array([[output[-1] for output in outputs], positions]), live)
            for row, token in zip(self.cache.rows, choose(logits, self.cache.rows).tolist(), strict=True):
                if goes_on(row):
                    outputs[row].append(token)
        if not self.cache.memory.is_cpu and self.cache.memory.nbytes > KEPT_CACHE_BYTES:
            self.cache.release()  # or what follows an evaluation would find the memory full
        return [output[:-1] if output[-1:] == [self.eos] else output for output in outputs]

    def _step_all_rows(self, pairs: list[Tensor], news: np.ndarray, live: list[int]) -> Tensor:
        """Finished rows are computed too, over the cache's whole width, so that one graph serves every token."""

        def run(news: Tensor, *pairs: Tensor) -> Tensor:
            return self._next_logits(news, self.cache.store.shape[3], self.stacked.updates(pairs, None))

        return self.inference_graphs(run, [to_device(news, self.device), *pairs], address(self.cache.store))

    def _step_live_rows(self, updates: Updates, news: np.ndarray, live: list[int]) -> Tensor:
        self.cache.keep(live)
        self.router.assign(self.cache.rows)
        news = news.take(self.cache.rows, axis=1)
        return self._next_logits(to_device(news, self.device), int(news[1].max()) + 1, updates)

    def _next_logits(self, news: Tensor, end: int, updates: Updates) -> Tensor:
        """`news` holds a token for each row of the cache, and its position, which is below `end`."""
        tokens, positions = news
        attend = self.cache.attention(positions, end)
        return self.logits(self.decoder(self.decoder.embed(tokens), positions, attend, updates))
