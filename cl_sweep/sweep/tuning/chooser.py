"""On SLURM, a short job waits for the trials, ranks them, and submits the winners' runs."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from cl_sweep.console import log_to_console
from cl_sweep.errors import UserError, explain
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.identity import digest
from cl_sweep.sweep import cluster
from cl_sweep.sweep.arrays import array_id
from cl_sweep.sweep.launch import submit_pending, submitting
from cl_sweep.sweep.plan import with_references
from cl_sweep.sweep.slurm import Submitter
from cl_sweep.sweep.status import CHOOSER_PREFIX, choosers, statuses
from cl_sweep.sweep.tuning.contests import Contest
from cl_sweep.sweep.tuning.ranking import Ranking
from cl_sweep.sweep.tuning.winners import announce
from cl_sweep.train.execute import logging_to

log = logging.getLogger(__name__)

MINUTES = 15
TITLE = "chooses the winners, and submits their runs"


@dataclass(frozen=True)
class Chooser:
    contests: Sequence[Contest]
    submitter: Submitter  # with the code as it was when the trials were submitted
    folder: RunFolder  # for its job's id, its log and any failure, as a run has them

    def submit(self) -> bool:
        """To start when the trials' jobs have ended. False if they have none."""
        trials = with_references([run for contest in self.contests for run in contest.trials])
        jobs = [status.job_id for status in statuses([run.folder for run in trials]) if status.job_id]
        if not jobs:
            return False
        [job] = self.submitter.arrays.shortened(MINUTES).submit(choose, [self], sorted(set(map(array_id, jobs))))
        self.folder.state_path.unlink(missing_ok=True)
        self.submitter.record(self.folder, job)
        log.info("job %s  %s", job.job_id, TITLE)
        return True


def folder_for(contests: Sequence[Contest]) -> RunFolder:
    """The same for the same command."""
    runs = [run for contest in contests for one in contest.candidates for run in (*one.trials, *one.finals)]
    study = next(run for contest in contests for run in contest.trials).settings.study_dir
    return RunFolder(study / f"{CHOOSER_PREFIX}{digest(sorted(run.hash for run in runs))}")


def keep_one_queued(chooser: Chooser, has_new_jobs: bool) -> None:
    """One that an earlier start queued would not wait for the jobs that are new."""
    for status in choosers([chooser.folder.path.parent]):
        is_own = status.folder == chooser.folder
        if is_own and status.is_active and chooser.contests and not has_new_jobs:
            return
        if is_own and status.job_id:
            cluster.cancel(status.job_id, chooser.submitter.arrays.clusters)
        if is_own or not status.is_active:
            shutil.rmtree(status.folder.path, ignore_errors=True)
    chooser.submit()


def choose(chooser: Chooser) -> None:
    log_to_console()
    with submitting(chooser.contests[0].trials[0].settings):
        chooser.folder.path.mkdir(exist_ok=True)
        with logging_to(chooser.folder):
            try:
                # SLURM may let this job start in the moment between a trial's pre-emption and its requeueing.
                if chooser.submit():
                    return
                _submit_winners(chooser)
            except (UserError, OSError) as error:
                log.error("%s", explain(error))
                chooser.folder.write_last_state("failed", explain(error))
                raise SystemExit(1) from error
        shutil.rmtree(chooser.folder.path, ignore_errors=True)


def _submit_winners(chooser: Chooser) -> None:
    rankings = list(map(Ranking, chooser.contests))
    submit_pending(announce(rankings), lambda pending: chooser.submitter)
    if undecided := [ranking.why_undecided() for ranking in rankings if not ranking.winner]:
        raise UserError(" ".join(undecided))
