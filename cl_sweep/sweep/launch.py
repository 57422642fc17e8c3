"""From a grid to its runs being done, submitted or listed. Returns the program's exit code."""

import logging
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cl_sweep.config.method import MethodSettings
from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.data.audit import stream_warnings, task_warnings
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError
from cl_sweep.store.locks import exclusive
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster
from cl_sweep.sweep.dry_run import list_runs
from cl_sweep.sweep.grid import Grid
from cl_sweep.sweep.local import run_locally
from cl_sweep.sweep.plan import fetch_data, plan_runs
from cl_sweep.sweep.status import Status, status_lines, statuses, tally
from cl_sweep.sweep.swept import titles
from cl_sweep.train.signals import stop_on_signals

if TYPE_CHECKING:
    from cl_sweep.sweep.slurm import Submitter

log = logging.getLogger(__name__)

SUBMIT_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Sweep:
    grid: Grid
    runs: list[PlannedRun]
    on_slurm: bool


def prepare(grid: Grid) -> Sweep:
    on_slurm = goes_to_slurm(grid)
    return Sweep(grid, plan_runs(grid.points, download=not grid.points[0].settings.dry_run), on_slurm)


def launch(sweep: Sweep, config_dirs: Sequence[Path]) -> int:
    runs = sweep.runs
    if runs[0].settings.dry_run:
        return list_runs(runs, sweep.on_slurm, config_dirs)
    fetch_data([run for run in runs if not run.folder.is_finished])
    update_names(runs, [point.settings.method for point in sweep.grid.points])
    update_warnings(runs)
    return start(runs, sweep.on_slurm, config_dirs, sweep.grid.is_sweep)


def start(runs: Sequence[PlannedRun], on_slurm: bool, config_dirs: Sequence[Path], is_sweep: bool = True) -> int:
    return _submit(runs, config_dirs) if on_slurm else _run_here(runs, is_sweep)


def update_names(runs: Sequence[PlannedRun], asked_for: Iterable[MethodSettings]) -> None:
    """Tags and labels reach finished runs too. A run that is only a control's reference keeps its label."""
    methods, renamed = set(map(repr, asked_for)), []
    for run in runs:
        with suppress(OSError):  # a finished study may be read-only
            run.keep_plugins()
        with suppress(UserError):  # a damaged result, which its status reports
            run.folder.add_tags(run.tags)
            if repr(run.settings.method) in methods and (old := run.folder.relabel(run.label)):
                renamed.append((old, run.label))
    for (old, new), count in Counter(renamed).items():
        log.info("The label of %s is now '%s', and was '%s'.", counted(count, "finished run"), new, old)


def update_warnings(runs: Sequence[PlannedRun]) -> None:
    """The user's folder, or what we warn of, may have changed since a run finished."""
    found: dict[str, list[str]] = {}
    new: dict[str, None] = {}
    for run in runs:
        settings = run.settings
        if settings.stream.source == "files" and run.folder.is_finished:
            key = repr((sorted(run.checksums), settings.stream, settings.data, settings.eval, settings.train.limit))
            if key not in found:
                tasks = Sources().load(settings, run.checksums)
                found[key] = stream_warnings(settings) + [
                    w for task in tasks for w in task_warnings(task, None, settings)
                ]
            with suppress(UserError):  # a damaged result, which its status reports
                new |= dict.fromkeys(run.folder.add_warnings(found[key]))
    for warning in new:
        log.warning("%s", warning)


def goes_to_slurm(grid: Grid) -> bool:
    if len({(repr(point.settings.launcher), point.settings.dry_run) for point in grid.points}) > 1:
        raise UserError("A sweep has one launcher and one dry_run. Start a sweep for each value.")
    settings = grid.points[0].settings
    if settings.launcher.kind == "slurm":
        if not (settings.dry_run or cluster.answers()):
            raise UserError("No SLURM cluster answers `scontrol ping` here. Go to a login node, or use launcher=local.")
        return True
    return settings.launcher.kind == "auto" and grid.is_sweep and cluster.answers()


