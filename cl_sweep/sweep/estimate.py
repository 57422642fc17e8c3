"""What a dry run expects of each run: its steps, tokens, peak memory, disk and time."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from typing import NoReturn

from cl_sweep.data.encoding import EncodedTask, Example
from cl_sweep.data.streams import Sources
from cl_sweep.errors import explain
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.store.timings import FrozenCache, Line, Pace, Timing, timing_key
from cl_sweep.sweep.survey import Survey, size_keys, survey
from cl_sweep.train.parts import build_parts
from cl_sweep.train.stages import Stages
from cl_sweep.train.workload import TaskSize, Workload, expected_passes

log = logging.getLogger(__name__)

UNTIMED = Pace(Line(0, 0), Line(0, 0), Line(0, 0), score_tokens=1, shares_instructions=False)
BLANK = Example("", (), 0, (), 0, (), "exact_match")
# Bytes in a run's folder.
OTHER_FILES, TRACE_LINE, PREDICTION_LINE, ANSWER_TOKEN, WEIGHT = 12_000, 150, 70, 4, 4
# On a CPU, a process grows for as long as it meets new shapes, which a short timing cannot show. One run of SmolLM2
# at recipe=small grew by three times what its batches take.
GROWTH, MOST_GROWTH_BYTES = 3, 1e9


@dataclass(frozen=True)
class Estimate:
    steps: int
    replay_steps: int
    tokens: float  # 0 without the model's tokenizer
    timing: Timing | None
    seconds: float = 0.0
    first_task_seconds: float = 0.0
    memory_bytes: float = 0.0
    disk_bytes: float = 0.0
    # By task, the seconds and bytes of caching the frozen layers' output, which a study spends once.
    caching: dict[str, tuple[float, float]] = field(default_factory=dict)


def estimates(runs: Sequence[PlannedRun], on_slurm: bool) -> dict[RunFolder, Estimate]:
    """For those whose data is on this machine."""
    sources, groups = Sources(), defaultdict(list)
    found: dict[RunFolder, Estimate] = {}
    for run in runs:
        if not sources.yet_to_download(run.settings, run.checksums):
            groups[timing_key(run)].append(run)
    for alike in groups.values():
        try:
            surveyed = survey(alike, on_slurm)
            found |= {run.folder: _estimate(run, surveyed) for run in alike}
        except Exception as error:  # whatever would fail the runs themselves; the list is still of use
            cause = "Its process was killed, perhaps for want of memory." if isinstance(error, BrokenExecutor) else ""
            log.warning("There is no estimate for %s. %s", alike[0].settings.model.path, cause or explain(error))
    return found


def _estimate(run: PlannedRun, surveyed: Survey) -> Estimate:
    keys, timing = size_keys(run), surveyed.timing
    sizes = [surveyed.sizes[key] for key in keys.values()]
    stages = _stages(run, sizes)
    workload = Workload(stages, sizes, build_parts(run.settings.method), timing.pace if timing else UNTIMED)
    steps = sum(stage.training.steps for stage in workload.stages)
    replay_steps = sum(stage.replay.steps for stage in workload.stages)
    if timing is None:
        return Estimate(steps, replay_steps, workload.total.tokens, None)

    longest = max(min(size.train.count, run.settings.train.batch_size) * size.train.longest for size in sizes)
    working = (timing.peak_bytes - timing.idle_bytes) * max(1, longest / timing.peak_tokens)
    growth = 0 if timing.is_on_gpu else min(GROWTH * working, MOST_GROWTH_BYTES)
    columns = [*stages.zero_shot_columns, *(column for stage in stages for column in stage.scored_tasks)]
    scored = [sizes[column].scored for column in columns]
    adapters = 1 + len(stages) * run.settings.checkpoint.keep_adapters
    disk = OTHER_FILES + steps * TRACE_LINE + adapters * timing.trainable_weights * WEIGHT
    return Estimate(
        steps,
        replay_steps,
        workload.total.tokens,
        timing,
        seconds=timing.loading_seconds + workload.total.seconds,
        first_task_seconds=workload.stages[0].total.seconds,
        memory_bytes=timing.idle_bytes + working + growth,
        disk_bytes=disk + sum(rows.count * (PREDICTION_LINE + rows.answer * ANSWER_TOKEN) for rows in scored),
        caching={key: _caching(surveyed.sizes[key], timing.frozen) for key in keys.values() if timing.frozen},
    )


def _caching(size: TaskSize, cache: FrozenCache) -> tuple[float, float]:
    trained, scored = (rows.count * (rows.length - rows.shared) for rows in (size.train, size.scored))
    return (trained + scored) * cache.seconds, trained * cache.trained_bytes + scored * cache.scored_bytes


def _stages(run: PlannedRun, sizes: Sequence[TaskSize]) -> Stages:
    """The run's own, on tasks that have the right number of blank examples."""

    def refuse(*arguments: object) -> NoReturn:
        raise NotImplementedError

    matched = None
    if reference := run.reference:
        if reference.folder.is_finished:
            matched = run.matched_budgets()
        else:
            passes = expected_passes(_stages(reference, sizes), build_parts(reference.settings.method))
            matched = dict(zip(run.settings.tasks, passes, strict=True))
    tasks = [
        EncodedTask(name, (), (BLANK,) * size.train.count, (), (), "", refuse, refuse)
        for name, size in zip(run.checksums, sizes, strict=True)
    ]
    return Stages(run.settings, tasks, matched)
