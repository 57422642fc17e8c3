"""Where each run stands, from its folder, its lock and one question to each cluster."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_sweep.console import aligned, counted, without_time_left
from cl_sweep.errors import DISK_FULL, UserError
from cl_sweep.files import read_note
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster
from cl_sweep.sweep.swept import configs_of, stored_config, swept_values

log = logging.getLogger(__name__)

STATES = ("finished", "running", "queued", "interrupted", "failed", "not started", "unknown")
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
    submitted = {folder: read_note(folder.job_path) for folder in folders if not folder.is_finished}
    notes = [note for note in submitted.values() if "user" in note and cluster.is_installed()]
    # SLURM is asked first: a job that ends in between has by then left its state in the folder.
    jobs = {
        clusters: _jobs([str(note["user"]) for note in notes if _clusters(note) == clusters], clusters)
        for clusters in set(map(_clusters, notes))
    }
    found = [(folder, submitted.get(folder, {})) for folder in folders]
    return [_status(folder, note, jobs.get(_clusters(note), {})) for folder, note in found]


def choosers(studies: Iterable[Path]) -> list[Status]:
    """The jobs of `tune` that have yet to choose their winners, or have failed to."""
    return statuses([RunFolder(path) for study in studies for path in sorted(study.glob(f"{CHOOSER_PREFIX}*"))])


def _clusters(note: dict[str, Any]) -> str | None:
    return note.get("clusters", cluster.default_clusters())  # format 1 did not record them


def _jobs(users: Sequence[str], clusters: str | None) -> dict[str, cluster.Job] | None:
    try:
        return cluster.jobs_of(users, clusters)
    except cluster.ClusterError as error:
        log.warning("%s", error)
        return None


def _status(folder: RunFolder, submitted: dict[str, Any], jobs: dict[str, cluster.Job] | None) -> Status:
    job_id = submitted.get("id", "")
    job = (jobs or {}).get(job_id)
    active_id = job_id if job and job.active else None
    is_live = not folder.is_finished and folder.is_live()
    if folder.is_finished:
        return _finished(folder)

    note = read_note(folder.state_path)
    state, detail = note.get("state"), " ".join(str(note.get("detail", "")).split())
    if is_live:
        return Status(folder, "running", detail + (f" (job {active_id})" if active_id else ""), active_id)
    # A job with several runs goes on after one has failed, and does not try that one again.
    if job and job.active and not (submitted.get("runs_per_gpu", 1) > 1 and folder.has_failed):
        if job.state == "RUNNING":  # some file systems show a lock on its own node only
            return Status(folder, "running", f"{detail if state == 'running' else 'starting'} (job {job_id})", job_id)
        return Status(folder, "queued", f"job {job_id}, {job.state.lower()}{_reason(job)}", job_id)
    if folder.disk_full_path.exists():
        return Status(folder, "failed", DISK_FULL.format(where=""))
    if state == "failed":
        return Status(folder, "failed", f"{detail} Log: {folder.log_path}")
    if job_id and jobs is None:
        return Status(folder, "unknown", f"job {job_id}, and SLURM does not answer")
    if job_id:
        return _after_job(folder, submitted, job, state, detail)
    if state is None:
        return Status(folder, "interrupted" if folder.checkpoint_paths() else "not started")
    return Status(folder, "interrupted", detail if state == "interrupted" else f"killed at {without_time_left(detail)}")


def _finished(folder: RunFolder) -> Status:
    try:
        result = folder.read_result()
        bwt = "" if result["bwt"] is None else f", BWT {result['bwt']:.2f}"
        return Status(folder, "finished", f"OP {result['op']:.2f}{bwt}")
    except (UserError, KeyError, TypeError, ValueError) as error:
        cause = error if isinstance(error, UserError) else f"{folder.result_path} is damaged."
        return Status(folder, "failed", f"{cause} Delete that file to run it again.")


def _after_job(
    folder: RunFolder, submitted: dict[str, Any], job: cluster.Job | None, state: Any, detail: str
) -> Status:
    """The job is over, and the run neither finished nor recorded a failure."""
    job_log, ending = Path(submitted.get("log", "")), f"job {submitted['id']} {job.state if job else 'has ended'}"
    if state == "interrupted":
        return Status(folder, "interrupted", f"{detail}; {ending}")
    where = f"at {without_time_left(detail)}" if state else "before the run began"
    last_words = last_lines(job_log)
    was_stopped = (
        job.state in ("CANCELLED", "PREEMPTED", "TIMEOUT", "NODE_FAIL") if job else "CANCELLED" in "".join(last_words)
    )
    if was_stopped or not (job or job_log.is_file()):
        return Status(folder, "interrupted", f"{ending} {where}")
    cause = next((line for line in reversed(last_words) if not line.startswith("srun:")), "") if not state else ""
    return Status(folder, "failed", f"{ending} {where}{f': {cause}' if cause else ''}. Log: {job_log}")


def last_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2000))
            return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()][-8:]
    except OSError:
        return []


def _reason(job: cluster.Job) -> str:
    return "" if job.reason == "None" else f" ({job.reason})"


def tally(found: Sequence[Status]) -> str:
    counts = Counter(status.state for status in found)
    return f"{counted(len(found), 'run')}: " + ", ".join(
        f"{counts[state]} {state}" for state in STATES if counts[state]
    )


def status_lines(found: Sequence[Status], runs: Sequence[PlannedRun] = ()) -> list[str]:
    """What needs attention comes last, next to the prompt. `runs` gives the settings of those with no folder yet."""
    planned = configs_of(runs)
    swept = swept_values(
        {status.folder: planned.get(status.folder) or stored_config(status.folder) for status in found}
    )
    order = ("finished", "not started", "queued", "running", "unknown", "interrupted", "failed")
    several_studies = len({status.folder.path.parent for status in found}) > 1
    parts_shown = 2 if several_studies else 1
    rows = [
        [status.state, "/".join(status.folder.path.parts[-parts_shown:]), swept[status.folder], status.detail]
        for status in sorted(found, key=lambda status: order.index(status.state))
    ]
    if not any(swept.values()):
        rows = [[state, name, detail] for state, name, _, detail in rows]
    return [*aligned(rows, text_columns=4), tally(found)]
