"""What a SLURM job does: its runs, and then the decision whether to requeue; or first tasks that runs wait for."""

import logging
import os
import signal
import time
from collections.abc import Sequence

from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.console import log_to_console
from cl_sweep.files import read_note
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster
from cl_sweep.sweep.first_tasks import FirstTask
from cl_sweep.sweep.workers import Place, run_on_workers, share_of_cores
from cl_sweep.train.execute import execute, execute_first_task
from cl_sweep.train.signals import StopRequest, stop_on_signals

log = logging.getLogger(__name__)

RETRY_SECONDS = (0, 3, 10, 20)


def run_job(runs: Sequence[PlannedRun]) -> None:
    """Leaves by SystemExit unless every run finished, so that SLURM does not record it as COMPLETED."""
    log_to_console()
    launcher = runs[0].settings.launcher
    # These handlers replace submitit's, which ignore TERM and requeue three times at most.
    with stop_on_signals() as stop:
        if launcher.runs_per_gpu == 1:
            log.info("%s", runs[0].name)
            own, outcomes = runs, [execute(runs[0], stop, in_job=True)]
        else:
            own = list(filter(_is_left_to_do, runs)) if restarts() else runs
            outcomes = run_on_workers(own, _places(launcher), stop)
        stopped = [run for run, outcome in zip(own, outcomes, strict=True) if outcome.state == "interrupted"]
        if stopped and stop:
            # The controller is busiest just when many jobs reach their limit together.
            for pause in RETRY_SECONDS:
                time.sleep(pause)
                try:
                    _requeue_if_due(stopped, any(outcome.progressed for outcome in outcomes), stop)
                    break
                except cluster.ClusterError as error:
                    log.warning("%s", error)
            raise SystemExit(stop.exit_code)
    if not all(run.folder.is_finished for run in runs):
        raise SystemExit(1)


def first_task_job(first_tasks: Sequence[FirstTask]) -> None:
    log_to_console()
    launcher = first_tasks[0].runs[0].settings.launcher
    with stop_on_signals() as stop:
        if launcher.runs_per_gpu == 1:
            log.info("%s", first_tasks[0].name)
            outcomes = [execute_first_task(first_tasks[0].runs[0], stop)]
        else:
            outcomes = run_on_workers(first_tasks, _places(launcher), stop)
        if any(outcome.state != "finished" for outcome in outcomes):
            raise SystemExit(stop.exit_code if stop else 1)


def own_job_id() -> str:
    env = os.environ
    in_array = "SLURM_ARRAY_JOB_ID" in env
    return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"]


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _places(launcher: LauncherSettings) -> list[Place]:
    # However few runs this job has, since another thread count would round differently on a CPU.
    threads = share_of_cores(launcher.runs_per_gpu, int(os.environ.get("SLURM_CPUS_PER_TASK", 0)))
    return [Place(f"place {at + 1}", threads=threads, in_job=True) for at in range(launcher.runs_per_gpu)]


def _is_left_to_do(run: PlannedRun) -> bool:
    """After a requeue. A run that failed stays failed, and may have been handed to another job since."""
    folder = run.folder
    return not (folder.is_finished or folder.has_failed) and read_note(folder.job_path).get("id") == own_job_id()


def _requeue_if_due(stopped: Sequence[PlannedRun], progressed: bool, stop: StopRequest) -> None:
    job_id = own_job_id()
    job = cluster.job(job_id)
    if job is None or job.restarts > restarts():
        return  # SLURM, or somebody, has requeued it already
    # A cancelled job gets the same TERM as a pre-empted one; only SLURM can tell them apart.
    out_of_time = job.reason == "TimeLimit" or (signal.SIGUSR2 in stop.signals and job.state == "RUNNING")
    if not (job.preempted or out_of_time):
        return
    limit = stopped[0].settings.launcher.max_requeues
    if not job.preempted and limit is not None and job.restarts >= limit:
        log.warning("The job is not requeued, as launcher.max_requeues=%d. The same command goes on.", limit)
        return

    idle_markers = [run.folder.path / f".idle-{job_id}" for run in stopped]
    is_idle = not (progressed or job.preempted)
    if is_idle and all(marker.exists() for marker in idle_markers):
        cause = "Twice in a row, the time limit came before any work was done. Raise launcher.minutes."
        log.error("%s", cause)
        for run in stopped:
            run.folder.write_state("failed", cause)
        return
    log.info("Requeueing job %s", job_id)
    for marker in idle_markers:
        if is_idle:
            marker.touch()
        elif progressed:
            marker.unlink(missing_ok=True)
    try:
        cluster.requeue(job_id)
    except cluster.ClusterError:
        for marker in idle_markers:  # or the next try would count this allocation twice
            marker.unlink(missing_ok=True)
        raise
