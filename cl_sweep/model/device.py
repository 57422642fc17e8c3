"""Choosing the device and setting it up. A GPU that was given and cannot be used is an error."""

import ctypes
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from cl_sweep.errors import UserError, first_line, is_out_of_memory

ANOTHER_BUILD = "Install a build of torch for this GPU and driver (docs/sweeps.md#the-right-torch)"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's options


def choose_device(name: str) -> torch.device:
    # Without this, a job on a broken node would crawl along in fp32, and could never resume on a GPU.
    given = re.match(r"(\d|GPU-|MIG-).*", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    if name == "cpu" or (name == "auto" and not given and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    try:
        torch.ones(1, device=device).add(1).item()  # a build without kernels for the card still calls it available
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise UserError("The GPU has no free memory. See who uses it with nvidia-smi.") from error
        raise UserError(
            f"This run was given GPU {given[0] if given and name == 'auto' else device}, but torch, which sees "
            f"{torch.cuda.device_count()} GPUs, cannot use it ({first_line(error)}): {driver_and_build()}.\n"
            f"{ANOTHER_BUILD}, or change compute.device."
        ) from error
    return device


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto" or device.type == "cpu":
        return "fp32" if name == "auto" else name
    with torch.cuda.device(device):  # cards older than Ampere only emulate bf16
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def unused_gpu_warning(name: str, device: torch.device) -> str | None:
    """For a workstation, where nothing says that a GPU is meant."""
    if name != "auto" or device.type != "cpu" or "CUDA_VISIBLE_DEVICES" in os.environ or not _driver():
        return None
    return f"This machine has a GPU that torch cannot use, so the CPU is used: {driver_and_build()}. {ANOTHER_BUILD}."


def driver_and_build() -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{_driver() or 'nvidia-smi finds no driver'}; torch {torch.__version__} is built {build}"


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
    return cards.partition("\n")[0].replace(", ", " has driver ")


@contextmanager
def gpu_kernels(deterministic: bool) -> Iterator[None]:
    """torch's settings for the whole process, which come back afterwards."""
    memory: Any = torch.utils.deterministic
    with ExitStack() as undo:
        # cuDNN's attention builds a plan for each new shape, and here nearly every batch has one.
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        # Nothing here reads memory before writing it, and filling the decoding cache would be slow.
        undo.callback(setattr, memory, "fill_uninitialized_memory", memory.fill_uninitialized_memory)
        memory.fill_uninitialized_memory = False
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def in_any_order() -> Iterator[None]:
    """For a write to places that all differ. A deterministic GPU would sort them first, though it changes nothing."""
    with ExitStack() as undo:
        if torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("default")
        yield


def return_freed_memory() -> None:
    """glibc keeps what small tensors have freed, where a vector of all weights cannot use it."""
    if hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Makes glibc keep what is freed from now on. Otherwise each step on a CPU pays a page fault for every 4 kB."""
    return_freed_memory()  # what loading the model left over
    if hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        library.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
