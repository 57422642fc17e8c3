"""`doctor` on a compute node: a short job, submitted as the sweep's would be, that ends by requeueing itself."""

import logging
import os
import platform
import signal
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cl_sweep.console import log_to_console, show
from cl_sweep.errors import UserError
from cl_sweep.files import read_note, write_json
from cl_sweep.findings import Finding, tried
from cl_sweep.store.locks import exclusive, is_held
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster
from cl_sweep.sweep.arrays import Arrays
from cl_sweep.sweep.doctor import examine
from cl_sweep.sweep.job import own_job_id, restarts
from cl_sweep.sweep.sbatch import Options, job_options
from cl_sweep.sweep.status import last_lines
from cl_sweep.sweep.survey import on_a_node
from cl_sweep.train.signals import stop_on_signals

log = logging.getLogger(__name__)

MINUTES = 15
NOT_INHERITED = ("job-name", "time", "time-min", "hold", "begin", "dependency")
SIGNAL_SECONDS = 30
POLL_SECONDS = 2
# A network file system may show a file this long after another node wrote it.
LATE_FILE_SECONDS = 10


@dataclass(frozen=True)
class Visit:
    runs: Sequence[PlannedRun]
    report: Path
    lock: Path  # held by the submitting process


def examine_a_node(runs: Sequence[PlannedRun], config_dirs: Sequence[Path]) -> Generator[Finding, None, None]:
    script = tried("sbatch", partial(_try_the_script, runs, config_dirs))
    yield script
    if script.failed:
        return
    launcher = runs[0].settings.launcher
    options = {name: value for name, value in launcher.sbatch.items() if name.replace("_", "-") not in NOT_INHERITED}
    short = replace(launcher, minutes=min(launcher.minutes, MINUTES), warning_seconds=10, sbatch=options)
    arrays = Arrays(runs, config_dirs, short, "cl_sweep-doctor")
    arrays.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arrays.folder, prefix="doctor-", ignore_cleanup_errors=True) as scratch:
        visit = Visit(runs, Path(scratch) / "report.json", Path(scratch) / "lock")
        with exclusive(visit.lock, 0, f"A new file in {scratch} is reported as locked."):
            [job] = arrays.submit(doctor_job, [visit], after=[])
            try:
                log.info("Waiting for job %s. Ctrl-C cancels it.", job.job_id)
                yield from _follow(visit, job.job_id, arrays.clusters, job.paths.stdout)
            finally:
                cluster.cancel(job.job_id, arrays.clusters)


def _try_the_script(runs: Sequence[PlannedRun], config_dirs: Sequence[Path]) -> str:
    Arrays(runs, config_dirs, runs[0].settings.launcher, "cl_sweep").try_script()
    return "SLURM would take the sweep's jobs"


def _follow(visit: Visit, job_id: str, clusters: str | None, job_log: Path) -> Iterator[Finding]:
    shown, reason, ended_at = 0, "None", None
    while True:
        try:
            job = cluster.job(job_id, clusters)
        except cluster.ClusterError as error:
            if "Invalid job id" not in str(error):  # which is how SLURM says that it has forgotten an ended job
                log.warning("%s", error)
                time.sleep(10 * POLL_SECONDS)
                continue
            job = None
        # Listing the folder makes NFS forget that the file was missing.
        report = read_note(visit.report) if visit.report in list(visit.report.parent.iterdir()) else {}
        found = [Finding(**entry) for entry in report.get("findings", [])]
        yield from found[shown:]
        shown = max(shown, len(found))
        if report.get("ending") == "refused":
            return
        if report.get("ending") == "requeueing" and job and job.restarts > report["restarts"]:
            yield Finding("ok", "requeueing: the job requeued itself")
            return
        if job and job.state == "PENDING" and job.reason not in (reason, "None"):
            reason = job.reason
            log.info("It is queued: %s.", reason)
        if not (job and job.active):
            ended_at = ended_at or time.monotonic()
            if time.monotonic() - ended_at >= LATE_FILE_SECONDS:
                yield _ended_early(job, job_log)
                return
        time.sleep(POLL_SECONDS)


def _ended_early(job: cluster.Job | None, job_log: Path) -> Finding:
    ending = f"job: it ended{f' as {job.state}' if job else ''} before it was through"
    if lines := last_lines(job_log):
        return Finding("FAILED", "\n".join([f"{ending}. The end of {job_log}:", *lines]))
    return Finding("FAILED", f"{ending}, and left no log. Can the compute nodes write to {job_log.parent}?")


def doctor_job(visit: Visit) -> None:
    if read_note(visit.report).get("ending") or not visit.report.parent.is_dir():
        return  # it was requeued, and nobody has cancelled it yet
    log_to_console()
    findings: list[dict[str, Any]] = []

    def report(finding: Finding, **more: Any) -> None:
        show(finding)
        findings.append(asdict(finding))
        write_json(visit.report, {"findings": findings, **more})

    # submitit's handlers would ignore a cancellation, and requeue at the time limit.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    report(tried("node", partial(_try_the_node, visit)))
    for finding in examine(visit.runs, on_a_node(visit.runs[0].settings.launcher)):
        report(finding)
    options = job_options(visit.runs[0].settings.launcher, "")
    warning = tried("time limit", partial(_try_the_time_limit, options))
    report(warning, ending="requeueing", restarts=restarts())
    try:
        cluster.requeue(own_job_id())
    except cluster.ClusterError as error:
        advice = "A run that is stopped will wait until you submit it again, so give launcher.minutes enough."
        is_wanted = "requeue" in options
        report(Finding("FAILED" if is_wanted else "note", f"requeueing: {error}\n{advice}"), ending="refused")


def _try_the_node(visit: Visit) -> str | Finding:
    if is_held(visit.lock):
        return f"{platform.node()} starts our code, and sees a lock that the submitting machine holds"
    return Finding(
        "note",
        f"{platform.node()} does not see a lock that the submitting machine holds.\n"
        "Start this sweep through SLURM only, as nothing would stop a second writer on another machine.",
    )


def _try_the_time_limit(options: Options) -> str:
    # Most sites accept a job that asks for more, and leave it queued for ever.
    partitions = str(options.get("partition") or os.environ["SLURM_JOB_PARTITION"])
    most = max(map(cluster.max_minutes, partitions.split(",")))
    if str(options.get("time")).isdigit() and int(options["time"]) > most:
        raise UserError(f"The partition {partitions} allows {most} minutes. Set launcher.minutes={most} or less.")
    with stop_on_signals() as stop:
        cluster.send(own_job_id(), "USR2")
        deadline = time.monotonic() + SIGNAL_SECONDS
        while not stop and time.monotonic() < deadline:
            time.sleep(0.1)
    if signal.SIGUSR2 not in stop.signals:
        raise UserError("SLURM's USR2 does not reach the job, so it would not be told to save in time.")
    return "the partition allows it, and SLURM's warning reaches the job"
