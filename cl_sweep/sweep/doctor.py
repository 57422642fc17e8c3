"""What `doctor` tries on the machine that would do the runs. It downloads nothing."""

import gc
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path

from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError, explain
from cl_sweep.files import write_atomically
from cl_sweep.findings import Finding, tried
from cl_sweep.model.fingerprint import fingerprint
from cl_sweep.store.locks import exclusive
from cl_sweep.store.planned import PlannedRun
from cl_sweep.store.timings import timing_key, write_timing
from cl_sweep.sweep.plan import with_distinct_data

LITTLE_SPACE_BYTES = 1e9
STAGE = "Fetch it with `stage` and the same settings, into a cache that the compute nodes can see."


def examine(runs: Sequence[PlannedRun], place: str | None = None) -> Generator[Finding, None, None]:
    """With a `place`, it keeps its timings under that name, for dry runs."""
    for folder in dict.fromkeys(run.settings.output_dir for run in runs):
        yield tried("output folder", partial(_try_folder, folder))
    for settings in {run.settings.wandb: run.settings for run in runs}.values():
        yield tried("W&B", partial(_try_wandb, settings))
    data = tried("data", partial(_try_data, runs))
    yield data
    for alike in _by_model(runs):
        model = tried("model", partial(_try_model, alike[0]))
        yield model
        yield from _on_the_device(alike, place, is_ready=not (data.failed or model.failed))
        gc.collect()


def _by_model(runs: Sequence[PlannedRun]) -> list[list[PlannedRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[timing_key(run)].append(run)
    return list(groups.values())


def _on_the_device(runs: Sequence[PlannedRun], place: str | None, is_ready: bool) -> Iterator[Finding]:
    def try_device() -> str | Finding:
        from cl_sweep.train import trial  # the first import of torch, which can itself fail

        return trial.try_device(runs[0].settings)

    device = tried("device", try_device)
    yield device
    if is_ready and not device.failed:
        from cl_sweep.train.trial import Trial

        trial = Trial(runs)
        yield from trial.findings()
        if place and (timing := getattr(trial, "timing", None)):
            try:
                write_timing(runs[0], place, timing)
            except OSError as error:
                yield Finding("note", f"The timing cannot be kept for dry runs. {explain(error)}")
    else:
        yield Finding("note", "The fast path, the memory and the speed cannot be tried until that is fixed.")


def _try_folder(folder: Path) -> str | Finding:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".doctor-") as scratch:
        write_atomically(Path(scratch) / "file", bytes(2**20))
        with exclusive(Path(scratch) / "lock", 0, f"A new file in {folder} is reported as locked."):
            free = shutil.disk_usage(folder).free
    text = f"{folder} can be written and locked, and has {free / 1e9:.1f} GB free"
    return Finding("note", f"{text}, which is little") if free < LITTLE_SPACE_BYTES else text


def _try_wandb(settings: RunSettings) -> str:
    if settings.wandb.mode == "disabled":
        return "not used"
    from cl_sweep.train.tracking import try_wandb

    return try_wandb(settings.wandb.mode)


def _try_data(runs: Sequence[PlannedRun]) -> str:
    sources = Sources()
    for run in with_distinct_data(runs):
        if missing := sources.yet_to_download(run.settings, run.checksums):
            raise UserError(f"{missing[0]} is not in {run.settings.data.cache}.\n{STAGE}")
        sources.load(run.settings, run.checksums)
    return (
        f"{counted(len({task for run in runs for task in run.settings.tasks}), 'task')} can be read without a network"
    )


def _try_model(run: PlannedRun) -> str:
    model = run.settings.model
    if run.model_folder is None or not run.model_folder.is_dir():
        raise UserError(f"{model.path} is not on this machine.\n{STAGE}")
    fingerprint(run.model_folder, model, run.settings.data.cache)  # refuses a folder that lacks a file
    return f"{model.path} is in {run.model_folder}"
