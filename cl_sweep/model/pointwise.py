"""RMSNorm and SwiGLU with backward passes of their own, which read and keep less than autograd's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Over the last dimension. `weight` may have a row for each head."""
    if x.is_cpu:  # torch's fused kernel is for GPUs only
        return _RmsNorm.apply(x, weight, epsilon)
    if weight.dim() == 1:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)
    return torch.nn.functional.rms_norm(x, weight.shape[1:], None, epsilon) * weight


def swiglu(gate_and_up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate_and_up)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        wide, slope = x.float(), (gradients[0] * weight).float()
        along_x = torch.linalg.vecdot(slope, wide)[..., None].mul_(scale.square()).div_(-x.shape[-1])
        return slope.addcmul_(wide, along_x).mul_(scale).to(x.dtype), None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        [gate_and_up], [slope] = ctx.saved_tensors, gradients
        gate, up = gate_and_up.chunk(2, dim=-1)
        result = torch.empty_like(gate_and_up)
        of_gate, of_up = result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(slope, up, out=of_gate), gate, grad_input=of_gate)
        torch.ops.aten.silu.out(gate, out=of_up).mul_(slope)
        return result
