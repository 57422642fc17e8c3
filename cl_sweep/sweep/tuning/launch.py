"""A tuning from its trials to its final runs: done here, submitted, or listed. Returns the program's exit code."""

import logging
from collections.abc import Sequence
from pathlib import Path

from cl_sweep.console import counted
from cl_sweep.data.streams import Sources
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import launch
from cl_sweep.sweep.dry_run import list_runs
from cl_sweep.sweep.plan import fetch_data, with_distinct_data, with_references
from cl_sweep.sweep.status import status_lines, statuses
from cl_sweep.sweep.swept import titles
from cl_sweep.sweep.tuning.contests import Contest
from cl_sweep.sweep.tuning.ranking import Ranking, has_diverged
from cl_sweep.sweep.tuning.winners import announce, show

log = logging.getLogger(__name__)

FEW_ROWS_LEFT = 2 / 3


def tune(contests: Sequence[Contest], on_slurm: bool, config_dirs: Sequence[Path]) -> int:
    asked_for = [run for contest in contests for run in contest.trials]
    trials = with_references(asked_for)
    finals = with_references([run for contest in contests for run in contest.finals])
    settings = finals[0].settings
    for contest in contests:
        first = contest.candidates[0]
        log.info(
            "%s: %s on the holdout, and then %s on %s.",
            contest.name,
            counted(len(contest.trials), "run"),
            counted(len(first.finals), "run"),
            first.finals[0].settings.eval.split,
        )
    to_try = [run for run in trials if not has_diverged(run)]
    if settings.dry_run:
        return _list(contests, to_try, on_slurm, config_dirs)
    fetch_data([run for run in (*to_try, *finals) if not run.folder.is_finished])
    _warn_of_a_large_holdout([run for run in to_try if not run.folder.is_finished], settings.data.holdout)
    launch.update_names(trials, [run.settings.method for run in asked_for])

    if on_slurm:
        is_under_way = _submit(contests, to_try, [*trials, *finals], config_dirs)
        if is_under_way:
            return 0
    elif exit_code := launch.run_pending(to_try):
        return exit_code
    return _run_the_winners(contests, trials, on_slurm, config_dirs)


def _submit(
    contests: Sequence[Contest], trials: Sequence[PlannedRun], runs: Sequence[PlannedRun], config_dirs: Sequence[Path]
) -> bool:
    """True if it leaves jobs behind that will choose winners."""
    from cl_sweep.sweep.slurm import Submitter, follow
    from cl_sweep.sweep.tuning.chooser import TITLE, Chooser, folder_for, keep_one_queued

    if not any(contest.trials for contest in contests):
        return False
    rankings, settings = list(map(Ranking, contests)), runs[-1].settings
    open_contests = [ranking.contest for ranking in rankings if ranking.contest.trials and ranking.unfinished]
    submitter = Submitter(runs, config_dirs)
    chooser = Chooser(open_contests, submitter, folder_for(contests))
    if open_contests:
        submitter.check_jobs_can_wait()
    with launch.submitting(settings):
        submitted = launch.submit_pending(trials, lambda pending: submitter)
        keep_one_queued(chooser, has_new_jobs=bool(submitted))
        if open_contests and (decided := [ranking for ranking in rankings if ranking.winner]):
            launch.submit_pending(announce(decided), lambda pending: submitter)
    if not open_contests:
        return False
    if settings.launcher.wait:
        log.info("Waiting. Ctrl-C ends the wait, and leaves the jobs running.")
        follow(titles(trials) | {chooser.folder: f"the job that {TITLE}"})
        return False
    log.info("To see where things stand: python -m cl_sweep status %s", launch.as_argument(settings.output_dir))
    log.info("The rankings will be in %s; the same command shows them too.", settings.study_dir / "tuning")
    return True


def _run_the_winners(
    contests: Sequence[Contest], trials: Sequence[PlannedRun], on_slurm: bool, config_dirs: Sequence[Path]
) -> int:
    rankings = list(map(Ranking, contests))
    finals = announce(rankings)
    exit_code = launch.start(finals, on_slurm, config_dirs) if finals else 0
    found = statuses([run.folder for run in trials if not (run.folder.is_finished or has_diverged(run))])
    for line in status_lines(found, trials)[:-1]:
        log.info("%s", line)
    undecided = [ranking for ranking in rankings if not ranking.winner]
    for ranking in undecided:
        log.error("%s", ranking.why_undecided())
    return exit_code or int(bool(undecided))


def _list(
    contests: Sequence[Contest], trials: Sequence[PlannedRun], on_slurm: bool, config_dirs: Sequence[Path]
) -> int:
    rankings = list(map(Ranking, contests))
    if decided := [ranking for ranking in rankings if ranking.winner]:
        show(decided)
    if len(decided) < len(rankings):
        log.info("Until a method has a winner, its first setting stands in for it below.")
    finals = [run for ranking in rankings for run in (ranking.winner or ranking.contest.candidates[0]).finals]
    return list_runs([*trials, *with_references(finals)], on_slurm, config_dirs)


def _warn_of_a_large_holdout(trials: Sequence[PlannedRun], final_holdout: int) -> None:
    """The best learning rate for a few steps is not that for many."""
    shrunk = {}
    for run in with_distinct_data(trials):
        for task in Sources().load(run.settings, run.checksums):
            available = task.train_rows - final_holdout
            in_full = min(available, run.settings.train.limit or available)
            if len(task.train) < FEW_ROWS_LEFT * in_full:
                shrunk[task.name] = f"{task.name} ({len(task.train)} of {in_full})"
    if shrunk:
        log.warning(
            "The holdout leaves few rows to train on in %s. --holdout sets its size.", ", ".join(shrunk.values())
        )
