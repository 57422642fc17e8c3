"""The simulated GPU above autograd: where a tensor says it is, how it moves, and the functions that a GPU fuses."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from benchmarks.simulated.device import GPU, Device, is_there, place, tensors_in

WHERE = {"device": GPU, "is_cuda": True, "is_cpu": False}


def _names_the_gpu(device: Any) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


class Generator(torch.Generator):
    """Its instances are the GPU's."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls) if _names_the_gpu(device) else torch._C.Generator()

    def __reduce__(self) -> Any:
        return Generator, ("cuda",), super().__reduce__()[2]


class Functions(TorchFunctionMode):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            return WHERE[attribute] if attribute in WHERE and is_there(arguments[0]) else function(*arguments)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *arguments, **options)
        there = any(map(is_there, tensors_in(arguments, *options.values())))
        if there:
            self._check(name, arguments, options)
        if there and name in ("rms_norm", "_varlen_attn"):
            return self._fused(name, function, arguments, options)
        is_placed = options.get("device") is not None and name != "_parse_to"
        if is_placed and (there := _names_the_gpu(options["device"])):
            options["device"] = "cpu"
        generator = options.get("generator")
        if generator is not None and isinstance(generator, Generator) != there:
            raise RuntimeError(f"Expected a '{'cuda' if there else 'cpu'}' device type for generator")
        is_from_data = name in ("tensor", "as_tensor", "new_tensor")
        before, self.device.creates_there = self.device.creates_there, there and not is_from_data
        try:
            result = function(*arguments, **options)
        finally:
            self.device.creates_there = before
        if is_from_data and is_there(result) != there:
            return _Transfer.apply(result, self.device, there, True)
        return place(result, there) if is_placed else result

    def _check(self, name: str, arguments: Any, options: dict[str, Any]) -> None:
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "tolist":
            self.device.transfer(arguments[0], to_gpu=False, is_blocking=True)
        if name == "scaled_dot_product_attention" and arguments[0].shape[1] != arguments[1].shape[1]:
            # Only FlashAttention takes fewer key heads, and it takes neither fp32 nor a mask.
            mask = arguments[3] if len(arguments) > 3 else options.get("attn_mask")
            self.device.launches["unfused attention"] += arguments[0].dtype == torch.float32 or mask is not None

    def _move(self, name: str, tensor: Tensor, *arguments: Any, copy: bool = False, **options: Any) -> Tensor:
        target: Any = name
        dtype, is_blocking = None, True
        if name in ("to", "type_as"):
            target, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
            target = GPU if arguments and isinstance(arguments[0], Tensor) and is_there(arguments[0]) else target
            is_blocking = not non_blocking
        if tensor.is_meta or str(target) == "meta":
            return tensor.to("meta", dtype)
        if target is not None and _names_the_gpu(target) != is_there(tensor):
            return _Transfer.apply(tensor.to(dtype or tensor.dtype), self.device, not is_there(tensor), is_blocking)
        return tensor.to(dtype or tensor.dtype, copy=copy)

    def _fused(self, name: str, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if name == "rms_norm":
            x, *rest = arguments
            return _Fused.apply(self.device, name, lambda x: function(x, *rest, **options), x.contiguous())
        query_bounds, key_bounds, max_queries, max_keys, _, _, window = arguments[3:10]
        if not (is_there(query_bounds) and query_bounds.dtype == torch.int32 and arguments[0].dtype == torch.bfloat16):
            raise RuntimeError("FlashAttention needs bf16, and bounds of int32 on the GPU")
        if arguments[0].shape[-1] % 8:
            raise RuntimeError("head_size must be a multiple of 8")
        attend = partial(_varlen, query_bounds, key_bounds, max_queries, max_keys, window)
        return _Fused.apply(self.device, "attention", attend, *arguments[:3]), None, None


def _varlen(
    query_bounds: Tensor, key_bounds: Tensor, max_queries: int, max_keys: int, window: list[int], *inputs: Tensor
) -> Tensor:
    """What FlashAttention computes, one sequence at a time."""
    (query, key, value), outputs = (part.float().transpose(0, 1) for part in inputs), []
    behind, ahead = (size if size >= 0 else max_keys for size in window)
    assert (query_bounds[-1], key_bounds[-1]) == (len(inputs[0]), len(inputs[1])), "the rest would stay unwritten"
    for (start, end), (first, last) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        assert end - start <= max_queries and last - first <= max_keys, "the rest would stay unwritten"
        if end > start:
            ages = torch.arange(last - (end - start), last)[:, None] - torch.arange(first, last)
            seen = (ages <= behind) & (ages >= -ahead)
            q, k, v = query[None, :, start:end], key[None, :, first:last], value[None, :, first:last]
            outputs.append(scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)[0])
    return torch.cat(outputs, dim=1).transpose(0, 1).contiguous().to(inputs[0].dtype)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: Device, to_gpu: bool, is_blocking: bool) -> Tensor:
        ctx.back = device, not to_gpu, True
        device.transfer(tensor, to_gpu, is_blocking)
        return place(device.unobserved(tensor.clone), to_gpu)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        return _Transfer.apply(slopes[0], *ctx.back), None, None, None


class _Fused(torch.autograd.Function):
    """One launch each way."""

    @staticmethod
    def forward(ctx: Any, device: Device, name: str, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.device, ctx.kernel, ctx.compute = device, name, compute
        ctx.save_for_backward(*inputs)
        return device.launch(name, partial(compute, *inputs))

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        compute, inputs = ctx.compute, ctx.saved_tensors

        @torch.enable_grad()
        def gradients() -> tuple[Tensor, ...]:
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            return torch.autograd.grad(compute(*leaves), leaves, slopes[0])

        return None, None, None, *ctx.device.launch(f"{ctx.kernel} backward", gradients)
