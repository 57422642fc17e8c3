"""The fast path against transformers. Its error in bf16 may be about that of transformers in bf16, and no more."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cl_sweep.errors import UserError
from cl_sweep.model.engines import recomputed
from cl_sweep.model.layout import Batch
from cl_sweep.model.learner import Learner

FP32_ERROR = 1e-3
# Two ways of rounding give errors of one size, but not the same error.
LEEWAY = 2


class Comparison:
    """Errors are relative, and from transformers' result with the same weights in fp32."""

    def __init__(self, plain: Learner, batch: Batch) -> None:
        self.batch = batch
        with _in_fp32(plain.adapter.backbone):
            self.exact = _results(plain, batch)
        self.usual = self._errors(plain)
        # The loss is one number, whose errors may cancel by luck, so it is allowed those of the logits.
        self.usual["the loss"] = max(self.usual["the loss"], self.usual["the logits"])

    def check(self, fast: Learner) -> str:
        errors, limits = self._errors(fast), {name: FP32_ERROR + LEEWAY * error for name, error in self.usual.items()}
        shown = ", ".join(f"{name} {error:.1e} (limit {limits[name]:.1e})" for name, error in errors.items())
        if not all(error <= limits[name] for name, error in errors.items()):
            raise UserError(f"differs from transformers: {shown}.\nUse compute.path=plain, and please report this.")
        return f"agrees with transformers: relative error in {shown}"

    def _errors(self, learner: Learner) -> dict[str, float]:
        found = _results(learner, self.batch)
        return {name: ((found[name] - exact).norm() / exact.norm()).item() for name, exact in self.exact.items()}


@torch.no_grad()
def _results(learner: Learner, batch: Batch) -> dict[str, Tensor]:
    """Decoding is made to repeat each prompt's last token, so that a near tie cannot send the two paths apart."""
    repeated, steps = [next(t for t in reversed(item.prompt) if t != learner.stop_token) for item in batch], []

    def choose(logits: Tensor, rows: Sequence[int]) -> Tensor:
        steps.append(logits.to(torch.float32, copy=True))  # a CUDA graph reuses its output
        return torch.tensor([repeated[row] for row in rows], device=learner.device)

    # The backbone's own dropout draws other masks on each path, and in each precision.
    loss, gradient = learner.gradient(batch, dropout_seed=None if learner.train.backbone_dropout else 0)
    learner.engine.generate([replace(item, max_new_tokens=4) for item in batch], choose)
    logits, decoding = (it - it.mean(-1, keepdim=True) for it in (torch.cat(learner.logits(batch)), torch.cat(steps)))
    return {"the loss": loss, "the logits": logits, "the gradient": gradient, "decoding": decoding}


def _in_fp32(model: Any) -> ExitStack:
    """Each matrix is widened only while it is used, so that any model which can be trained also fits."""

    def widened(layer: Any, x: Tensor) -> Tensor:
        return nn.functional.linear(x.float(), layer.weight.float(), layer.bias)

    undo = ExitStack()
    # Biases, and the weights of norms, to whose type T5's round.
    for vector in (weight for weight in model.parameters() if weight.dim() == 1):
        undo.callback(setattr, vector, "data", vector.data)
        vector.data = vector.data.float()
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            undo.enter_context(layer.register_forward_hook(lambda _, inputs, output: output.float()))
        if type(layer) is nn.Linear:
            layer.forward = partial(recomputed, widened, layer)  # type: ignore[method-assign]
            undo.callback(delattr, layer, "forward")
    return undo
