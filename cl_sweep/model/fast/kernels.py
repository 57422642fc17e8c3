"""The frozen backbone's matrix products, RMSNorm and SwiGLU, each by the quickest kernel for the device."""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# For smaller layers, the overhead of a call to oneDNN outweighs the gain.
MIN_WEIGHTS = 100_000
# A hint for oneDNN's arrangement of weights, which then serves any number of tokens.
USUAL_TOKENS = 384
# Arranged weights are more copies, so only a small model has them.
MAX_ARRANGED_WEIGHTS = 250_000_000
# Without AVX-512, torch's own fp32 product is up to a quarter quicker for T5's layers from so many tokens on.
MANY_TOKENS = 256
# They are private to torch. Where one is missing, the products are torch's usual ones.
OPERATIONS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, it) for it in OPERATIONS)


@cache
def multiplies_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Kernels:
    def __init__(self, model: Any) -> None:
        self.uses_onednn = model.device.type == "cpu" and has_onednn()
        # Where a processor has no bf16 product, the library's emulation is far slower than widening to fp32.
        self.dtype = torch.float32 if self.uses_onednn and not multiplies_bf16() else model.dtype
        self.has_room = model.num_parameters() <= MAX_ARRANGED_WEIGHTS
        is_t5_on_avx2 = model.config.is_encoder_decoder and torch.backends.cpu.get_cpu_capability() == "AVX2"
        self.max_tokens = MANY_TOKENS if is_t5_on_avx2 and model.dtype == torch.float32 else math.inf

    def product(self, weight: Tensor, bias: Tensor | None) -> Callable[..., Tensor]:
        """From x, and a residual if there is one, to residual + x Wᵀ + bias."""
        # Unless the weights are arranged once, torch's own bf16 product is the quicker one.
        if self.uses_onednn and weight.numel() >= MIN_WEIGHTS and (self.has_room or self.dtype != torch.bfloat16):
            return OneDnnProduct(weight, bias, self.dtype, self.has_room, self.max_tokens)
        return partial(_torch_product, weight, bias)

    def install(self, model: Any) -> None:
        """For layers that are called as modules."""
        for layer in model.modules():
            if self.uses_onednn and type(layer) is nn.Linear and not layer.weight.requires_grad:
                layer.forward = self.product(layer.weight, layer.bias)  # type: ignore[method-assign]


def _torch_product(weight: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor | None = None) -> Tensor:
    if residual is None:
        return nn.functional.linear(x, weight, bias)
    return torch.addmm(residual if bias is None else residual + bias, x, weight.t())


class OneDnnProduct:
    """The operator that torch.compile's CPU code calls. Eager torch uses MKL, which is slower on AMD processors."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, has_room: bool, max_tokens: float = math.inf
    ) -> None:
        self.weight, self.bias, self.dtype, self.has_room = weight, bias, dtype, has_room
        self.max_tokens = max_tokens

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None and x.shape[:-1].numel() > self.max_tokens:
            return nn.functional.linear(x, self.weight, self.bias)
        output = _FrozenLinear.apply(x, self) if x.requires_grad else self.multiply(x, self.forwards, self.bias)
        return output if residual is None else output.add_(residual)

    @cached_property
    def forwards(self) -> Tensor:
        return self._arranged(self.weight, also_in_fp32=False)

    @cached_property
    def backwards(self) -> Tensor:
        # The backward pass of a narrowing layer is otherwise a quarter slower.
        return self._arranged(self.weight.t(), also_in_fp32=self.weight.shape[1] > 2 * self.weight.shape[0])

    def _arranged(self, weight: Tensor, also_in_fp32: bool) -> Tensor:
        """The bf16 kernel would rearrange the weights at every call. In fp32, a copy is rarely worth its memory."""
        if self.has_room and (also_in_fp32 or weight.dtype == torch.bfloat16):
            return torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype).contiguous(), USUAL_TOKENS)
        return weight

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype == self.dtype:
            return onednn_linear(x, weight, bias)
        # A bf16 kernel also sums exact products in fp32, and rounds once.
        widened = weight if weight.is_mkldnn else weight.float()
        return onednn_linear(x.float(), widened, None if bias is None else bias.float()).to(x.dtype)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, product: OneDnnProduct) -> Tensor:
        ctx.product = product
        return product.multiply(x, product.forwards, product.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.product.multiply(gradients[0], ctx.product.backwards), None


def gathering(rows: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The indices with which `Gather` takes these of `count` rows."""
    copies = np.argsort(rows, kind="stable")
    return rows, copies, np.searchsorted(rows[copies], np.arange(count))


class Gather(torch.autograd.Function):
    """index_select's own backward pass rounds after each of a row's copies, and on a GPU sorts them in every call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, copies: Tensor, first_copies: Tensor) -> Tensor:
        ctx.save_for_backward(copies, first_copies)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None, None]:
        [slope], (copies, first_copies) = slopes, ctx.saved_tensors
        summed = nn.functional.embedding_bag(copies, slope.flatten(1), first_copies, mode="sum")
        return summed.unflatten(1, slope.shape[1:]), None, None, None


def dropped(x: Tensor, rate: float) -> Tensor:
    """Dropout for a CPU, where torch's own draws take half as long as T5's products. torch's generator seeds it."""
    if not rate:
        return x
    draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1).view(np.uint16)
    keep = (draws[: x.numel()] >= round(rate * 2**16)).view(np.uint8)
    return x * torch.from_numpy(keep).view(x.shape).to(x.dtype).div_(1 - rate)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Over the last dimension. `weight` may have a row for each head."""
    if x.is_cpu:  # torch's fused kernel is for GPUs only
        return _RmsNorm.apply(x, weight, epsilon)
    if weight.dim() == 1:
        return nn.functional.rms_norm(x, weight.shape, weight, epsilon)
    return nn.functional.rms_norm(x, weight.shape[1:], None, epsilon) * weight


class _RmsNorm(torch.autograd.Function):
    """Its backward pass, like that of SwiGlu, reads and keeps less than autograd's."""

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


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        [gate_and_up], [slope] = ctx.saved_tensors, gradients
        gate, up = gate_and_up.chunk(2, dim=-1)
        result = torch.empty_like(gate_and_up)
        of_gate, of_up = result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(slope, up, out=of_gate), gate, grad_input=of_gate)
        torch.ops.aten.silu.out(gate, out=of_up).mul_(slope)
        return result