def _run_here(runs: Sequence[PlannedRun], is_sweep: bool) -> int:
    if not is_sweep and (status := _statuses(runs)[-1]).is_active:
        raise UserError(f"{runs[-1].name} is already {status.state}: {status.detail}.\nLet it finish, or stop it.")
    is_the_only_one = len(runs) == 1 and _statuses(runs)[0].needs_start
    if exit_code := run_pending(runs, is_sweep):
        return exit_code
    if is_the_only_one and not runs[0].folder.is_finished:
        return 1  # it has just said why
    return _conclude(runs)


def run_pending(runs: Sequence[PlannedRun], is_sweep: bool = True) -> int:
    """On this machine. Returns the exit code of a stop that left some undone, or else 0."""
    pending = _pending(runs, _statuses(runs), can_wait_for_jobs=False)
    if not pending:
        return 0
    if is_sweep:
        log.info("Running %s on this machine.", counted(len(pending), "run"))
    for run in pending:
        run.write_config()  # so that `status` knows of the runs that are still to come
    with stop_on_signals() as stop:
        run_locally(pending, stop, titles(runs))
    return stop.exit_code if stop and not all(run.folder.is_finished for run in pending) else 0


def submitting(settings: RunSettings) -> AbstractContextManager[None]:
    """Two submissions at once would both find the same runs unsent."""
    return exclusive(settings.output_dir / ".submit.lock", SUBMIT_PATIENCE_SECONDS, "Another submission is under way.")


def submit_pending(
    runs: Sequence[PlannedRun], submitter_for: Callable[[Sequence[PlannedRun]], "Submitter"]
) -> list[PlannedRun]:
    """Returns those that it has submitted."""
    found = _statuses(runs)
    if pending := _pending(runs, found, can_wait_for_jobs=True):
        references = {run.reference.folder for run in pending if run.reference}
        log.info("Submitting %s to SLURM.", counted(len(pending), "run"))
        queued = [status.job_id for status in found if status.job_id and status.folder in references]
        submitter_for(pending).submit(pending, queued)
    return pending


def _submit(runs: Sequence[PlannedRun], config_dirs: Sequence[Path]) -> int:
    from cl_sweep.sweep.slurm import Submitter, follow

    settings = runs[0].settings
    with submitting(settings):
        submit_pending(runs, lambda pending: Submitter(pending, config_dirs))
    if not settings.launcher.wait:
        log.info("To see where things stand: python -m cl_sweep status %s", _where(runs))
        return 0
    log.info("Waiting. Ctrl-C ends the wait, and leaves the jobs running.")
    follow(titles(runs))
    return _conclude(runs)


def _statuses(runs: Sequence[PlannedRun]) -> list[Status]:
    return statuses([run.folder for run in runs])


def _pending(runs: Sequence[PlannedRun], found: Sequence[Status], can_wait_for_jobs: bool) -> list[PlannedRun]:
    if skipped := [status for status in found if not status.needs_start]:
        log.info("Skipping %s.", tally(skipped))
    for status in skipped:
        if status.state == "finished" and status.folder.checkpoint_paths():
            status.folder.tidy()  # it was killed just after writing its result
    elsewhere = {status.folder for status in found if status.is_active and not (can_wait_for_jobs and status.job_id)}
    pending = []
    for run, status in zip(runs, found, strict=True):
        if status.needs_start and run.reference and run.reference.folder in elsewhere:
            log.warning("%s is held back, as its reference is under way elsewhere. Start it again later.", run.name)
        elif status.needs_start:
            pending.append(run)
    return pending


def _conclude(runs: Sequence[PlannedRun]) -> int:
    found = _statuses(runs)
    log.info("")
    for line in status_lines(found, runs):
        log.info("%s", line)
    if any(status.state == "finished" for status in found):
        log.info("For the tables: python -m cl_sweep tables %s", _where(runs))
    return int(any(status.state != "finished" and not status.is_active for status in found))


def _where(runs: Sequence[PlannedRun]) -> str:
    return " ".join(map(as_argument, dict.fromkeys(run.settings.study_dir for run in runs)))


def as_argument(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
