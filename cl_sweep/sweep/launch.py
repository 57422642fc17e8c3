"""From a grid to its runs being done, submitted or listed. What returns a number returns the program's exit code."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cl_sweep.compose.grid import Grid
from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.data.audit import stream_warnings
from cl_sweep.errors import UserError
from cl_sweep.store.differences import titles
from cl_sweep.store.locks import exclusive
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster, slurm
from cl_sweep.sweep.estimate import estimates, log_summary
from cl_sweep.sweep.plan import fetch_data, plan_runs
from cl_sweep.sweep.sbatch import Sbatch
from cl_sweep.sweep.status import follow, status_lines, statuses, tally
from cl_sweep.sweep.workers import Work, run_here
from cl_sweep.train.signals import stop_on_signals

log = logging.getLogger(__name__)

SUBMIT_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Sweep:
    grid: Grid
    on_slurm: bool
    runs: list[PlannedRun]


def prepare(grid: Grid) -> Sweep:
    return Sweep(grid, goes_to_slurm(grid), plan_runs(grid.points, download=not grid.points[0].settings.dry_run))


def goes_to_slurm(grid: Grid) -> bool:
    if len({(repr(point.settings.launcher), point.settings.dry_run) for point in grid.points}) > 1:
        raise UserError("A sweep has one launcher and one dry_run. Start a sweep for each value.")
    settings = grid.points[0].settings
    kind = settings.launcher.kind
    if kind == "slurm" and not (settings.dry_run or cluster.answers()):
        raise UserError("No SLURM cluster answers `scontrol ping` here. Go to a login node, or use launcher=local.")
    return kind == "slurm" or (kind == "auto" and grid.is_sweep and cluster.answers())


def launch(sweep: Sweep, config_dirs: Sequence[Path]) -> int:
    runs = sweep.runs
    sbatch = Sbatch(runs, config_dirs) if sweep.on_slurm else None
    if runs[0].settings.dry_run:
        return list_runs(runs, sbatch)
    fetch_data([run for run in runs if not run.folder.is_finished])
    update_finished(runs, [point.settings for point in sweep.grid.points])
    if not (sbatch or sweep.grid.is_sweep) and (status := statuses([runs[-1].folder])[0]).is_active:
        raise UserError(f"{runs[-1].name} is already {status.state}: {status.detail}.\nLet it finish, or stop it.")
    return start(runs, sbatch) or conclude(runs, sbatch)


def start(runs: Sequence[PlannedRun], sbatch: Sbatch | None, more_follow: bool = False) -> int:
    """Submits those that need it, or does them here. Not 0 only if a signal left some undone."""
    if sbatch:
        with submitting(runs[0].settings):
            submit_pending(runs, sbatch)
    elif works := _pending(runs, can_wait_for_jobs=False)[0]:
        for work in works:
            work.run.write_config()  # so that `status` knows of the runs that are still to come
        with stop_on_signals() as stop:
            run_here(works, stop)
        if stop and (more_follow or not all(work.run.folder.is_finished for work in works)):
            return stop.exit_code
    return 0


def submitting(settings: RunSettings) -> AbstractContextManager[None]:
    """Two submissions at once would both find the same runs unsent."""
    return exclusive(settings.output_dir / ".submit.lock", SUBMIT_PATIENCE_SECONDS, "Another submission is under way.")


def submit_pending(runs: Sequence[PlannedRun], sbatch: Sbatch) -> None:
    works, queued_references = _pending(runs, can_wait_for_jobs=True)
    if works:
        log.info("Submitting %s to SLURM.", counted(len(works), "run"))
        slurm.submit(sbatch, works, queued_references)


def _pending(runs: Sequence[PlannedRun], can_wait_for_jobs: bool) -> tuple[list[Work], list[str]]:
    """What can start, and the jobs in which its references are under way."""
    found = {status.folder: status for status in statuses([run.folder for run in runs])}
    if skipped := [status for status in found.values() if not status.needs_start]:
        log.info("Skipping %s.", tally(skipped))
    names, works, jobs = titles(runs), [], set()
    for run in runs:
        status, reference = found[run.folder], run.reference and found[run.reference.folder]
        job_id = reference.job_id if reference and can_wait_for_jobs else None
        if status.needs_start and reference and reference.is_active and not job_id:
            log.warning("%s is held back, as its reference is under way elsewhere. Start it again later.", run.name)
        elif status.needs_start:
            works.append(Work(run, names[run.folder]))
            jobs.add(job_id)
        elif status.state == "finished" and run.folder.checkpoint_paths():
            run.folder.tidy()  # it was killed just after writing its result
    return works, sorted(filter(None, jobs))


def conclude(runs: Sequence[PlannedRun], sbatch: Sbatch | None) -> int:
    studies = " ".join(dict.fromkeys(shlex.quote(str(run.settings.study_dir)) for run in runs))
    if sbatch and not sbatch.launcher.wait:
        log.info("To see where things stand: python -m cl_sweep status %s", studies)
        return 0
    found = statuses([run.folder for run in runs])
    if runs[0].settings.launcher.wait and any(status.is_active for status in found):  # in a job, or another process
        follow(titles(runs))
        found = statuses([run.folder for run in runs])
    log.info("\n%s", "\n".join(status_lines(found, runs)))
    if any(status.state == "finished" for status in found):
        log.info("For the tables: python -m cl_sweep tables %s", studies)
    return int(any(status.state != "finished" and not status.is_active for status in found))


def list_runs(runs: Sequence[PlannedRun], sbatch: Sbatch | None) -> int:
    """A dry run."""
    found = statuses([run.folder for run in runs])
    pending = [run for run, status in zip(runs, found, strict=True) if status.needs_start]
    expected = estimates(runs, pending, on_slurm=bool(sbatch)) if runs[0].settings.launcher.estimate else {}
    found = [replace(one, detail=f"{expected.get(one.folder, '')}  {one.detail}".strip()) for one in found]
    log.info("%s", "\n".join(status_lines(found, runs)))
    log.info("Dry run: %s would start %s.", counted(len(pending), "run"), "on SLURM" if sbatch else "on this machine")
    if expected:
        log_summary(list(expected.values()), runs[0].settings.launcher, on_slurm=bool(sbatch))
    if sbatch and pending:
        log.info("\n%s", sbatch.script(jobs=len(slurm.arrays(sbatch, [Work(run, "") for run in pending])[0])))
    return 0


def update_finished(runs: Sequence[PlannedRun], asked_for: Sequence[RunSettings]) -> None:
    """With new tags, labels and warnings about the user's folder. A control's reference keeps its label."""
    methods, renamed, warnings = {repr([it.method, it.schedule]) for it in asked_for}, [], []
    for run in runs:
        with suppress(OSError):  # a finished study may be read-only
            run.keep_plugins()
        with suppress(UserError):  # a damaged result, which its status reports
            run.folder.add_tags(run.tags)
            if repr([run.settings.method, run.settings.schedule]) in methods and (old := run.folder.relabel(run.label)):
                renamed.append((old, run.label))
            if run.folder.is_finished and (found := stream_warnings(run.settings)):
                warnings += run.folder.add_warnings(found)
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
    for (old, new), count in Counter(renamed).items():
        log.info("The label of %s is now '%s', and was '%s'.", counted(count, "finished run"), new, old)
