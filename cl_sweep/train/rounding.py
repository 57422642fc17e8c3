"""The fast path against transformers. Its error in bf16 may be about that of transformers in bf16, and no more."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cl_sweep.data.encoding import Example
from cl_sweep.errors import UserError
from cl_sweep.model.learner import Learner

FP32_ERROR = 1e-3
# Two ways of rounding give errors of one size, but not the same error.
LEEWAY = 2
DECODED_TOKENS = 4


class Comparison:
    """Errors are relative, and from transformers' result with the same weights in fp32."""

    def __init__(self, plain: Learner, batch: Sequence[Example]) -> None:
        self.batch = batch
        with _in_fp32(plain.adapter.model):
            self.exact = _results(plain, batch)
        self.usual = self._errors(plain)

    def check(self, fast: Learner) -> str:
        errors = self._errors(fast)
        shown = "relative error in " + ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        if fast.precision != "fp32":
            shown += f" (its own in {fast.precision}: {', '.join(f'{error:.1e}' for error in self.usual.values())})"
        # The loss is one number, whose errors may cancel by luck, so it is allowed those of the logits.
        usual = self.usual | {"the loss": max(self.usual["the loss"], self.usual["the logits"])}
        if not all(error <= FP32_ERROR + LEEWAY * usual[name] for name, error in errors.items()):
            raise UserError(f"differs from transformers: {shown}.\nUse compute.path=plain, and please report this.")
        return f"agrees with transformers: {shown}"

    def _errors(self, learner: Learner) -> dict[str, float]:
        found = _results(learner, self.batch)
        return {name: ((found[name] - exact).norm() / exact.norm()).item() for name, exact in self.exact.items()}


def _results(learner: Learner, batch: Sequence[Example]) -> dict[str, Tensor]:
    """Decoding is made to repeat each prompt's last token, so that a near tie cannot send the two paths apart."""
    loss, gradient = learner.gradient(batch, dropout_seed=0)
    steps: list[Tensor] = []
    repeated = [next(t for t in reversed(item.prompt) if t != learner.stop_token) for item in batch]

    def choose(logits: Tensor, rows: Sequence[int]) -> Tensor:
        steps.append(_centred(logits))
        return torch.tensor([repeated[row] for row in rows], device=learner.device)

    with torch.no_grad():
        learner.engine.generate([replace(item, max_new_tokens=DECODED_TOKENS) for item in batch], choose)
    logits = _centred(torch.cat(learner.logits(batch)))
    return {"the loss": loss, "the logits": logits, "the gradient": gradient, "decoding": torch.cat(steps)}


def _centred(logits: Tensor) -> Tensor:
    return logits.float() - logits.float().mean(-1, keepdim=True)


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Each weight is widened only while it is used, so that any model which can be trained also fits."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    for layer in layers:
        layer.forward = partial(checkpoint, _widened, layer, use_reentrant=False)  # type: ignore[method-assign]
    try:
        with model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.float()):
            yield
    finally:
        for layer in layers:
            del layer.forward


def _widened(layer: Any, x: Tensor) -> Tensor:
    return nn.functional.linear(x, layer.weight.float(), None if layer.bias is None else layer.bias.float())
