"""What `doctor` tries, here or in a short job that ends by requeueing itself. It downloads nothing."""

import gc
import logging
import os
import platform
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.console import show
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError, explain
from cl_sweep.files import read_note, write_atomically, write_json
from cl_sweep.findings import Finding, tried
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.locks import exclusive, is_held
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster
from cl_sweep.sweep.estimate import by_model, kept_timing_path
from cl_sweep.sweep.sbatch import Sbatch, job_options
from cl_sweep.sweep.slurm import own_job_id
from cl_sweep.sweep.status import last_words, statuses
from cl_sweep.train.signals import StopRequest, stop_on_signals

log = logging.getLogger(__name__)

POLL_SECONDS = 2
SIGNAL_SECONDS = 30
LATE_FILE_SECONDS = 10  # a network file system may show a file this long after another node wrote it


def examine(runs: Sequence[PlannedRun], keep_timings: bool = False) -> Iterator[Finding]:
    from cl_sweep.train import trial
    from cl_sweep.train.tracking import try_wandb

    for folder in dict.fromkeys(run.settings.output_dir for run in runs):
        yield tried("output folder", partial(_try_folder, folder))
    for mode in sorted({run.settings.wandb.mode for run in runs} - {"disabled"}):
        yield tried("W&B", partial(try_wandb, mode))
    for alike in by_model(runs):
        yield (files := tried("data and model", partial(_try_files, alike)))
        yield (device := tried("device", partial(trial.try_device, alike[0].settings.compute.device)))
        try:
            if not (files.failed or device.failed):
                yield from trial.findings(alike, kept_timing_path(alike[0]) if keep_timings else None)
        except Exception as error:
            yield Finding("FAILED", f"loading: {explain(error)}")
        gc.collect()  # the next model needs this one's memory


@contextmanager
def _locked_folder(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=".doctor-", ignore_cleanup_errors=True) as scratch,
        exclusive(Path(scratch) / "lock", 0, f"A new file in {parent} is reported as locked."),
    ):
        yield Path(scratch)


def _try_folder(folder: Path) -> Finding:
    with _locked_folder(folder) as scratch:
        write_atomically(scratch / "file", bytes(2**20))
    free = shutil.disk_usage(folder).free / 1e9
    return Finding("ok" if free > 1 else "note", f"{folder} can be written and locked, and has {free:.1f} GB free")


def _try_files(runs: Sequence[PlannedRun]) -> str:
    model, folder, sources = runs[0].settings.model.path, runs[0].model_folder, Sources()
    missing = [task for run in runs for task in sources.yet_to_download(run.settings, run.checksums)]
    for name in missing if folder and folder.is_dir() else [model]:
        way_out = "Fetch it with `stage` and the same settings, into a cache that the compute nodes can see."
        raise UserError(f"{name} is not on this machine.\n{way_out}")
    return f"they need no network; {model} is in {folder}"


def examine_a_node(runs: Sequence[PlannedRun], sbatch: Sbatch) -> list[Finding]:
    """While it waits, this process holds a lock for the job to see."""
    with _locked_folder(sbatch.folder) as scratch:
        [job] = sbatch.short().submit(partial(_doctor_job, runs), [scratch])
        try:
            log.info("Waiting for job %s, whose log will be %s. Ctrl-C cancels it.", job.job_id, job.paths.stdout)
            sbatch.record(folder := RunFolder(scratch), job)
            last_alive = time.monotonic()
            while time.monotonic() - last_alive < LATE_FILE_SECONDS:
                for report in scratch.glob("report*.json"):  # listing the folder makes NFS forget that it was missing
                    return [Finding(**entry) for entry in read_note(report)["findings"]]
                time.sleep(POLL_SECONDS)
                if statuses([folder])[0].is_active:
                    last_alive = time.monotonic()
        finally:
            cluster.ask("scancel", job.job_id, clusters=sbatch.clusters, check=False)
    cause = last_words(job.paths.stdout) or f"It left no log. Can the compute nodes write to {sbatch.folder}?"
    return [Finding("FAILED", f"job: it ended before it was through. {cause}")]


def _doctor_job(runs: Sequence[PlannedRun], scratch: Path) -> None:
    if not scratch.is_dir() or (scratch / "report.json").exists():
        return  # it was requeued, and nobody has cancelled it yet
    # submitit's handlers would ignore a cancellation, and requeue at the time limit.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    launcher, findings = runs[0].settings.launcher, [tried("node", partial(_try_lock, scratch / "lock"))]
    for finding in examine(runs, keep_timings=True):
        show(finding)  # so that the log says how far a job came that is killed
        findings.append(finding)
    with stop_on_signals() as stop:  # which also outlasts the TERM that comes with requeueing
        findings.append(tried("time limit", partial(_try_time_limit, launcher, stop)))
        findings.append(tried("requeueing", partial(_try_requeueing, launcher)))
        write_json(scratch / "report.json", {"findings": list(map(asdict, findings))})


def _try_lock(path: Path) -> str | Finding:
    if is_held(path):
        return f"{platform.node()} starts our code, and sees a lock that the submitting machine holds"
    advice = "Start this sweep through SLURM only, as nothing would stop a second writer on another machine."
    return Finding("note", f"{platform.node()} does not see a lock that the submitting machine holds.\n{advice}")


def _try_time_limit(launcher: LauncherSettings, stop: StopRequest) -> str:
    cluster.ask("scancel", "--signal=USR2", own_job_id())
    deadline = time.monotonic() + SIGNAL_SECONDS
    while signal.SIGUSR2 not in stop.signals:
        if time.monotonic() > deadline:
            raise UserError("SLURM's USR2 does not reach the job, so it would not be told to save in time.")
        time.sleep(0.1)
    # Most sites accept a job that asks for more, and leave it queued for ever.
    options = job_options(launcher)
    partitions = str(options.get("partition") or os.environ["SLURM_JOB_PARTITION"])
    most = max(map(cluster.max_minutes, partitions.split(",")))
    if str(options.get("time")).isdigit() and int(options["time"]) > most:
        raise UserError(f"The partition {partitions} allows {most} minutes. Set launcher.minutes={most} or less.")
    return "the partition allows it, and SLURM's warning reaches the job"


def _try_requeueing(launcher: LauncherSettings) -> str | Finding:
    if "requeue" not in job_options(launcher):
        return Finding("note", "turned off, so a run that is stopped waits until you submit it again")
    cluster.ask("scontrol", "requeue", own_job_id())
    return "the job requeued itself"
