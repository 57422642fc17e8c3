"""Quicker CPU kernels for the frozen backbone's layers. They compute the same, to rounding."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

# For smaller layers, the overhead of a call outweighs the gain.
MIN_WEIGHTS = 100_000
# A hint for the arrangement of weights, which then serves any number of tokens.
USUAL_TOKENS = 384
# Arranged weights are two more copies, so only a small model has them.
MAX_ARRANGED_WEIGHTS = 250_000_000


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def multiplies_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The operator that torch.compile's CPU code calls. Eager torch uses MKL, which is slower on AMD processors.
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _Weights:
    """A frozen layer's weights as the kernel takes them, forwards and backwards."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, arrange: bool) -> None:
        self.layer, self.dtype, self.arrange = layer, dtype, arrange

    @cached_property
    def forwards(self) -> Tensor:
        return self._arranged(self.layer.weight)

    @cached_property
    def backwards(self) -> Tensor:
        return self._arranged(self.layer.weight.t())

    def _arranged(self, weight: Tensor) -> Tensor:
        if self.arrange:
            return torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype).contiguous(), USUAL_TOKENS)
        return weight

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype == self.dtype:
            return onednn_linear(x, weight, bias)
        # A bf16 kernel also sums exact products in fp32, and rounds once.
        widened = weight if self.arrange else weight.float()
        return onednn_linear(x.float(), widened, None if bias is None else bias.float()).to(x.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return _FrozenLinear.apply(x, self) if x.requires_grad else self.multiply(x, self.forwards, self.layer.bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: _Weights) -> Tensor:
        ctx.weights = weights
        return weights.multiply(x, weights.forwards, weights.layer.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.weights.multiply(gradients[0], ctx.weights.backwards), None


def use_cpu_kernels(model: Any) -> None:
    if model.device.type == "cpu" and has_onednn():
        # Where the processor has no bf16 product, the library's emulation is far slower than widening to fp32.
        dtype = model.dtype if multiplies_bf16() else torch.float32
        # The bf16 kernel otherwise rearranges the weights at every call. In fp32 the copies gain too little.
        arrange = model.dtype == torch.bfloat16 and model.num_parameters() <= MAX_ARRANGED_WEIGHTS
        for layer in model.modules():
            if type(layer) is nn.Linear and not layer.weight.requires_grad and layer.weight.numel() >= MIN_WEIGHTS:
                layer.forward = _Weights(layer, dtype, arrange)  # type: ignore[method-assign, assignment]
