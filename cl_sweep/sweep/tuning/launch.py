"""A tuning is a sweep for its grids, for each extension, and for its winners. On SLURM, a short job starts the next."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_sweep.console import counted, log_to_console
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError
from cl_sweep.files import read_note
from cl_sweep.store.differences import titles
from cl_sweep.store.folder import RunFolder, find_runs
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster, launch
from cl_sweep.sweep.plan import fetch_data, with_distinct_data, with_references
from cl_sweep.sweep.sbatch import Sbatch
from cl_sweep.sweep.status import CHOOSER_PREFIX, choosers, follow, status_lines, statuses
from cl_sweep.sweep.tuning.contests import Candidate, Contest, fill
from cl_sweep.sweep.tuning.ranking import Ranking, has_diverged, setting_of

log = logging.getLogger(__name__)

CHOOSER = "chooses the winners, and submits their runs or a wider grid"


def tune(contests: Sequence[Contest], on_slurm: bool, config_dirs: Sequence[Path]) -> int:
    """Returns the program's exit code."""
    candidates = [candidate for contest in contests for candidate in contest.candidates]
    trials = _trials(candidates)
    runs = [*trials, *with_references([run for candidate in candidates for run in candidate.finals])]
    settings, sbatch = runs[-1].settings, Sbatch(runs, config_dirs) if on_slurm else None
    if settings.dry_run:
        while more := _extend(contests):  # as far as earlier results lead
            trials += more
        log.info("Until a method has a winner, its first setting stands in for it below, and its grid may yet grow.")
        chosen = [(len(it.candidates) > 1 and Ranking(it).winner) or it.candidates[0] for it in contests]
        return launch.list_runs(with_references([*trials, *(run for one in chosen for run in one.finals)]), sbatch)
    fetch_data([run for run in runs if not run.folder.is_finished])
    _warn_of_a_large_holdout([run for run in trials if not run.folder.is_finished], settings.data.holdout)

    command = digest(sorted(run.hash for candidate in candidates for run in candidate.trials + candidate.finals))
    chooser = RunFolder(runs[0].settings.study_dir / f"{CHOOSER_PREFIX}{command}")
    latest = trials
    while latest:
        if exit_code := launch.start(latest, sbatch, more_follow=True):
            return exit_code
        if sbatch and Chooser(contests, latest, sbatch, chooser).replace():
            if not settings.launcher.wait:
                log.info("The rankings will be in %s; the same command shows them too.", settings.study_dir / "tuning")
                return launch.conclude(runs, sbatch)
            follow(titles(latest) | {chooser: f"the job that {CHOOSER}"})
        trials = with_references([*trials, *(latest := _extend(contests))])
    finals, problems = _winners(contests)
    exit_code = (launch.start(finals, sbatch) or launch.conclude(finals, sbatch)) if finals else 0
    if unfinished := [run.folder for run in trials if not (run.folder.is_finished or has_diverged(run))]:
        log.info("Of the grid:\n%s", "\n".join(status_lines(statuses(unfinished), trials)))
    for problem in problems:
        log.error("%s", problem)
    return exit_code or int(bool(problems))


def _trials(candidates: Sequence[Candidate]) -> list[PlannedRun]:
    asked_for = [run for candidate in candidates for run in candidate.trials]
    trials = [run for run in with_references(asked_for) if not has_diverged(run)]
    if trials and not trials[0].settings.dry_run:
        launch.update_finished(trials, [run.settings for run in asked_for])
    return trials


def _extend(contests: Sequence[Contest]) -> list[PlannedRun]:
    """Extends every grid whose winner lies at an edge. Returns the new trials."""
    sizes = [len(contest.candidates) for contest in contests]
    winners = [(contest, Ranking(contest).winner) for contest in contests if contest.ranked]
    fill([slot for contest, winner in winners if winner for slot in contest.extend(winner)], download=False)
    return _trials([one for contest, size in zip(contests, sizes, strict=True) for one in contest.candidates[size:]])


