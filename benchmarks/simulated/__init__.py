"""A simulated CUDA GPU, for any machine. The tests find device faults with it, and `make bench-ops` counts on it.

All tensors stay in the host's memory, and those "on the GPU" have a mark on their storage. As CUDA does, it refuses to
mix them with others, or with a generator of the CPU. It does not have CUDA's rounding, limits of memory or streams.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.simulated.device import Device, Graph, Operators
from benchmarks.simulated.functions import Functions, Generator

ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": "Simulated GPU",
    "get_device_capability": (9, 0),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "mem_get_info": (2**36, 2**36),
    **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), 0),
    **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats", "Stream"), None),
    **dict.fromkeys(("get_rng_state", "set_rng_state"), None),  # its default generator is the CPU's
    **dict.fromkeys(("device", "stream"), nullcontext()),
}


@contextmanager
def simulated_gpu() -> Iterator[Device]:
    import cl_sweep.train.attempt  # noqa: F401  # some libraries look for a GPU as they are imported

    device = Device()
    run_backward, group = torch.autograd._engine_run_backward, torch._C._group_tensors_by_device_and_dtype

    def backward(*arguments: Any, **options: Any) -> Any:
        # torch leaves the mode while it handles `backward`, but our own backward passes need it.
        with nullcontext() if device.is_inside_a_kernel else Functions(device):
            return run_backward(*arguments, **options)

    def grouped(*arguments: Any) -> Any:
        groups: Any = group(*arguments)
        return {(lists[0][0][0].device, dtype): lists for (_, dtype), lists in groups.items()}

    replacements = {f"torch.cuda.{name}": partial(_constant, answer) for name, answer in ANSWERS.items()} | {
        "torch.cuda.synchronize": lambda _=None: device.wait("synchronize"),
        "torch.cuda.CUDAGraph": partial(Graph, device),
        "torch.Generator": Generator,
        "torch.autograd._engine_run_backward": backward,
        "torch._C._group_tensors_by_device_and_dtype": grouped,
        "torch.utils.checkpoint._allowed_determinism_checks_to_fns": {"default": torch.Tensor.size},
        "transformers.modeling_utils.caching_allocator_warmup": partial(_constant, None),
        # Here only launches take time, so that no test depends on the machine's load.
        "cl_sweep.model.fast.graphs.perf_counter": lambda: device.launches.total(),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))  # a mode holds for one thread
        stack.enter_context(patch.dict("cl_sweep.train.attributes.SAFE_NAMES", {Generator.__module__: {"Generator"}}))
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        with Functions(device), Operators(device):
            yield device


def _constant(answer: Any, *arguments: Any, **options: Any) -> Any:
    return answer
