"""What a dry run expects of each run: it counts steps and tokens, and multiplies the tokens by a measured pace."""

import logging
import math
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.console import duration
from cl_sweep.data.batches import count_steps
from cl_sweep.data.streams import Sources
from cl_sweep.errors import explain
from cl_sweep.files import read_note
from cl_sweep.provenance import code_version
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.sbatch import job_options

log = logging.getLogger(__name__)

Sizes = dict[str, tuple[int, int, float]]  # by task: the rows trained on, those evaluated, and their mean length

USUAL_PASSES = 5  # in a task, where a schedule has no budget; the baseline makes 4 at recipe=small and 6 at paper
HARDWARE = ("partition", "cluster", "constraint", "nodelist", "gpus", "gres", "tres", "cpus")


@dataclass(frozen=True)
class Timing:
    """Seconds are for one token, as a result's `cost` counts them. Memory is the GPU's, if there is one."""

    device: str
    train_seconds: float
    score_seconds: float
    peak_gb: float = 0.0
    total_gb: float = 0.0


@dataclass
class Estimate:
    timing: Timing | None
    steps: int = 0
    replay_steps: int = 0
    tokens: float = 0.0
    seconds: float = 0.0

    def __str__(self) -> str:
        replay = f" + {self.replay_steps:,} of replay" if self.replay_steps else ""
        memory = f", {self.timing.peak_gb:.1f} GB of memory" if self.timing and self.timing.peak_gb else ""
        time = f", {duration(self.seconds)}" if self.timing else ""
        return f"{self.steps:,} steps{replay}, {self.tokens / 1000:,.0f}k tokens{memory}{time}"


def estimates(runs: Sequence[PlannedRun], pending: Sequence[PlannedRun], on_slurm: bool) -> dict[RunFolder, Estimate]:
    """For the pending runs whose model and data are on this machine."""
    sources = Sources()
    found: dict[RunFolder, Estimate] = {}
    known = [run for run in pending if run.model_folder and not sources.yet_to_download(run.settings, run.checksums)]
    if len(known) < len(pending):
        log.info("An estimate needs the model and the data here; `stage` with the same settings fetches them.")
    for alike in by_model(known):
        log.info("%s %s on this machine.", "Counting tokens of" if on_slurm else "Timing", alike[0].settings.model.path)
        try:
            # Another process has the peak memory of a run, and may be killed for want of it.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                sizes, timed = pool.submit(_measure, alike, not on_slurm).result()
        except Exception as error:  # whatever would fail the runs themselves; the list is still of use
            log.warning("There is no estimate for %s. %s", alike[0].settings.model.path, explain(error))
            continue
        timing = Timing(**timed) if timed else _timing_of_a_node(alike[0], runs)
        found |= {run.folder: _estimate(run, own, timing) for run, own in zip(alike, sizes, strict=True)}
    return found


def by_model(runs: Sequence[PlannedRun]) -> list[list[PlannedRun]]:
    keys = list(map(_timing_key, runs))
    return [[run for run, own in zip(runs, keys, strict=True) if own == key] for key in dict.fromkeys(keys)]


def _timing_key(run: PlannedRun) -> str:
    """The same for runs that differ in nothing that bears on the model's size or its arithmetic."""
    settings, compute = run.settings, replace(run.settings.compute, reuse_first_task=True)
    sizes = settings.train.batch_size, settings.data.max_input_tokens, settings.eval.max_new_tokens
    return digest(
        [run.identity["model"], repr([settings.adapter, settings.lora, compute, settings.eval.fit_answers, sizes])]
    )


def kept_timing_path(run: PlannedRun) -> Path:
    """Where `doctor` leaves its timing of a compute node, for the sweeps that ask SLURM for the same hardware."""
    hardware = [option for option in job_options(run.settings.launcher).items() if option[0].startswith(HARDWARE)]
    return run.settings.data.cache / "timings" / f"{digest([_timing_key(run), sorted(hardware), code_version()])}.json"


