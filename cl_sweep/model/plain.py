"""The plain path: padded batches through transformers' own forward pass and `generate`. It serves any causal model."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, LogitsProcessorList
from transformers.modeling_layers import GradientCheckpointingLayer

from cl_sweep.data.encoding import Example
from cl_sweep.model.engine import AnswerStates, Chooser, Layout, answer_slots, greedy, teacher_forced
from cl_sweep.model.packing import to_device
from cl_sweep.model.routing import Router


class PlainEngine:
    name = "plain"
    hidden_states = "hidden_states"

    def __init__(self, model: Any, eos: int, router: Router, recomputes: bool) -> None:
        self.model = model
        self.eos = eos
        self.router = router
        self.has_hooks = False
        # transformers' own switch acts in training mode only, which would turn the backbone's dropout on.
        for block in model.modules():
            if recomputes and isinstance(block, GradientCheckpointingLayer):
                block.forward = partial(_recomputed, partial(type(block).forward, block))

    def layout(self, batch: Sequence[Example]) -> Layout:
        return self._padded([teacher_forced(example) for example in batch])

    def _padded(self, sequences: Sequence[tuple[int, ...]]) -> Layout:
        width = max(map(len, sequences))
        slots = [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
        tokens = np.full(len(sequences) * width, self.eos)
        tokens[np.concatenate(slots)] = np.concatenate(sequences)
        return Layout(tokens, np.tile(np.arange(width), len(sequences)), slots)

    def answer_logits(self, batch: Sequence[Example], layout: Layout) -> Tensor:
        self.router.begin(batch)
        return self._at_answers(self._forward(layout).logits, batch, layout)

    def logits(self, features: Tensor) -> Tensor:
        return features

    def head_inputs(self, batch: Sequence[Example]) -> Tensor:
        layout, head, seen = self.layout(batch), self.model.get_output_embeddings(), []
        with head.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output.clone()))):
            logits = self.answer_logits(batch, layout)
        inputs, outputs = (self._at_answers(values, batch, layout) for values in seen[-1])
        return inputs if outputs.equal(logits) else logits

    def generate(self, batch: Sequence[Example], choose: Chooser = greedy) -> list[list[int]]:
        self.router.begin(batch)
        inputs, width = self._prompts(batch)
        config = GenerationConfig(
            do_sample=False,
            max_new_tokens=max(example.max_new_tokens for example in batch),
            eos_token_id=self.eos,
            pad_token_id=self.eos,
            decoder_start_token_id=getattr(self.model.config, "decoder_start_token_id", None),
        )

        def only_the_chosen(tokens_so_far: Tensor, logits: Tensor) -> Tensor:
            chosen = choose(logits, range(len(batch)))
            return torch.full_like(logits, -torch.inf).scatter(1, chosen[:, None], 0.0)

        outputs = self.model.generate(
            **inputs,
            generation_config=config,
            logits_processor=LogitsProcessorList([only_the_chosen]),
        )
        return [
            list(takewhile(self.eos.__ne__, output[: example.max_new_tokens]))
            for example, output in zip(batch, outputs[:, width:].tolist(), strict=True)
        ]

    def probe(self, batch: Sequence[Example], generate: bool) -> tuple[AnswerStates, list[list[int]]]:
        layout = self.layout(batch)
        self.router.begin(batch)
        output = self._forward(layout, output_hidden_states=True)
        # Some models scale or cap their logits after the head, so the logits themselves are kept.
        states = AnswerStates(
            hidden=self._at_answers(output[self.hidden_states][-1], batch, layout),
            features=self._at_answers(output.logits, batch, layout),
        )
        return states, self.generate(batch) if generate else []

    def release(self) -> bool:
        """transformers' cache lives for one call."""
        return False

    def _forward(self, layout: Layout, **options: Any) -> Any:
        return self.model(**self._inputs(layout), use_cache=False, **options)

    def _prompts(self, batch: Sequence[Example]) -> tuple[dict[str, Any], int]:
        """The inputs of `generate`, and how many tokens its outputs have before the new ones."""
        width = max(len(example.prompt) for example in batch)
        tokens = [(self.eos,) * (width - len(example.prompt)) + example.prompt for example in batch]
        mask = [[0] * (width - len(example.prompt)) + [1] * len(example.prompt) for example in batch]
        return {"input_ids": self._tensor(tokens), "attention_mask": self._tensor(mask)}, width

    def _inputs(self, layout: Layout) -> dict[str, Any]:
        # The mask comes from the lengths: the pad token may be the stop token too.
        mask = np.zeros_like(layout.tokens)
        mask[np.concatenate(layout.slots)] = 1
        rows = len(layout.slots)
        return {
            "input_ids": self._tensor(layout.tokens).view(rows, -1),
            "attention_mask": self._tensor(mask).view(rows, -1),
        }

    def _at_answers(self, values: Tensor, batch: Sequence[Example], layout: Layout) -> Tensor:
        return values.flatten(0, 1).index_select(0, self._tensor(answer_slots(batch, layout)))

    def _tensor(self, values: Any) -> Tensor:
        return to_device(np.asarray(values), self.model.device)


def _recomputed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False, preserve_rng_state=False)
