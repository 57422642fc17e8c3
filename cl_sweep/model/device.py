"""Choosing the device. A GPU that was given and cannot be used is an error that names the driver and the build."""

import logging
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cl_sweep.errors import UserError, first_line, is_out_of_memory

log = logging.getLogger(__name__)

ANOTHER_BUILD = "Install a build of torch for this GPU and driver (docs/cluster.md#the-right-torch)"


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        # Otherwise a job on a broken node would crawl along in fp32, and could never resume on a GPU.
        if name == "cpu" and (given := _given_gpu()):
            raise _unusable(f"This run was given GPU {given}, but torch cannot use it")
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise _unusable(f"compute.device={name}, but torch sees no GPUs")
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(
                f"compute.device={name}, but torch sees {torch.cuda.device_count()} GPUs. Use compute.device=auto."
            )
        _try_a_kernel(device)
    return device


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type == "cpu":
        return "fp32"
    with torch.cuda.device(device):
        # Cards older than Ampere only emulate bf16.
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def unused_gpu_warning(name: str, device: torch.device) -> str | None:
    """For a workstation, where nothing says that a GPU is meant."""
    if name == "auto" and device.type == "cpu" and "CUDA_VISIBLE_DEVICES" not in os.environ and _driver():
        return (
            f"This machine has a GPU that torch cannot use, so the CPU is used: {driver_and_build()}. {ANOTHER_BUILD}."
        )
    return None


def driver_and_build() -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{_driver() or 'nvidia-smi finds no driver'}; torch {torch.__version__} is built {build}"


@contextmanager
def gpu_kernels(deterministic: bool) -> Iterator[None]:
    """torch's settings for the whole process, which come back afterwards."""
    settings: Any = torch.utils.deterministic
    uses_cudnn, fills = torch.backends.cuda.cudnn_sdp_enabled(), settings.fill_uninitialized_memory
    switches = deterministic and not torch.are_deterministic_algorithms_enabled()
    # cuDNN's attention builds a plan for each new shape, and here nearly every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Nothing here reads memory before writing it, and filling the decoding cache would be slow.
    settings.fill_uninitialized_memory = False
    if switches:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)
        settings.fill_uninitialized_memory = fills
        if switches:
            torch.use_deterministic_algorithms(False)


def _given_gpu() -> str | None:
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return given if re.match(r"\d|GPU-|MIG-", given) else None


def _try_a_kernel(device: torch.device) -> None:
    """A build without kernels for this card still reports it as available."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise UserError(
                f"The GPU has no free memory: {first_line(error)}. See who uses it with nvidia-smi."
            ) from error
        raise _unusable(f"torch cannot compute on {device} ({first_line(error)})") from error


def _unusable(what: str) -> UserError:
    return UserError(f"{what}: {driver_and_build()}.\n{ANOTHER_BUILD}, or set compute.device=cpu.")


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return " has driver ".join(lines[0].rsplit(", ", 1)) if lines else None
