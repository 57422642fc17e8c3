"""The processes of a sharded run. All go through the same loop, and the first alone decides and writes the result."""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cl_sweep.config.run import WandbSettings
from cl_sweep.errors import UserError, explain
from cl_sweep.model.device import choose_device
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.signals import signal_when_orphaned, stop_on_signals

T = TypeVar("T")
Follow = Callable[[PlannedRun], Any]


def from_all(value: T, run: PlannedRun) -> list[T]:
    """The value that each of the run's processes has here, the first one's first."""
    if run.settings.shards == 1 or not dist.is_initialized():
        return [value]
    values = [value] * run.settings.shards
    dist.all_gather_object(values, value)
    return values


@contextmanager
def other_processes(run: PlannedRun, follow: Follow) -> Iterator[None]:
    """Each calls `follow` with a copy of the run that has a folder and a device of its own."""
    copies = _copies(run)
    if not copies:
        yield
        return
    context, started = multiprocessing.get_context("spawn"), []  # CUDA does not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank, copy in enumerate(copies, 1):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(follow, copy, rank, Path(folder), theirs))
                process.start()
                theirs.close()
                started.append((process, ours))
            for _, connection in started:
                connection.recv()  # or one that cannot start would be waited for
            with _process_group(run, 0, Path(folder)):
                yield
        except (RuntimeError, EOFError) as error:  # of which another process's end may be the cause
            for rank, (process, connection) in enumerate(started, 1):
                process.join(timeout=1)
                cause = f"It ended with code {process.exitcode}." if process.exitcode else None
                with suppress(EOFError):
                    cause = connection.recv() if connection.poll() else cause
                if cause:
                    raise UserError(f"Process {rank} of this sharded run failed. {cause}") from error
            raise
        finally:
            for process, _ in started:
                process.kill()
                process.join()


def _copies(run: PlannedRun) -> list[PlannedRun]:
    settings, place = run.settings, run.folder.shards_path
    began_with = 1 + len(list(place.glob("[0-9]*")))
    if not run.folder.checkpoint_paths():
        shutil.rmtree(place, ignore_errors=True)
    elif began_with != settings.shards:
        raise UserError(f"This run began with launcher.gpus={began_with}, and can go on only with as many.")
    if settings.shards == 1:
        return []
    device = choose_device(settings.compute.device)
    if device.type == "cuda" and (device.index or torch.cuda.device_count() < settings.shards):
        raise UserError(
            f"launcher.gpus={settings.shards} needs so many GPUs, and the run has {device} of "
            f"{torch.cuda.device_count()}. Choose GPUs with launcher.devices, and not with compute.device."
        )
    copies = []
    for rank in range(1, settings.shards):
        (place / str(rank)).mkdir(parents=True, exist_ok=True)
        compute = replace(settings.compute, device="cpu" if device.type == "cpu" else f"cuda:{rank}")
        own = replace(settings, compute=compute, wandb=WandbSettings())
        copies.append(replace(run, settings=own, folder=RunFolder(place / str(rank))))
    return copies


@contextmanager
def _process_group(run: PlannedRun, rank: int, folder: Path) -> Iterator[None]:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # one node, so nothing need listen to the network
        os.environ.setdefault(name, "lo")
    backend, count = "gloo", run.settings.shards
    if choose_device(run.settings.compute.device).type == "cuda":
        torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "store"), count), rank=rank, world_size=count)
    try:
        yield
    except BaseException:
        # NCCL would wait for the operations that the others have begun.
        (dist.destroy_process_group if backend == "gloo" else dist.distributed_c10d._abort_process_group)()
        raise
    dist.destroy_process_group()


def _serve(follow: Follow, run: PlannedRun, rank: int, folder: Path, connection: Connection) -> None:
    logging.disable()
    signal_when_orphaned(signal.SIGKILL)
    with stop_on_signals():  # the first process says when to stop
        connection.send(None)
        with _process_group(run, rank, folder):
            try:
                follow(run)
            except Exception as error:
                connection.send(explain(error))
                print(f"Process {rank} failed: {explain(error)}", file=sys.stderr)  # NCCL takes minutes to notice
                os._exit(1)  # at once, since the others may be waiting for this one
