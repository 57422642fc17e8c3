"""Worker processes that do runs side by side. A run that fails or crashes takes no other with it."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

from cl_sweep.console import log_to_console
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.first_tasks import FirstTask
from cl_sweep.train.execute import Outcome, execute, execute_first_task
from cl_sweep.train.signals import StopRequest, stop_on_signals

log = logging.getLogger(__name__)

Work = PlannedRun | FirstTask


@dataclass(frozen=True)
class Place:
    """Where a worker runs."""

    name: str
    gpu: str | None = None
    threads: int | None = None
    in_job: bool = False


def share_of_cores(workers: int, cores: int | None = None) -> int:
    available = len(os.sched_getaffinity(0))
    return max(1, min(available, cores or available) // workers)


class Worker:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.work: Work | None = None
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(place, theirs))
        self.process.start()
        theirs.close()

    def replaced(self) -> "Worker":
        self.connection.close()
        self.process.join()
        return Worker(self.place)


def run_on_workers(
    works: Sequence[Work], places: Sequence[Place], stop: StopRequest, titles: dict[RunFolder, str] | None = None
) -> list[Outcome]:
    """An outcome for each piece of work. One that a stop kept from starting counts as interrupted."""
    waiting, outcomes = list(works), {}
    workers = [Worker(place) for place in places[: len(works)]]
    try:
        while (waiting and not stop) or any(worker.work for worker in workers):
            for worker in workers:
                if stop:
                    worker.process.terminate()  # it saves, and then answers
                elif worker.work is None and (work := _next_ready(waiting, workers)):
                    waiting.remove(work)
                    worker.work = work
                    title = (titles or {}).get(work.folder) if isinstance(work, PlannedRun) else None
                    with suppress(OSError):  # a dead worker is found below
                        worker.connection.send((work, title or work.name))
                elif worker.work is None and not waiting:
                    worker.connection.close()  # so it ends, and leaves its memory to the others
            ready = wait([worker.connection for worker in workers if worker.work], timeout=0.5)
            for at, worker in enumerate(workers):
                if worker.work and worker.connection in ready:
                    outcome = outcomes[id(worker.work)] = _answer(worker, worker.work, stop)
                    worker.work = None
                    # It may have ended, and a CUDA fault would fail every later run of the same process.
                    if outcome.state != "finished" and waiting and not stop:
                        workers[at] = worker.replaced()
    finally:
        for worker in workers:
            worker.connection.close()
        for worker in workers:
            worker.process.join()
    return [outcomes.get(id(work), Outcome("interrupted")) for work in works]


def _next_ready(waiting: Sequence[Work], workers: Sequence[Worker]) -> Work | None:
    unfinished = [*waiting, *(worker.work for worker in workers)]
    folders = {work.folder for work in unfinished if isinstance(work, PlannedRun)}
    held_back = {run.folder for work in unfinished if isinstance(work, FirstTask) for run in work.runs}

    def is_ready(run: PlannedRun) -> bool:
        return run.folder not in held_back and not (run.reference and run.reference.folder in folders)

    return next((work for work in waiting if isinstance(work, FirstTask) or is_ready(work)), None)


def _answer(worker: Worker, work: Work, stop: StopRequest) -> Outcome:
    with suppress(EOFError, OSError):
        return worker.connection.recv()
    worker.process.join()
    code = worker.process.exitcode or 0
    # A signal for a whole job may end a worker that is still starting, a moment before it reaches this process.
    if stop or -code == signal.SIGUSR2 or (worker.place.in_job and -code == signal.SIGTERM):
        return Outcome("interrupted")
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with code {code}"
    log.error("The worker of %s %s.", work.name, how)
    cause = f"Its worker on {worker.place.name} {how}."
    if isinstance(work, PlannedRun):
        work.folder.write_last_state("failed", cause)
    return Outcome("failed", cause)


def _serve(place: Place, connection: Connection) -> None:
    if place.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = place.gpu
    if place.threads:
        # Read when torch is imported, which is later. compute.threads still overrides them.
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(place.threads)
    log_to_console(prefix=f"[{place.name}] ")
    with stop_on_signals() as stop, suppress(EOFError, ConnectionError):
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        while not stop:
            work, title = connection.recv()
            log.info("%s", title)
            if isinstance(work, FirstTask):
                connection.send(execute_first_task(work.runs[0], stop, live=False))
            else:
                connection.send(execute(work, stop, live=False, in_job=place.in_job))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
