"""The device's speed at matrix products."""

import time

import torch


def matmul_flops(size: int, device: torch.device, dtype: torch.dtype = torch.float32, tries: int = 5) -> float:
    matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype)
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
