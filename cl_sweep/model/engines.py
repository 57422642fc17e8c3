"""The plain path: padded batches through transformers' own forward pass and `generate`, for any causal model and T5."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, LogitsProcessorList
from transformers.modeling_layers import GradientCheckpointingLayer

from cl_sweep.config.run import ComputeSettings
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.layout import Batch, Layout, teacher_forced, to_device

# From the logits of some rows of a batch, and those rows' numbers, to the next token of each.
Chooser = Callable[[Tensor, Sequence[int]], Tensor]
Outputs = list[list[int]]  # each example's continuation, without the stop token


def greedy(logits: Tensor, rows: Sequence[int]) -> Tensor:
    return logits.argmax(-1)


def sampler(temperature: float, top_p: float, seeds: Sequence[int]) -> Chooser:
    """Each row has its own random numbers, so its text does not depend on how a batch is split."""
    generators = [random.Random(seed) for seed in seeds]

    def choose(logits: Tensor, rows: Sequence[int]) -> Tensor:
        chances, tokens = (logits.double() / temperature).softmax(-1).sort(descending=True, stable=True)
        if torch.are_deterministic_algorithms_enabled():
            chances = chances.cpu()  # CUDA has no deterministic cumsum
        # The nucleus is the fewest likeliest tokens that reach top_p together.
        in_nucleus = chances.cumsum(-1) - chances < top_p
        cumulative = (chances * in_nucleus).cumsum(-1)
        draws = chances.new_tensor([[generators[row].random()] for row in rows]) * cumulative[:, -1:]
        return tokens.gather(1, (cumulative < draws).sum(-1, keepdim=True).to(tokens.device))[:, 0]

    return choose


class PlainEngine:
    """The other engines override its public methods. Their tensors have a row for each answer token of the batch."""

    name = "plain"
    has_hooks = False  # whether forward hooks are watching the adapted layers

    def __init__(self, adapter: Adapter, eos: int, compute: ComputeSettings) -> None:
        self.adapter, self.model, self.eos = adapter, adapter.backbone, eos
        self.device = adapter.weights.device
        # transformers' own switch acts in training mode only, which would turn the backbone's dropout on.
        for block in self.model.modules():
            if compute.gradient_checkpointing and isinstance(block, GradientCheckpointingLayer):
                block.forward = partial(_recomputed_block, block)

    def layout(self, batch: Batch) -> Layout:
        return self._padded(teacher_forced(batch))

    def answer_logits(self, batch: Batch, layout: Layout) -> Tensor:
        """The logits that predict the answers, with gradients."""
        if self.adapter.has_pairs:
            return self._at_answers(self._forward(batch, layout).logits, batch, layout)
        # The gradient of all weights needs the memory that the other tokens' logits would take.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: self._at_answers(inputs[0], batch, layout)[None]):
            return self._forward(batch, layout).logits[0]

    def probe(self, batch: Batch, generate: bool) -> tuple[Tensor, Tensor, Outputs]:
        """The final hidden states, features from which `logits` gives the logits, and any greedy outputs."""
        layout = self.layout(batch)
        output = self._forward(batch, layout, output_hidden_states=True)
        hidden = output.decoder_hidden_states if layout.source else output.hidden_states
        hidden, logits = (self._at_answers(values, batch, layout) for values in (hidden[-1], output.logits))
        return hidden, logits, self.generate(batch) if generate else []

    def logits(self, features: Tensor) -> Tensor:
        """Some models scale or cap their logits after the head, so here the features are the logits themselves."""
        return features

    def head_inputs(self, batch: Batch) -> Tensor:
        """What the vocabulary head reads; or the logits, where the head trains or the model changes them after it."""
        layout, head, seen = self.layout(batch), self.model.get_output_embeddings(), []
        if not self.adapter.has_pairs:
            return self.answer_logits(batch, layout)
        with head.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output.clone()))):
            logits = self.answer_logits(batch, layout)
        inputs, outputs = (self._at_answers(values, batch, layout) for values in seen[-1])
        return inputs if outputs.equal(logits) else logits

    def generate(self, batch: Batch, choose: Chooser = greedy) -> Outputs:
        def only_the_chosen(tokens_so_far: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter(1, choose(logits, range(len(batch)))[:, None], 0.0)

        self.adapter.router.begin(batch)
        layout, limit = self._prompts(batch), max(example.max_new_tokens for example in batch)
        config = GenerationConfig(do_sample=False, max_new_tokens=limit, eos_token_id=self.eos, pad_token_id=self.eos)
        config.decoder_start_token_id = getattr(self.model.config, "decoder_start_token_id", None)
        processors = LogitsProcessorList([only_the_chosen])
        outputs = self.model.generate(**self._inputs(layout), generation_config=config, logits_processor=processors)
        return [
            list(takewhile(self.eos.__ne__, output[: example.max_new_tokens]))
            for example, output in zip(batch, outputs[:, len(layout.tokens) // len(batch) :].tolist(), strict=True)
        ]

    def release(self) -> bool:
        """Frees any memory that is kept from batch to batch. True if CUDA graphs held some."""
        return False

    def _prompts(self, batch: Batch) -> Layout:
        return self._padded([example.prompt for example in batch], on_the_left=True)

    def _padded(self, sequences: Sequence[tuple[int, ...]], on_the_left: bool = False) -> Layout:
        width = max(map(len, sequences))
        places = np.arange(len(sequences) * width).reshape(-1, width)
        slots = [row[: len(sequence)] for row, sequence in zip(places, sequences, strict=True)]
        if on_the_left:
            slots = [row + width - len(row) for row in slots]
        tokens = np.full(places.size, self.eos)
        tokens[np.concatenate(slots)] = np.concatenate(sequences)
        return Layout(tokens, slots)

    def _forward(self, batch: Batch, layout: Layout, **options: Any) -> Any:
        self.adapter.router.begin(batch)
        return self.model(**self._inputs(layout), use_cache=False, **options)

    def _inputs(self, layout: Layout) -> dict[str, Tensor]:
        first = layout.source or layout
        # The mask comes from the lengths: the pad token may be the stop token too.
        mask = np.zeros_like(first.tokens)
        mask[np.concatenate(first.slots)] = 1
        inputs = {"input_ids": first.tokens, "attention_mask": mask}
        if layout.source:  # the answers' padding follows them, so causality hides it
            inputs["decoder_input_ids"] = layout.tokens
        return {name: to_device(values, self.device).view(len(layout.slots), -1) for name, values in inputs.items()}

    def _at_answers(self, values: Tensor, batch: Batch, layout: Layout) -> Tensor:
        return values.flatten(0, 1).index_select(0, to_device(layout.answer_slots(batch), self.device))


class Seq2SeqEngine(PlainEngine):
    """For T5: the encoder reads the prompt, and the decoder writes the answer."""

    name = "encoder-decoder"

    def layout(self, batch: Batch) -> Layout:
        return self._both_padded(batch)

    def _prompts(self, batch: Batch) -> Layout:
        return self._both_padded([replace(example, answer=()) for example in batch])

    def _both_padded(self, batch: Batch) -> Layout:
        return replace(self._padded(self._decoder_inputs(batch)), source=self._padded([it.prompt for it in batch]))

    def _decoder_inputs(self, batch: Batch) -> list[tuple[int, ...]]:
        return [(self.model.config.decoder_start_token_id, *example.answer[:-1]) for example in batch]


def _recomputed_block(block: Any, *inputs: Any, **options: Any) -> Any:
    return recomputed(partial(type(block).forward, block), *inputs, has_dropout=block.training, **options)


def recomputed(forward: Callable[..., Any], *inputs: Any, has_dropout: bool = False, **options: Any) -> Any:
    """Gradient checkpointing. The adapter's masks are given, so only the backbone's own dropout needs random state."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False, preserve_rng_state=has_dropout)
