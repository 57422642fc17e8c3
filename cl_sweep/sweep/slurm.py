"""Runs as SLURM jobs: submitting them in the order in which they depend on each other, and what each job does."""

import logging
import os
import signal
import time
from collections.abc import Sequence

from cl_sweep.console import log_to_console
from cl_sweep.files import read_note
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster
from cl_sweep.sweep.sbatch import Sbatch
from cl_sweep.sweep.workers import Place, Work, run_on_workers, share_of_cores, shared_first_tasks
from cl_sweep.train.signals import StopRequest, stop_on_signals

log = logging.getLogger(__name__)

RETRY_SECONDS = (0, 3, 10, 20)


def submit(sbatch: Sbatch, works: Sequence[Work], queued_references: Sequence[str] = ()) -> None:
    """Each array waits for the one before it, which keeps the throttle whole and references ahead of controls."""
    if sbatch.launcher.runs_per_gpu > 1:  # a job holds its GPU until its longest run ends, so like goes with like
        works = sorted(works, key=lambda work: (work.run.settings.model.path, work.run.settings.stream.name))
    first_tasks = shared_first_tasks(works) if sbatch.can_wait else []
    after: list[str] = []
    for array in arrays(sbatch, first_tasks) + arrays(sbatch, [work for work in works if not work.run.reference]):
        after = [_submit_array(sbatch, array, after)]
    after += queued_references
    for array in arrays(sbatch, [work for work in works if work.run.reference]):
        after = [_submit_array(sbatch, array, after)]


def arrays(sbatch: Sbatch, works: Sequence[Work]) -> list[list[Sequence[Work]]]:
    """Arrays of jobs, each job with its work."""
    size, limit = sbatch.launcher.runs_per_gpu, sbatch.launcher.array_limit or cluster.array_limit(sbatch.clusters)
    jobs = [works[start : start + size] for start in range(0, len(works), size)]
    return [jobs[start : start + limit] for start in range(0, len(jobs), limit)]


def _submit_array(sbatch: Sbatch, array: Sequence[Sequence[Work]], after: Sequence[str]) -> str:
    for run in (work.run for together in array for work in together if not work.first_task_of):
        run.write_config()
        # Or an old failure would be taken for this job's, and an old job that is requeued would take the run back.
        run.folder.write_state("submitted", "")
        run.folder.job_path.unlink(missing_ok=True)
    jobs = sbatch.submit(run_job, array, after)
    for job, together in zip(jobs, array, strict=True):
        for work in together:
            log.info("job %s  %s", job.job_id, work.title)
            if not work.first_task_of:
                sbatch.record(work.run.folder, job)
    return jobs[0].job_id.partition("_")[0]


def run_job(works: Sequence[Work]) -> None:
    """Leaves by SystemExit unless all its work finished, so that SLURM does not record it as COMPLETED."""
    log_to_console()
    size = works[0].run.settings.launcher.runs_per_gpu
    own = [work for work in works if size == 1 or not restarts() or _is_left_to_do(work)]
    # These handlers replace submitit's, which ignore TERM and requeue three times at most.
    with stop_on_signals() as stop:
        if size == 1:
            outcomes = [own[0].do(stop, in_job=True)]
        else:
            threads = share_of_cores(size, int(os.environ.get("SLURM_CPUS_PER_TASK", 0)))
            places = [Place(f"place {at + 1}", threads, in_job=True) for at in range(size)]
            outcomes = run_on_workers(own, places, stop)
        stopped = [work.run for work, outcome in zip(own, outcomes, strict=True) if outcome.state == "interrupted"]
        # A first task has no checkpoint, and its runs can do without it.
        for pause in RETRY_SECONDS if stop and stopped and not works[0].first_task_of else ():
            time.sleep(pause)  # the controller is busiest just when many jobs reach their limit together
            try:
                _requeue_if_due(stopped, any(outcome.progressed for outcome in outcomes), stop)
                break
            except cluster.ClusterError as error:
                log.warning("%s", error)
    if any(outcome.state != "finished" for outcome in outcomes) or any(work.run.folder.has_failed for work in works):
        raise SystemExit(stop.exit_code if stop else 1)


def own_job_id() -> str:
    env = os.environ
    in_array = "SLURM_ARRAY_JOB_ID" in env
    return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"]


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _is_left_to_do(work: Work) -> bool:
    """After a requeue. A run that failed stays failed, and may have been handed to another job since."""
    folder = work.run.folder
    is_own = read_note(folder.job_path).get("id") == own_job_id()
    return bool(work.first_task_of) or (is_own and not (folder.is_finished or folder.has_failed))


def _requeue_if_due(stopped: Sequence[PlannedRun], progressed: bool, stop: StopRequest) -> None:
    job_id, limit = own_job_id(), stopped[0].settings.launcher.max_requeues
    job = cluster.jobs(f"--jobs={job_id}").get(job_id)
    if job is None or job.restarts > restarts():
        return  # SLURM, or somebody, has requeued it already
    # A cancelled job gets the same TERM as a pre-empted one; only SLURM can tell them apart.
    if not job.preempted:
        if not (job.reason == "TimeLimit" or (signal.SIGUSR2 in stop.signals and job.state == "RUNNING")):
            return
        if limit is not None and job.restarts >= limit:
            log.warning("The job is not requeued, as launcher.max_requeues=%d. The same command goes on.", limit)
            return
        if not progressed:
            before, now = (stopped[0].folder.path / f".idle-{job_id}-{job.restarts - ago}" for ago in (1, 0))
            if before.exists():
                cause = "Twice in a row, the time limit came before any work was done. Raise launcher.minutes."
                for run in stopped:
                    run.folder.write_state("failed", cause)
                return
            now.touch()
    log.info("Requeueing job %s", job_id)
    cluster.ask("scontrol", "requeue", job_id)
