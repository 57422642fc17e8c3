"""Submitting runs to SLURM in the order that they depend on each other, and following them."""

import getpass
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from submitit import Job

from cl_sweep.errors import UserError
from cl_sweep.files import read_note, write_json
from cl_sweep.store.folder import FORMAT_VERSION, RunFolder, slug
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster
from cl_sweep.sweep.arrays import Arrays, array_id
from cl_sweep.sweep.first_tasks import FirstTask, shared_first_tasks
from cl_sweep.sweep.job import first_task_job, run_job
from cl_sweep.sweep.sbatch import Options
from cl_sweep.sweep.status import statuses, tally
from cl_sweep.sweep.swept import titles

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_SECONDS = (1, 30)  # at first, and at most


class Submitter:
    """Freezes the code for `runs`, and then submits any of them. It can be handed to a job, which submits later."""

    def __init__(self, runs: Sequence[PlannedRun], config_dirs: Sequence[Path]) -> None:
        settings = runs[0].settings
        self.arrays = Arrays(runs, config_dirs, settings.launcher, f"cl_sweep-{slug(settings.study)}")
        self.limit = self.arrays.limit()
        self.runs_per_job = settings.launcher.runs_per_gpu
        _warn_of_idle_resources(self.arrays.options, self.runs_per_job)

    def script(self, runs: Sequence[PlannedRun]) -> str:
        return self.arrays.script(len(self._in_arrays(runs)[0]))

    def submit(self, runs: Sequence[PlannedRun], queued_references: Sequence[str] = ()) -> None:
        """Each array waits for the one before it, which keeps the throttle whole and references ahead of controls."""
        names = titles(runs)
        if self.runs_per_job > 1:  # a job holds its GPU until its longest run ends, so like goes with like
            runs = sorted(runs, key=lambda run: (run.settings.model.path, run.settings.stream.name))
        plain = self._in_arrays([run for run in runs if not run.reference])
        matched = self._in_arrays([run for run in runs if run.reference])
        if len(plain + matched) > 1 or queued_references:
            self.check_jobs_can_wait()
        ahead: list[str] = []
        after: list[str] = []
        try:
            for first_tasks in self._in_arrays(shared_first_tasks(runs) if self.arrays.can_chain else []):
                ahead.append(self._submit_first_tasks(first_tasks, ahead[-1:]))
            for array in plain:
                after = [self._submit_runs(array, after or ahead[-1:], names)]
        except UserError:
            if not after:  # no run waits for them
                for job_id in ahead:
                    cluster.cancel(job_id, self.arrays.clusters)
            raise
        after = [*(after or ahead[-1:]), *dict.fromkeys(queued_references)]
        for array in matched:
            after = [self._submit_runs(array, after, names)]

    def check_jobs_can_wait(self) -> None:
        if not self.arrays.can_chain:
            raise UserError(
                f"Some of these jobs wait for others, which needs one cluster, not {self.arrays.clusters}. "
                "Name one with launcher.sbatch.clusters=NAME."
            )

    def record(self, folder: RunFolder, job: Job[None]) -> None:
        """So that `status` finds the job."""
        note = {"format_version": FORMAT_VERSION, "user": getpass.getuser(), "clusters": self.arrays.clusters}
        write_json(
            folder.job_path, note | {"id": job.job_id, "log": str(job.paths.stdout), "runs_per_gpu": self.runs_per_job}
        )

    def _in_arrays(self, items: Sequence[T]) -> list[Sequence[Sequence[T]]]:
        """Arrays of jobs, each with its items."""
        return _in_pieces(_in_pieces(items, self.runs_per_job), self.limit)

    def _submit_first_tasks(self, array: Sequence[Sequence[FirstTask]], after: list[str]) -> str:
        jobs = self.arrays.submit(first_task_job, array, after)
        for first_tasks, job in zip(array, jobs, strict=True):
            for first_task in first_tasks:
                log.info("job %s  %s", job.job_id, first_task.name)
        return array_id(jobs[0].job_id)

    def _submit_runs(self, array: Sequence[Sequence[PlannedRun]], after: list[str], names: dict[RunFolder, str]) -> str:
        runs = [run for together in array for run in together]
        for run in runs:
            run.write_config()
        notes = [path for run in runs for path in (run.folder.state_path, run.folder.job_path)]
        earlier_notes = {path: read_note(path) for path in notes}
        # Or an old failure would be taken for this job's, and an old job that is requeued would take the run back.
        for path in (*notes, *(run.folder.disk_full_path for run in runs)):
            path.unlink(missing_ok=True)
        try:
            jobs = self.arrays.submit(run_job, array, after)
        except UserError:
            for path, note in earlier_notes.items():
                if note:
                    write_json(path, note)
            raise
        placed = [(run, job) for together, job in zip(array, jobs, strict=True) for run in together]
        for run, job in placed:
            self.record(run.folder, job)
        for run, job in placed:
            log.info("job %s  %s", job.job_id, names[run.folder])
        return array_id(jobs[0].job_id)


def _in_pieces(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _warn_of_idle_resources(options: Options, runs_per_job: int) -> None:
    cpus, gpus = str(options.get("cpus-per-task")), str(options.get("gpus-per-node")).rpartition(":")[2]
    if cpus.isdigit() and int(cpus) < runs_per_job:
        log.warning("The %d runs of a job share launcher.cpus=%s, and each needs a core. Raise it.", runs_per_job, cpus)
    if runs_per_job > 1 and gpus.isdigit() and int(gpus) > 1:
        log.warning("The runs of a job share one GPU, so the others of launcher.gpus=%s stay idle.", gpus)


def follow(names: dict[RunFolder, str]) -> None:
    """Reports each change until no run is queued or running."""
    shown: dict[Path, tuple[str, str]] = {}
    pause: float = POLL_SECONDS[0]
    while True:
        found = statuses(list(names))
        # A running run's line is repeated for each new task, not for each step.
        now = {status.folder.path: (status.state, status.detail.partition(",")[0]) for status in found}
        for status in found:
            # The job that chooses the winners of `tune` removes its folder when it is done.
            if shown and shown[status.folder.path] != now[status.folder.path] and status.folder.path.is_dir():
                log.info("%s  %s  %s", status.state, names[status.folder], status.detail)
        if not any(status.is_active for status in found):
            return
        if [state for state, _ in shown.values()] != [state for state, _ in now.values()]:
            log.info("%s", tally(found))
        shown = now
        time.sleep(pause)
        pause = min(pause * 1.05, POLL_SECONDS[1])
