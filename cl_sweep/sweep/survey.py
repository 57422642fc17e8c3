"""What an estimate rests on: the sizes of a sweep's tasks, and a timing of its model.

Both need torch, so another process takes them, whose peak memory is then that of a run. The cache keeps them.
"""

import logging
import multiprocessing
import os
import platform
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import TextTask
from cl_sweep.files import read_note, write_json
from cl_sweep.provenance import code_version
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun
from cl_sweep.store.timings import Timing, timing_at, write_timing
from cl_sweep.sweep import sbatch
from cl_sweep.train.workload import Rows, TaskSize, sample

log = logging.getLogger(__name__)

FRESH_SECONDS = 600  # after which this machine is timed again, since its load changes
HARDWARE_OPTIONS = ("partition", "cluster", "constraint", "nodelist", "gpus", "gres", "tres", "cpus")
SIZE = TypeAdapter(TaskSize)


@dataclass(frozen=True)
class Survey:
    sizes: dict[str, TaskSize]  # by size_key
    timing: Timing | None


def on_a_node(launcher: LauncherSettings) -> str:
    """A timing serves the sweeps that ask SLURM for the same hardware."""
    options = sbatch.job_options(launcher, "")
    return repr(sorted((name, str(value)) for name, value in options.items() if name.startswith(HARDWARE_OPTIONS)))


def size_keys(run: PlannedRun) -> dict[str, str]:
    """By task."""
    settings, identity = run.settings, run.identity
    rows = settings.train.limit, settings.eval.split, settings.eval.limit, settings.eval.max_new_tokens
    shared = digest([identity["model"], identity["data"], rows, code_version()])
    return {task: digest([shared, task, checksums]) for task, checksums in run.checksums.items()}


def survey(runs: Sequence[PlannedRun], on_slurm: bool) -> Survey:
    """For runs with one timing_key, whose data is on this machine. A login node loads no weights."""
    first = runs[0]
    tasks = {key: (run, task) for run in runs for task, key in size_keys(run).items()}
    if first.model_folder is None:
        return Survey({key: _without_tokens(_load(*task)) for key, task in tasks.items()}, None)
    here = repr([platform.node(), first.settings.launcher.devices, len(os.sched_getaffinity(0))])
    timing = timing_at(first, on_a_node(first.settings.launcher) if on_slurm else here)
    needs_timing = not on_slurm and not (timing and 0 <= time.time() - timing.taken_at < FRESH_SECONDS)
    sizes = {key: size for key in tasks if (size := _read_size(first, key))}
    if wanted := {key: task for key, task in tasks.items() if needs_timing or key not in sizes}:
        log.info("%s", f"Timing {first.settings.model.path} on this machine." if needs_timing else "Counting tokens.")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measured = pool.submit(_measure, first, wanted, needs_timing).result()
        sizes, timing = sizes | measured.sizes, measured.timing or timing
        with suppress(OSError):  # a cache that cannot be written only costs time
            for key, size in measured.sizes.items():
                write_json(_size_path(first, key), asdict(size))
            if measured.timing:
                write_timing(first, here, measured.timing)
    return Survey(sizes, timing)


def _measure(first: PlannedRun, tasks: dict[str, tuple[PlannedRun, str]], needs_timing: bool) -> Survey:
    settings, folder = first.settings, first.model_folder
    assert folder is not None
    texts = {key: _sampled(_load(*task)) for key, task in tasks.items()}  # first, as torch takes seconds to import
    if settings.launcher.devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = settings.launcher.devices[0]
    from cl_sweep.model.loading import load_tokenizer
    from cl_sweep.train.build import build_encoder
    from cl_sweep.train.timing import time_a_run

    tokenizer, sizes, encoded = load_tokenizer(folder), {}, []
    encoder = build_encoder(settings, tokenizer, folder)
    for key, (task, counts) in texts.items():
        encoded.append(some := encoder.encode_task(task))
        sizes[key] = TaskSize(Rows.of(some.train, counts.train.count), Rows.of(some.scored, counts.scored.count))
    return Survey(sizes, time_a_run(first, encoder, encoded) if needs_timing else None)


def _load(run: PlannedRun, task: str) -> TextTask:
    return Sources().load(run.settings, {task: run.checksums[task]})[0]


def _sampled(task: TextTask) -> tuple[TextTask, TaskSize]:
    some = replace(task, train=tuple(sample(task.train)), scored=tuple(sample(task.scored)), heldout=())
    return some, _without_tokens(task)


def _without_tokens(task: TextTask) -> TaskSize:
    return TaskSize(Rows(len(task.train)), Rows(len(task.scored)))


def _size_path(run: PlannedRun, key: str) -> Path:
    return run.settings.data.cache / "timings" / "tasks" / f"{key}.json"


def _read_size(run: PlannedRun, key: str) -> TaskSize | None:
    try:
        return SIZE.validate_python(read_note(_size_path(run, key)))
    except ValidationError:
        return None
