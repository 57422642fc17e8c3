"""The frozen backbone's matrix products, by the quickest kernel for the device. All compute the same, to rounding."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

# For smaller layers, the overhead of a call outweighs the gain.
MIN_WEIGHTS = 100_000
# A hint for the arrangement of weights, which then serves any number of tokens.
USUAL_TOKENS = 384
# Arranged weights are more copies, so only a small model has them.
MAX_ARRANGED_WEIGHTS = 250_000_000
# They are private to torch. Where one is missing, the products are torch's usual ones.
OPERATIONS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, it) for it in OPERATIONS)


def multiplies_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def product_dtype(model: Any) -> torch.dtype:
    """Where a processor has no bf16 product, the library's emulation is far slower than widening to fp32."""
    return torch.float32 if model.device.type == "cpu" and has_onednn() and not multiplies_bf16() else model.dtype


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The operator that torch.compile's CPU code calls. Eager torch uses MKL, which is slower on AMD processors.
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class Product:
    """x Wᵀ + bias, added to a residual if one is given."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return nn.functional.linear(x, self.weight, self.bias)
        return torch.addmm(residual if self.bias is None else residual + self.bias, x, self.weight.t())


class OneDnnProduct(Product):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arrange_forwards: bool, arrange_backwards: bool
    ) -> None:
        super().__init__(weight, bias)
        self.dtype, self.arrange_forwards, self.arrange_backwards = dtype, arrange_forwards, arrange_backwards

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        output = _FrozenLinear.apply(x, self) if x.requires_grad else self.multiply(x, self.forwards, self.bias)
        return output if residual is None else output.add_(residual)

    @cached_property
    def forwards(self) -> Tensor:
        return self._arranged(self.weight) if self.arrange_forwards else self.weight

    @cached_property
    def backwards(self) -> Tensor:
        return self._arranged(self.weight.t()) if self.arrange_backwards else self.weight.t()

    def _arranged(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype).contiguous(), USUAL_TOKENS)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype == self.dtype:
            return onednn_linear(x, weight, bias)
        # A bf16 kernel also sums exact products in fp32, and rounds once.
        widened = weight if weight.is_mkldnn else weight.float()
        return onednn_linear(x.float(), widened, None if bias is None else bias.float()).to(x.dtype)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, product: OneDnnProduct) -> Tensor:
        ctx.product = product
        return product.multiply(x, product.forwards, product.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.product.multiply(gradients[0], ctx.product.backwards), None


class Kernels:
    def __init__(self, model: Any) -> None:
        self.uses_onednn = model.device.type == "cpu" and has_onednn()
        self.dtype = product_dtype(model)
        self.has_room = model.num_parameters() <= MAX_ARRANGED_WEIGHTS

    def product(self, weight: Tensor, bias: Tensor | None) -> Product:
        if not self.uses_onednn or weight.numel() < MIN_WEIGHTS:
            return Product(weight, bias)
        # The bf16 kernel otherwise rearranges the weights at every call. In fp32, a copy is worth its memory
        # only for the backward pass of a narrowing layer, which is otherwise a quarter slower.
        both_ways = self.has_room and weight.dtype == torch.bfloat16
        narrows = weight.shape[1] > 2 * weight.shape[0]
        return OneDnnProduct(weight, bias, self.dtype, both_ways, both_ways or (self.has_room and narrows))

    def install(self, model: Any) -> None:
        """For layers that are called as modules."""
        for layer in model.modules():
            if self.uses_onednn and type(layer) is nn.Linear and not layer.weight.requires_grad:
                layer.forward = self.product(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]
