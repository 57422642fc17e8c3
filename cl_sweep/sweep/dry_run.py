"""What dry_run=true shows: each run with its state and its estimate, their sum, and any batch script."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from cl_sweep.console import counted, duration
from cl_sweep.replay import DriftClock, StepLadder
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.estimate import WEIGHT, Estimate, estimates
from cl_sweep.sweep.first_tasks import shared_first_tasks
from cl_sweep.sweep.status import status_lines, statuses
from cl_sweep.train.parts import build_parts

log = logging.getLogger(__name__)

Estimates = Mapping[RunFolder, Estimate]

DAY_SECONDS = 24 * 3600
COPIES_IN_AN_OFFER = 3  # the weights, and AdamW's two moments


def list_runs(runs: Sequence[PlannedRun], on_slurm: bool, config_dirs: Sequence[Path]) -> int:
    found = statuses([run.folder for run in runs])
    pending = [run for run, status in zip(runs, found, strict=True) if status.needs_start]
    wants_estimates = bool(pending) and runs[0].settings.launcher.estimate
    expected = estimates(pending, on_slurm) if wants_estimates else {}
    for at, status in enumerate(found):
        if estimate := expected.get(status.folder):
            found[at] = replace(status, detail="; ".join(filter(None, [_figures(estimate), status.detail])))
    for line in status_lines(found, runs):
        log.info("%s", line)
    if any(run.model_folder is None for run in runs):
        log.info("A run's hash is known once its model is here; `stage` fetches it.")
    log.info("Dry run: %s would start %s.", counted(len(pending), "run"), "on SLURM" if on_slurm else "on this machine")
    if wants_estimates:
        _sum_up(pending, expected, on_slurm)
    if on_slurm and pending:
        from cl_sweep.sweep.slurm import Submitter

        log.info("\n%s", Submitter(pending, config_dirs).script(pending))
    return 0


def _figures(estimate: Estimate) -> str:
    parts = [f"{estimate.steps:,} steps" + (f" + {estimate.replay_steps:,} of replay" if estimate.replay_steps else "")]
    if estimate.tokens:
        parts.append(f"{_rounded(estimate.tokens, ('', 'k', 'M', 'G'))} tokens")
    if estimate.timing:
        parts += [f"{_bytes(estimate.memory_bytes)} of memory", f"{_bytes(estimate.disk_bytes)} of disk"]
        parts.append(duration(estimate.seconds))
    return ", ".join(parts)


def _sum_up(runs: Sequence[PlannedRun], expected: Estimates, on_slurm: bool) -> None:
    timed = [run for run in runs if run.folder in expected and expected[run.folder].timing]
    if known := [run for run in runs if run.folder in expected]:
        total = _total(known, expected)
        log.info("%s: %s.", "In all" if len(known) == len(runs) else f"For {len(known)} of them", _figures(total))
    if any(run.folder not in expected or run.model_folder is None for run in runs):
        log.info("A full estimate needs the model and the data here; `stage` with the same settings fetches them.")
    elif len(timed) < len(runs):
        log.info("For memory, disk and time, let `doctor` with the same settings time a compute node.")
    if timed:
        for line in (*_sources(timed, expected, on_slurm), *_assumptions(timed)):
            log.info("%s", line)
        for warning in _warnings(timed, expected, on_slurm):
            log.warning("%s", warning)


def _total(runs: Sequence[PlannedRun], expected: Estimates) -> Estimate:
    each = [expected[run.folder] for run in runs]
    seconds, disk = sum(one.seconds for one in each), sum(one.disk_bytes for one in each)
    for first_task in shared_first_tasks(runs):
        first, *others = (expected[run.folder] for run in first_task.runs)
        seconds -= sum(other.first_task_seconds for other in others)
        disk += COPIES_IN_AN_OFFER * WEIGHT * first.timing.trainable_weights if first.timing else 0
    caches: dict[Path, dict[object, tuple[float, float]]] = defaultdict(dict)
    for run, one in zip(runs, each, strict=True):
        caches[run.settings.study_dir] |= {(task, run.settings.lora.layers): one.caching[task] for task in one.caching}
    for cache in caches.values():
        seconds += sum(time for time, _ in cache.values())
        disk += min(sum(size for _, size in cache.values()), runs[0].settings.compute.frozen_cache_gb * 1e9)
    return Estimate(
        steps=sum(one.steps for one in each),
        replay_steps=sum(one.replay_steps for one in each),
        tokens=sum(one.tokens for one in each) if all(one.tokens for one in each) else 0,
        timing=each[0].timing if all(one.timing for one in each) else None,
        seconds=seconds,
        memory_bytes=max(one.memory_bytes for one in each),
        disk_bytes=disk,
    )


def _sources(runs: Sequence[PlannedRun], expected: Estimates, on_slurm: bool) -> Iterator[str]:
    timings = {timing.device: timing for run in runs if (timing := expected[run.folder].timing)}
    for device, timing in timings.items():
        when = f"by `doctor` on {datetime.fromtimestamp(timing.taken_at):%Y-%m-%d}" if on_slurm else "here"
        threads = "" if timing.is_on_gpu else f" with {counted(timing.threads, 'thread')}"
        yield f"Timed {when}: {device}{threads}. Times are for one run at a time, and memory is one run's peak."
    if on_slurm and len(runs) > 1:
        jobs = min(len(runs), runs[0].settings.launcher.parallel)
        least = max(_total(runs, expected).seconds / jobs, *(expected[run.folder].seconds for run in runs))
        yield f"With {counted(jobs, 'job')} at once, that is {duration(least)} or more, and the wait in the queue."


def _assumptions(runs: Sequence[PlannedRun]) -> Iterator[str]:
    methods = {repr(run.settings.method): run.settings.method for run in runs}.values()
    schedules = [(method, build_parts(method).schedule) for method in methods if method.schedule]
    assumed = ["outputs are as long as the gold answers"]
    if any(isinstance(schedule, DriftClock) for _, schedule in schedules):
        assumed.append("a clock's passes follow the learning rate, and its cues add none")
    if shared_first_tasks(runs):
        assumed.append("runs that begin alike share their first task")
    if ratios := {method.name: method.relative_step_time for method in methods if method.relative_step_time}:
        shown = ", ".join(f"{ratio:g} in {name}" for name, ratio in ratios.items())
        assumed.append(f"after the first task, a step takes as long as so many plain ones: {shown}")
    if any(run.folder.checkpoint_paths() for run in runs):
        assumed.append("runs that would resume take as long as from their start")
    yield f"Assumed: {'; '.join(assumed)}."

    left_out = []
    if own := dict.fromkeys(method.name for method in methods if method.algorithm or method.penalty or method.batches):
        left_out.append(f"the own tokens, state and work between tasks of {', '.join(own)}")
    if unknown := dict.fromkeys(
        method.name
        for method, schedule in schedules
        if not (isinstance(schedule, DriftClock | StepLadder) or method.match or method.passes is not None)
    ):
        left_out.append(f"the replay passes of {', '.join(unknown)}")
    if any(run.settings.lora.layers for run in runs):
        left_out.append("filling the cache of the frozen layers, which only the sum counts")
    yield f"Left out: {'; '.join([*left_out, 'checkpoints, which a finished run deletes'])}."


def _warnings(runs: Sequence[PlannedRun], expected: Estimates, on_slurm: bool) -> Iterator[str]:
    launcher = runs[0].settings.launcher
    on_cpu = [run for run in runs if (timing := expected[run.folder].timing) and not timing.is_on_gpu]
    if on_cpu and not on_slurm and (seconds := _total(on_cpu, expected).seconds) > DAY_SECONDS:
        yield (
            f"On this CPU, that is {seconds / DAY_SECONDS:.1f} days. Use a GPU or a cluster, fewer runs, "
            "or model=smollm2_135m recipe=small."
        )
    largest = max((expected[run.folder] for run in runs), key=lambda estimate: estimate.memory_bytes)
    assert largest.timing is not None
    key = "runs_per_gpu" if largest.timing.is_on_gpu or on_slurm else "workers"
    together, room = min(len(runs), getattr(launcher, key)), largest.timing.total_bytes
    if on_slurm and not largest.timing.is_on_gpu and launcher.memory_gb:
        room = round(launcher.memory_gb * 2**30)
    if together * largest.memory_bytes > room:
        way_out = f"Lower launcher.{key}" if together > 1 else "Set compute.micro_batch_size, or use a smaller model"
        needed = _bytes(together * largest.memory_bytes)
        yield f"{counted(together, 'run')} at once may take {needed} of memory, of {_bytes(room)}. {way_out}."


def _bytes(number: float) -> str:
    return _rounded(number, (" B", " kB", " MB", " GB", " TB"))


def _rounded(number: float, units: Sequence[str]) -> str:
    power = min(len(units) - 1, (len(f"{number:.0f}") - 1) // 3)
    scaled = number / 1000**power
    return f"{scaled:.{int(power > 0 and scaled < 10)}f}{units[power]}"
