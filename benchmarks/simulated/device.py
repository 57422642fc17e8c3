"""The simulated GPU below autograd: it checks, counts and records each operator."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

GPU = torch.device("cuda", 0)
WITHOUT_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"}
WITHOUT_KERNEL |= {"_unsafe_view", "unsafe_split_with_sizes", "_local_scalar_dense"}
# The host needs their result, or its size.
WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "bincount"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Besides pointwise operators, these take a number as a tensor of the CPU.
TAKING_NUMBERS = INDEXING | {"where", "fill_", "masked_fill", "masked_fill_", "_foreach_mul_", "floor_divide"}
# They stand for a GPU's fused attention.
FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif isinstance(value, Tensor):
            yield value


def is_there(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_on_the_gpu", False)


def place(result: Any, there: bool = True) -> Any:
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(result):
            tensor.untyped_storage().is_on_the_gpu = there and not tensor.is_meta  # type: ignore[attr-defined]
    return result


class Device:
    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()
        self.copies: list[int] = []  # the bytes of each copy to the device
        self.bytes_to_host = 0
        self.creates_there = False  # whether the function that is running makes its new tensors on the GPU
        self.is_inside_a_kernel = False
        self.capture: Graph | None = None

    def unobserved(self, compute: Callable[[], Any]) -> Any:
        before, self.is_inside_a_kernel = self.is_inside_a_kernel, True
        try:
            with torch._C.DisableTorchFunction():
                return compute()
        finally:
            self.is_inside_a_kernel = before

    def launch(self, name: str, compute: Callable[[], Any]) -> Any:
        result = place(self.unobserved(compute))
        self.launches[name] += 1
        if self.capture:
            # Detached, since a graph knows addresses and nothing of autograd.
            self.capture.kernels.append((compute, self.unobserved(lambda: [it.data for it in tensors_in(result)])))
        return result

    def wait(self, cause: str) -> None:
        self._outside_a_capture(cause)
        self.waits[cause] += 1

    def transfer(self, tensor: Tensor, to_gpu: bool, is_blocking: bool) -> None:
        self._outside_a_capture("a copy")
        if to_gpu:
            self.copies.append(tensor.nbytes)
        else:
            self.bytes_to_host += tensor.nbytes
        if tensor.numel() and (is_blocking or not to_gpu):
            self.wait("copy to the device" if to_gpu else "copy to the host")

    def _outside_a_capture(self, cause: str) -> None:
        if self.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")


class Graph:
    """As a CUDA graph does, it runs the recorded kernels again on the recorded tensors, and no Python."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.kernels: list[tuple[Callable[[], Any], list[Tensor]]] = []

    def capture_begin(self, **options: Any) -> None:
        self.device.capture = self

    def capture_end(self) -> None:
        self.device.capture = None

    def pool(self) -> None:
        return None

    def replay(self) -> None:
        self.device.launch("graph", self._run)

    @torch.no_grad()
    def _run(self) -> None:
        for compute, results in self.kernels:
            for recorded, new in zip(results, tensors_in(compute()), strict=True):
                recorded.copy_(new)


class Operators(TorchDispatchMode):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        compute, device = partial(operator, *arguments, **options or {}), self.device
        if device.is_inside_a_kernel or operator.is_view:
            return device.unobserved(compute)
        name, inputs = operator.overloadpacket.__name__, list(tensors_in(arguments, *(options or {}).values()))
        places = list(map(is_there, inputs))
        if not (any(places) if inputs else device.creates_there):
            return device.unobserved(compute)
        if name == "copy_" and not all(places) and (arguments[1].dim() or places[1]):
            device.transfer(arguments[0], to_gpu=places[0], is_blocking=not any(arguments[2:]))
            return device.unobserved(compute)
        self._check(operator, name, arguments, inputs, places)
        if name not in WITHOUT_KERNEL:
            return device.launch(name, compute)
        result = device.unobserved(compute)
        if "empty" in name and result.is_floating_point():  # so that reading it before writing it shows
            device.unobserved(partial(result.fill_, torch.nan))
        return place(result)

    def _check(self, operator: Any, name: str, arguments: Any, inputs: list[Tensor], places: list[bool]) -> None:
        if operator.namespace == "mkldnn" or ("for_cpu" in name and not name.startswith(FUSED_ATTENTION)):
            raise NotImplementedError(f"Could not run '{operator}' with arguments from the 'CUDA' backend.")
        indices = list(tensors_in(arguments[1])) if name in INDEXING else []
        if name in WAITING or any(index.dtype == torch.bool for index in indices):
            self.device.wait(name)
        takes_numbers = name in TAKING_NUMBERS or name == "copy_" or torch.Tag.pointwise in operator.tags
        for at, tensor in enumerate(inputs):
            is_number = takes_numbers and not tensor.dim() and not (at == 0 and name.endswith("_"))
            if places[at] or is_number:
                continue
            if not (places[0] and any(tensor is index for index in indices)):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu!")
            self.device.transfer(tensor, to_gpu=True, is_blocking=True)
