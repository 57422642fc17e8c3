"""Runs on this machine: one after another, or with workers on each GPU or each share of the cores."""

import logging
import os
from collections.abc import Sequence

from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.first_tasks import shared_first_tasks
from cl_sweep.sweep.workers import Place, run_on_workers, share_of_cores
from cl_sweep.train.execute import execute, execute_first_task
from cl_sweep.train.signals import StopRequest

log = logging.getLogger(__name__)


def run_locally(runs: Sequence[PlannedRun], stop: StopRequest, titles: dict[RunFolder, str]) -> None:
    if places := _places(runs):
        run_on_workers([*shared_first_tasks(runs), *runs], places[: len(runs)], stop, titles)
        return
    if devices := _devices(runs):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[0]
    # In turn, the first run hands its first task on, unless it has a plug-in.
    for first_task in shared_first_tasks(runs):
        if not stop and any("plugins" in run.identity["method"] for run in first_task.runs):
            log.info("%s", first_task.name)
            execute_first_task(first_task.runs[0], stop)
    for number, run in enumerate(runs, 1):
        if stop:
            break
        log.info("%s", f"\n[{number}/{len(runs)}] {titles[run.folder]}" if len(runs) > 1 else titles[run.folder])
        execute(run, stop)


def _places(runs: Sequence[PlannedRun]) -> list[Place]:
    """Empty if the runs take turns in this process."""
    launcher, devices = runs[0].settings.launcher, _devices(runs)
    workers, per_gpu = launcher.workers, launcher.runs_per_gpu
    if workers == per_gpu == 1 and not devices:
        return []
    if devices or _may_use_a_gpu(runs):
        if workers > 1:
            log.warning("launcher.workers is for a CPU, and is ignored here. On a GPU, use launcher.runs_per_gpu.")
        return _places_on_gpus(runs, devices) if len(runs) > 1 else []
    if per_gpu > 1:
        log.warning("launcher.runs_per_gpu is ignored, as no GPU is used. On a CPU, use launcher.workers.")
    if workers == 1:
        return []
    log.info("Up to %d runs at once.", workers)
    # However few runs are left, since another thread count would round differently.
    return [Place(f"CPU {number}", threads=share_of_cores(workers)) for number in range(workers)]


def _places_on_gpus(runs: Sequence[PlannedRun], devices: Sequence[str]) -> list[Place]:
    settings = runs[0].settings
    per_gpu = settings.launcher.runs_per_gpu
    if per_gpu == 1:
        if devices:
            log.info("A worker runs on each of these GPUs: %s.", ", ".join(devices))
        return [Place(f"GPU {device}", gpu=device) for device in devices]
    # Without devices, compute.device names the one GPU among those that are visible.
    gpus: dict[str, str | None] = {device: device for device in devices} or {settings.compute.device: None}
    log.info("Up to %d runs at once on each of these GPUs: %s.", per_gpu, ", ".join(gpus))
    threads = share_of_cores(per_gpu * len(gpus))
    # In this order, every GPU has a run before any has two.
    return [
        Place(f"GPU {name} #{number}", gpu, threads) for number in range(1, per_gpu + 1) for name, gpu in gpus.items()
    ]


def _devices(runs: Sequence[PlannedRun]) -> Sequence[str]:
    settings = runs[0].settings
    if settings.launcher.devices:
        return settings.launcher.devices
    if len(runs) == 1 or settings.compute.device not in ("auto", "cuda"):
        return ()
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _may_use_a_gpu(runs: Sequence[PlannedRun]) -> bool:
    if all(run.settings.compute.device == "cpu" for run in runs):
        return False
    import torch

    return torch.cuda.device_count() > 0