def _winners(contests: Sequence[Contest]) -> tuple[list[PlannedRun], list[str]]:
    """Shows and keeps the rankings. Returns the winners' runs, and why the other contests have no winner."""
    finals, problems = [], []
    for contest in contests:
        if len(contest.candidates) == 1:
            log.warning("%s has one setting, and runs untuned. Type a grid, or leave train.lr out.", contest.name)
            finals += contest.candidates[0].finals
            continue
        ranking = Ranking(contest)
        log.info("\n%s\n", "\n".join(ranking.lines()))
        if ranking.winner:
            ranking.keep()
            finals += ranking.winner.finals
        elif ranking.is_open:
            problems.append(f"{contest.name} has no winner yet, as runs are unfinished. The same command goes on.")
        else:
            problems.append(f"{contest.name} has no winner, as every setting failed or diverged. Try a lower train.lr.")
    runs = with_references(finals)
    launch.update_finished(runs, [run.settings for run in finals])
    _warn_of_other_settings(runs)
    return runs, problems


@dataclass(frozen=True)
class Chooser:
    """The job that ranks the trials and submits what follows. Its folder is like a run's, for `status`."""

    contests: Sequence[Contest]
    trials: Sequence[PlannedRun]
    sbatch: Sbatch  # with the code as it was when the trials were submitted
    folder: RunFolder

    def replace(self) -> bool:
        """One that the same command queued earlier would not wait for the jobs that are new."""
        with launch.submitting(self.trials[0].settings):
            for status in choosers([self.folder.path.parent]):
                if status.folder == self.folder and status.job_id:
                    cluster.ask("scancel", status.job_id, clusters=self.sbatch.clusters, check=False)
                if status.folder == self.folder or not status.is_active:
                    shutil.rmtree(status.folder.path, ignore_errors=True)
            return self.queue()

    def queue(self) -> bool:
        """To start when the trials' jobs have ended. False if they have none."""
        found = statuses([run.folder for run in self.trials])
        if arrays := sorted({status.job_id.partition("_")[0] for status in found if status.job_id}):
            [job] = self.sbatch.short().submit(Chooser.choose, [self], after=arrays)
            self.sbatch.record(self.folder, job)
            log.info("job %s  %s", job.job_id, CHOOSER)
        return bool(arrays)

    def choose(self) -> None:
        log_to_console()
        with launch.submitting(self.trials[0].settings):
            # SLURM may let this job start in the moment between a trial's pre-emption and its requeueing.
            if self.queue():
                return
            while trials := _extend(self.contests):  # which an earlier command may have run already
                launch.submit_pending(trials, self.sbatch)
                if Chooser(self.contests, trials, self.sbatch, self.folder).queue():
                    return
            finals, problems = _winners(self.contests)
            launch.submit_pending(finals, self.sbatch)
            if problems:
                raise UserError(" ".join(problems))  # `status` shows the last line of the job's log
            shutil.rmtree(self.folder.path, ignore_errors=True)


def _warn_of_a_large_holdout(trials: Sequence[PlannedRun], final_holdout: int) -> None:
    """The best learning rate for a few steps is not that for many."""
    for run in with_distinct_data(trials):
        for task in Sources().load(run.settings, run.checksums):
            in_full = min(task.train_rows - final_holdout, run.settings.train.limit or task.train_rows)
            if len(task.train) < 2 / 3 * in_full:
                left = f"{len(task.train)} of {in_full}"
                log.warning("The holdout leaves few rows to train on in %s (%s). Lower --holdout.", task.name, left)


def _warn_of_other_settings(runs: Sequence[PlannedRun]) -> None:
    """A wider grid may have another winner. The tables would then show both, and invite a choice by the test score."""
    chosen, adapters = {_training(run.identity) for run in runs}, {run.identity.get("adapter") for run in runs}
    tuned = {(run.settings.method.name, run.settings.schedule.name, *setting_of(run)) for run in runs}
    for study in dict.fromkeys(run.settings.study_dir for run in runs):
        others = []
        for folder in find_runs(study):
            result = read_note(folder.result_path)
            is_rival = tuple(map(result.get, ("method", "added_schedule", "stream", "model", "recipe"))) in tuned
            is_rival = is_rival and result["identity"].get("adapter") in adapters
            if is_rival and _training(result["identity"]) not in chosen:
                others.append(folder.path.name)
        if others:
            found = f"{study} also holds {counted(len(others), 'run')} of these methods with other settings"
            log.warning("%s. Move them out if an earlier grid chose them: %s", found, " ".join(others))


def _training(identity: dict[str, Any]) -> str:
    # The epochs of a stream's tasks may be its own.
    train = {key: value for key, value in identity["train"].items() if not isinstance(value, dict)}
    return digest([identity["method"], identity["lora"], train])
