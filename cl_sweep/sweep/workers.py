"""Runs on one machine: in turn, or side by side in worker processes, where one that crashes takes no other with it."""

import logging
import multiprocessing
import os
import signal
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

from cl_sweep.config.run import RunSettings
from cl_sweep.console import log_to_console
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.execute import Outcome, execute, execute_first_task
from cl_sweep.train.signals import StopRequest, signal_when_orphaned, stop_on_signals

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Work:
    """A run or, with `first_task_of`, only the first task that it shares with those runs."""

    run: PlannedRun
    title: str
    first_task_of: Sequence[PlannedRun] = ()

    def do(self, stop: StopRequest, live: bool = True, in_job: bool = False) -> Outcome:
        log.info("%s", self.title)
        return execute_first_task(self.run, stop, live) if self.first_task_of else execute(self.run, stop, live, in_job)

    def waits_for(self, other: "Work") -> bool:
        if other.first_task_of:
            return not self.first_task_of and any(run.folder == self.run.folder for run in other.first_task_of)
        reference = self.run.reference
        return not self.first_task_of and reference is not None and reference.folder == other.run.folder


@dataclass(frozen=True)
class Place:
    """Where a worker runs."""

    name: str
    threads: int
    gpu: str | None = None
    in_job: bool = False


def shared_first_tasks(works: Sequence[Work]) -> list[Work]:
    """Runs that start together cannot hand a first task on to each other, so it is trained ahead of them."""
    alike = defaultdict(list)
    for run in (work.run for work in works):
        settings = run.settings
        is_plain = len(settings.tasks) > 1 and not (
            settings.method.joint or settings.method.ema or settings.adapter == "full"
        )
        if settings.compute.reuse_first_task and is_plain and not run.folder.checkpoint_paths():
            alike[run.first_task_stem].append(run)
    return [Work(runs[0], f"the first task of {len(runs)} runs", runs) for runs in alike.values() if len(runs) > 1]


def run_here(works: Sequence[Work], stop: StopRequest) -> None:
    settings = max((work.run.settings for work in works), key=lambda it: it.shards)
    first_tasks = shared_first_tasks(works)
    if places := local_places(settings, len(works)):
        log.info("Up to %d runs at once: %s.", len(places), ", ".join(place.name for place in places))
        run_on_workers([*first_tasks, *works], places[: len(works)], stop)
        return
    if settings.launcher.devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(settings.launcher.devices[: settings.shards])
    # In turn, the first run hands its first task on, unless it has a plug-in.
    ahead = [work for work in first_tasks if any("plugins" in run.identity["method"] for run in work.first_task_of)]
    for work in (*ahead, *works):
        if not stop:
            work.do(stop)


def local_places(settings: RunSettings, runs: int) -> list[Place]:
    """Empty if the runs take turns in this process."""
    workers, per_gpu, gpus = settings.launcher.workers, settings.launcher.runs_per_gpu, _gpus(settings)
    if (workers if gpus else per_gpu) > 1:
        log.warning("On a GPU, only launcher.runs_per_gpu counts, and on a CPU only launcher.workers.")
    if not gpus:
        return [Place(f"CPU {at}", share_of_cores(workers)) for at in range(workers)] if workers > 1 else []
    if (size := settings.shards) > 1 and len(gpus) >= size:  # a sharded run takes several
        gpus = [",".join(map(str, gpus[at : at + size])) for at in range(0, len(gpus) - size + 1, size)]
    # In this order, every GPU has a run before any has two.
    names = [(f"GPU {gpu or settings.compute.device}", gpu, at) for at in range(1, per_gpu + 1) for gpu in gpus]
    threads = share_of_cores(len(names))
    return [Place(f"{name} #{at}" if per_gpu > 1 else name, threads, gpu) for name, gpu, at in names if runs > 1]


def _gpus(settings: RunSettings) -> Sequence[str | None]:
    """As CUDA_VISIBLE_DEVICES names them. None is the one that compute.device names among those that are visible."""
    if settings.launcher.devices or settings.compute.device == "cpu":
        return settings.launcher.devices or []
    if settings.compute.device.startswith("cuda:"):
        return [None]
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def share_of_cores(workers: int, cores: int = 0) -> int:
    """The same however few runs are left, since another thread count would round differently on a CPU."""
    available = len(os.sched_getaffinity(0))
    return max(1, min(available, cores or available) // workers)


class _Worker:
    def __init__(self, place: Place) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(place, theirs))
        self.process.start()
        theirs.close()

    def end(self) -> int:
        self.connection.close()
        self.process.join()
        return self.process.exitcode or 0


def run_on_workers(works: Sequence[Work], places: Sequence[Place], stop: StopRequest) -> list[Outcome]:
    """An outcome for each piece of work. One that a stop kept from starting counts as interrupted."""
    waiting, outcomes = list(works), dict.fromkeys(works, Outcome("interrupted"))
    workers: dict[Place, _Worker] = {}
    busy: dict[Place, Work] = {}
    try:
        while busy or (waiting and not stop):
            for place in (place for place in places if place not in busy and not stop):
                unfinished = [*busy.values(), *waiting]
                if work := next((work for work in waiting if not any(map(work.waits_for, unfinished))), None):
                    waiting.remove(work)
                    busy[place], workers[place] = work, workers.get(place) or _Worker(place)
                    with suppress(OSError):  # a dead worker is found below
                        workers[place].connection.send(work)
            answered = wait([workers[place].connection for place in busy], timeout=0.5)
            for place, work in list(busy.items()):
                if workers[place].connection in answered:
                    outcomes[busy.pop(place)] = _answer(workers[place], place, work, stop)
                    # A CUDA fault would fail every later run of that process, and an idle one holds memory.
                    if outcomes[work].state != "finished" or not waiting:
                        workers.pop(place).end()
                elif stop:
                    workers[place].process.terminate()  # it saves, and then answers
    finally:
        for worker in workers.values():
            worker.end()
    return list(outcomes.values())


def _answer(worker: _Worker, place: Place, work: Work, stop: StopRequest) -> Outcome:
    with suppress(EOFError, OSError):
        return worker.connection.recv()
    code = worker.end()
    # A signal for a whole job may end a worker that is still starting, a moment before it reaches this process.
    if stop or -code == signal.SIGUSR2 or (place.in_job and -code == signal.SIGTERM):
        return Outcome("interrupted")
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with code {code}"
    log.error("The worker of %s %s.", work.title, how)
    if not work.first_task_of:
        work.run.folder.write_last_state("failed", f"Its worker {how}.")
    return Outcome("failed")


def _serve(place: Place, connection: Connection) -> None:
    if place.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = place.gpu
    # Read when torch is imported, which is later. compute.threads still overrides them.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(place.threads)
    log_to_console(prefix=f"[{place.name}] ")
    with stop_on_signals() as stop, suppress(EOFError, ConnectionError):
        signal_when_orphaned(signal.SIGTERM)
        while not stop:
            connection.send(connection.recv().do(stop, live=False, in_job=place.in_job))
