"""`pointwise.turn` and `pointwise.swiglu` for a GPU. Each kernel reads its input once, and computes in fp32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

SWIGLU_BLOCK = 1024


class Turn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, key_heads: int, head_norm: Tensor | None, epsilon: float, *rotation: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.heads, ctx.epsilon = [qkv.shape[1] - 2 * key_heads, key_heads, key_heads], epsilon
        ctx.norms = (None, None) if head_norm is None else head_norm.split(ctx.heads[:2])
        qkv, *rotation = (tensor.contiguous() for tensor in (qkv, *rotation))  # type: ignore[assignment]
        ctx.save_for_backward(qkv, *rotation)
        *inputs, value = qkv.split(ctx.heads, 1)
        outputs = [x.new_empty(x.shape) for x in inputs]
        for x, output, norm in zip(inputs, outputs, ctx.norms, strict=True):
            _launch_turn(x, output, None, norm, epsilon, *rotation)
        return *outputs, value

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        qkv, *rotation = ctx.saved_tensors
        gradient = torch.empty_like(qkv)
        outputs = gradient.split(ctx.heads, 1)
        for x, output, slope, norm in zip(qkv.split(ctx.heads, 1), outputs, slopes, ctx.norms, strict=False):
            _launch_turn(x, output, slope.contiguous(), norm, ctx.epsilon, *rotation)
        outputs[2].copy_(slopes[2])
        return gradient, None, None, None, None, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(x := gate_and_up.contiguous())
        return _launch_swiglu(x, x.new_empty(len(x), x.shape[1] // 2), None)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Tensor:
        [x] = ctx.saved_tensors
        return _launch_swiglu(x, torch.empty_like(x), slopes[0].contiguous())


def _launch_turn(
    x: Tensor, output: Tensor, slope: Tensor | None, norm: Tensor | None, epsilon: float, *rotation: Tensor
) -> None:
    tokens, heads, size = x.shape
    block = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    with torch.cuda.device(x.device):
        _turn[tokens,](x, output, slope, norm, *rotation, epsilon, x.stride(0), output.stride(0), heads, size, *block)


def _launch_swiglu(x: Tensor, output: Tensor, slope: Tensor | None) -> Tensor:
    width = x.shape[1] // 2
    with torch.cuda.device(x.device):
        _swiglu[len(x), triton.cdiv(width, SWIGLU_BLOCK)](x, output, slope, width, SWIGLU_BLOCK)
    return output


@triton.jit
def _turn(
    x: tl.tensor,
    output: tl.tensor,
    slope: tl.tensor,
    norm: tl.tensor,
    cosines: tl.tensor,
    signed_sines: tl.tensor,
    epsilon: float,
    x_stride: tl.constexpr,
    output_stride: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """One token's heads. Given the `slope` of their result, it writes that of `x`. RoPE pairs a head's two halves."""
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :]
    inside = (head < heads) & (column < size // 2)
    low = head * size + column
    high = low + size // 2
    cos = _read(cosines + token * size + size // 2 + column, column < size // 2)
    sin = _read(signed_sines + token * size + size // 2 + column, column < size // 2)
    a, b = _read(x + token * x_stride + low, inside), _read(x + token * x_stride + high, inside)
    if norm is not None:
        weight_a, weight_b = _read(norm + low, inside), _read(norm + high, inside)
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / size + epsilon)
        a, b = a * scale, b * scale
    if slope is None:
        if norm is not None:
            a, b = a * weight_a, b * weight_b
        first, second = a * cos - b * sin, b * cos + a * sin
    else:
        of_a = _read(slope + token * heads * size + low, inside)
        of_b = _read(slope + token * heads * size + high, inside)
        first, second = of_a * cos + of_b * sin, of_b * cos - of_a * sin
        if norm is not None:
            first, second = first * weight_a, second * weight_b
            along = tl.sum(first * a + second * b, 1, keep_dims=True) / size
            first, second = (first - a * along) * scale, (second - b * along) * scale
    tl.store(output + token * output_stride + low, first, inside)
    tl.store(output + token * output_stride + high, second, inside)


@triton.jit
def _swiglu(x: tl.tensor, output: tl.tensor, slope: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, at = column < width, token * 2 * width + column
    gate, up = _read(x + at, inside), _read(x + at + width, inside)
    sigmoid = tl.sigmoid(gate)
    if slope is None:
        tl.store(output + token * width + column, gate * sigmoid * up, inside)
    else:
        of_product = _read(slope + token * width + column, inside)
        tl.store(output + at, of_product * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(output + at + width, of_product * gate * sigmoid, inside)


@triton.jit
def _read(addresses: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(addresses, inside, 0).to(tl.float32)