def _timing_of_a_node(run: PlannedRun, runs: Sequence[PlannedRun]) -> Timing | None:
    """That of `doctor`, or else the pace of one of the sweep's finished runs whose steps are plain."""
    if kept := read_note(kept_timing_path(run)):
        return Timing(**kept)
    for other in runs:
        is_alike = _timing_key(other) == _timing_key(run) and not other.settings.method.relative_step_time
        if is_alike and (result := read_note(other.folder.result_path)):
            costs = result["cost"]["train"], result["cost"]["score"]
            return Timing(result["provenance"]["device"], *(cost["seconds"] / cost["tokens"] for cost in costs))
    return None


def _measure(runs: Sequence[PlannedRun], timed: bool) -> tuple[list[Sizes], dict[str, Any] | None]:
    if devices := runs[0].settings.launcher.devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[0]
    from cl_sweep.train.trial import measure

    return measure(runs, timed)


def _estimate(run: PlannedRun, sizes: Sizes, pace: Timing | None) -> Estimate:
    settings, method, estimate = run.settings, run.settings.method, Estimate(pace)
    stages, budget = 1 if method.joint else len(settings.tasks), (run.reference or run).settings.schedule.passes
    passes, replay, probe = (
        USUAL_PASSES if budget is None else budget,
        settings.schedule.replay,
        settings.schedule.probe,
    )
    kept, kept_tokens = 0, 0.0  # in the memory
    for at, name in enumerate((*settings.tasks, *settings.held_out)):
        (rows, scored_rows, length), train = sizes[name], settings.train_for(name)
        steps, later = count_steps(rows, train.batch_size, train.epochs), max(1, stages - at)
        evaluations = {"all": stages + 1, "full": later, "ends": min(2, later)}[settings.eval.matrix if rows else "all"]
        trained, replayed, read = rows * train.epochs * length, 0.0, evaluations * scored_rows * length
        if rows and kept and replay:
            estimate.replay_steps += passes * count_steps(kept, train.batch_size, replay.epochs)
            replayed = passes * replay.epochs * kept_tokens
        if rows and kept and probe:
            read += (1 + steps // probe.interval) * probe.count * kept_tokens / kept
        share = math.ceil(method.memory.fraction * rows) if method.memory else 0
        kept, kept_tokens = kept + share, kept_tokens + share * length
        estimate.steps += steps
        estimate.tokens += trained + replayed + read
        if pace:
            slowness = (method.relative_step_time or 1) if at else 1  # the first task is plain
            estimate.seconds += (slowness * trained + replayed) * pace.train_seconds + read * pace.score_seconds
    return estimate


def log_summary(each: Sequence[Estimate], launcher: LauncherSettings, on_slurm: bool) -> None:
    timings = [one.timing for one in each if one.timing]
    largest = max(timings, key=lambda timing: timing.peak_gb) if len(timings) == len(each) else None
    sums = (sum(getattr(one, name) for one in each) for name in ("steps", "replay_steps", "tokens", "seconds"))
    total = Estimate(largest, *sums)
    log.info("In all: %s.", total)
    if largest is None:
        log.info("For time and memory, let `doctor` with the same settings time a compute node.")
        return
    log.info("That is for one run at a time on %s. See docs/sweeps.md for what it assumes.", largest.device)
    is_cpu_here = largest.device.startswith("CPU") and not on_slurm
    if is_cpu_here and total.seconds > 24 * 3600:
        log.warning("On this CPU, that is over a day. Use a GPU, fewer runs, or model=smollm2_135m recipe=small.")
    key = "workers" if is_cpu_here else "runs_per_gpu"
    if (needed := min(len(each), getattr(launcher, key)) * largest.peak_gb) > largest.total_gb:
        log.warning("Together, the runs may take %.1f GB of %.1f. Lower launcher.%s.", needed, largest.total_gb, key)
