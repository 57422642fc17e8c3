"""Quicker CPU kernels for the frozen backbone's layers. They compute the same, to rounding."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

# For smaller layers, the overhead of a call outweighs the gain.
MIN_WEIGHTS = 100_000


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The operator that torch.compile's CPU code calls. Eager torch uses MKL, which is slower on AMD processors.
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(gradients[0], ctx.weight.t()), None, None


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return (_FrozenLinear.apply if x.requires_grad else onednn_linear)(x, layer.weight, layer.bias)


def use_cpu_kernels(model: Any) -> None:
    if model.device.type == "cpu" and model.dtype == torch.float32 and has_onednn():
        for layer in model.modules():
            if type(layer) is nn.Linear and not layer.weight.requires_grad and layer.weight.numel() >= MIN_WEIGHTS:
                layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]
