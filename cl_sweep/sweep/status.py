"""Where each run stands, from its folder, its lock and one question to each cluster."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_sweep.console import aligned, counted, duration
from cl_sweep.errors import DISK_FULL, UserError
from cl_sweep.files import read_note
from cl_sweep.store.differences import swept_values
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster

log = logging.getLogger(__name__)

# What needs attention comes last, next to the prompt.
STATES = ("finished", "not started", "running", "queued", "unknown", "interrupted", "failed")
CHOOSER_PREFIX = ".choosing-winners-"


@dataclass(frozen=True)
class Status:
    folder: RunFolder
    state: str
    detail: str = ""
    job_id: str | None = None  # while that job is queued or running

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "queued", "unknown")

    @property
    def needs_start(self) -> bool:
        return not (self.is_active or self.folder.is_finished)


def statuses(folders: Sequence[RunFolder]) -> list[Status]:
    notes = [{} if folder.is_finished else read_note(folder.job_path) for folder in folders]
    # SLURM is asked first: a job that ends in between has by then left its state in the folder.
    asked = {(note.get("user"), note.get("clusters")) for note in notes}
    jobs = {(user, clusters): _jobs(user, clusters) for user, clusters in asked}
    pairs = zip(folders, notes, strict=True)
    return [_status(folder, note, jobs[note.get("user"), note.get("clusters")]) for folder, note in pairs]


def choosers(studies: Iterable[Path]) -> list[Status]:
    """The jobs of `tune` that have yet to choose their winners, or have failed to."""
    return statuses([RunFolder(path) for study in studies for path in sorted(study.glob(f"{CHOOSER_PREFIX}*"))])


def _jobs(user: str | None, clusters: str | None) -> dict[str, cluster.Job] | None:
    try:
        return cluster.jobs(f"--user={user}", clusters) if user and cluster.is_installed() else {}
    except cluster.ClusterError as error:
        log.warning("%s", error)
        return None


def _status(folder: RunFolder, submitted: dict[str, Any], jobs: dict[str, cluster.Job] | None) -> Status:
    is_live = not folder.is_finished and folder.is_live()
    if folder.is_finished:
        return _finished(folder)
    note, job_id = read_note(folder.state_path), submitted.get("id", "")
    state, detail = note.get("state"), " ".join(str(note.get("detail", "")).split())
    progress = detail + (f", about {duration(note['seconds_left'])} left" if note.get("seconds_left") else "")
    job = (jobs or {}).get(job_id)
    # A job with several runs goes on after one has failed, and does not try that one again.
    if job and job.active and not (submitted.get("runs_per_gpu", 1) > 1 and folder.has_failed):
        if is_live or job.state == "RUNNING":  # some file systems show a lock on its own node only
            return Status(folder, "running", f"{progress if state == 'running' else 'starting'} (job {job_id})", job_id)
        return Status(folder, "queued", f"job {job_id}, {job.state.lower()} ({job.reason})", job_id)
    if is_live:
        return Status(folder, "running", progress)
    if folder.has_failed:
        cause = DISK_FULL.format(where="") if folder.disk_full_path.exists() else detail
        return Status(folder, "failed", f"{cause} Log: {folder.log_path}")
    if job_id and jobs is None:
        return Status(folder, "unknown", f"job {job_id}, and SLURM does not answer")
    where = f"killed at {detail}" if state == "running" else detail
    if not job_id:
        return Status(folder, "interrupted" if where or folder.checkpoint_paths() else "not started", where)
    ending, job_log = f"{where} (job {job_id} {job.state if job else 'has ended'})", Path(submitted.get("log", ""))
    if state == "interrupted" or (job.state in cluster.STOPPED if job else not job_log.is_file()):
        return Status(folder, "interrupted", ending.strip())
    return Status(folder, "failed", f"{ending.strip()} Its log, {job_log}, ends: {last_words(job_log)}")


def _finished(folder: RunFolder) -> Status:
    try:
        result = folder.read_result()
        bwt = "" if result["bwt"] is None else f", BWT {result['bwt']:.2f}"
        return Status(folder, "finished", f"OP {result['op']:.2f}{bwt}")
    except (UserError, KeyError, TypeError, ValueError) as error:
        cause = error if isinstance(error, UserError) else f"{folder.result_path} is damaged."
        return Status(folder, "failed", f"{cause} Delete that file to run it again.")


def last_words(job_log: Path) -> str:
    """Of the job itself: srun's come after them."""
    lines = job_log.read_text(errors="replace").splitlines() if job_log.is_file() else []
    return next((line for line in reversed(lines) if line.strip() and not line.startswith("srun:")), "")


def tally(found: Sequence[Status]) -> str:
    counts = Counter(sorted((status.state for status in found), key=STATES.index))
    return f"{counted(len(found), 'run')}: {', '.join(f'{count} {state}' for state, count in counts.items())}"


def status_lines(found: Sequence[Status], runs: Sequence[PlannedRun] = ()) -> list[str]:
    """`runs` gives the settings of those that have no folder yet."""
    folders = [status.folder for status in found]
    swept = swept_values(folders, runs)
    parts = 2 if len({folder.path.parent for folder in folders}) > 1 else 1  # with the study, if there are several
    rows = [
        [status.state, f"{Path(*status.folder.path.parts[-parts:])}  {swept[status.folder]}".rstrip(), status.detail]
        for status in sorted(found, key=lambda status: STATES.index(status.state))
    ]
    return [*aligned(rows, text_columns=3), tally(found)]


def follow(titles: Mapping[RunFolder, str]) -> None:
    """Reports each change of state, until nothing is queued or running."""
    log.info("Waiting. Ctrl-C ends the wait, and leaves the jobs running.")
    found, pause = statuses(list(titles)), 1.0
    while any(status.is_active for status in found):
        time.sleep(pause)
        earlier, found, pause = found, statuses(list(titles)), min(pause * 1.05, 30)
        for before, status in zip(earlier, found, strict=True):
            if before.state != status.state and status.folder.path.is_dir():  # a chooser removes its own
                log.info("%s  %s  %s", status.state, titles[status.folder], status.detail)
