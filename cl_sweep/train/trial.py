"""What `doctor` and a dry run try of a model on its device. It changes the weights, so no run can follow on them."""

import os
import resource
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from math import isfinite
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from cl_sweep.data.audit import check_it_can_be_scored
from cl_sweep.data.batches import scoring_batches
from cl_sweep.data.encoding import Example
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import TextTask
from cl_sweep.errors import UserError
from cl_sweep.files import write_json
from cl_sweep.findings import Finding, tried
from cl_sweep.model.build import build_learner
from cl_sweep.model.device import choose_device, driver_and_build, unused_gpu_warning
from cl_sweep.model.fast.comparison import Comparison
from cl_sweep.model.fast.engine import PackedEngine, why_plain
from cl_sweep.model.learner import Learner
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.build import build_encoder, use_frozen_cache
from cl_sweep.train.result import describe_environment

COMPARED_EXAMPLES = 8
SAMPLED_ROWS = 256
# The quickest call counts: the first ones of a shape plan its kernels, fill the cache or record its graph.
CALLS = {"cpu": 2, "cuda": 7}
ENOUGH_SECONDS = 3  # after which no further task is timed


def measure(runs: Sequence[PlannedRun], timed: bool) -> tuple[list[Any], dict[str, Any] | None]:
    """For each run, the rows and the mean length of each task. Unless it is `timed`, no weights are loaded."""
    tasks = _tasks_of(runs)
    trial = Trial(runs[0], tasks, SAMPLED_ROWS)
    length = {task.name: fmean(row.length for row in task.train or task.scored) for task in trial.tasks}
    rows = cache(lambda task: trial.encoder.encode_task(task) if task.window_limits else task)  # raw text's windows
    sizes = [{it.name: (len(it.train), len(it.scored), length[it.name]) for it in map(rows, own)} for own in tasks]
    if not timed:
        return sizes, None
    trial.load(runs[0].settings.compute.path)
    with trial.learner.kernels():
        trial.try_largest_batches()
        return sizes, trial.timing()


def try_device(name: str) -> str:
    device = choose_device(name)
    if warning := unused_gpu_warning(name, device):
        raise UserError(f"{warning}\nIf you mean to use the CPU, set compute.device=cpu.")
    return f"{device}; {driver_and_build()}"


def findings(runs: Sequence[PlannedRun], timing_path: Path | None) -> Iterator[Finding]:
    trial = Trial(runs[0], _tasks_of(runs))
    for task in trial.tasks:
        check_it_can_be_scored(task, runs[0].settings)
    yield Finding("ok", f"loading: {trial.load('plain')}")
    with trial.learner.kernels():
        yield tried("fast path", trial.compare_paths)
        yield tried("memory", trial.try_largest_batches)
        yield tried("speed", partial(trial.try_speed, timing_path))
        if trial.learner.device.type == "cuda" and isinstance(trial.learner.engine, PackedEngine):
            yield tried("CUDA graphs", trial.describe_graphs)


def _tasks_of(runs: Sequence[PlannedRun]) -> list[list[TextTask]]:
    """Runs with the same rows share one reading of them."""
    loaded: dict[str, list[TextTask]] = {}
    tasks = []
    for run in runs:
        key = repr([sorted(run.checksums.items()), run.settings.data, run.settings.eval, run.settings.train.limit])
        loaded[key] = loaded.get(key) or Sources().load(run.settings, run.checksums)
        tasks.append(loaded[key])
    return tasks


class Trial:
    """For runs that differ in nothing that bears on the model's size or its arithmetic."""

    def __init__(self, run: PlannedRun, tasks: Sequence[Sequence[TextTask]], rows: int | None = None) -> None:
        assert run.model_folder is not None
        self.run, self.folder = run, run.model_folder
        self.encoder = build_encoder(run.settings, load_tokenizer(self.folder), self.folder)
        distinct = {task.name: task for own in tasks for task in own}.values()
        some = [replace(task, train=task.train[:rows], scored=task.scored[:rows]) for task in distinct]
        self.tasks = list(map(self.encoder.encode_task, some))

    def load(self, path: Any) -> str:
        settings = replace(self.run.settings, compute=replace(self.run.settings.compute, path=path))
        self.learner = learner = build_learner(settings, self.encoder.tokenizer, self.folder)
        learner.stop_token, self.optimizer = self.encoder.stop_token, learner.new_optimizer()
        # B starts at 0, which would hide any fault in A's gradient.
        noise = torch.randn(learner.weights.shape, generator=torch.Generator().manual_seed(0))
        learner.set_weights(learner.weights + 1e-3 * noise.to(learner.device))
        return f"{settings.model.path} in {learner.precision}, with {len(learner.weights):,} trainable weights"

    def compare_paths(self) -> str | Finding:
        """Goes from the plain path to that of the runs, which puts its own kernels into the model."""
        plain, compute = self.learner, self.run.settings.compute
        if reason := why_plain(compute, plain.train, plain.adapter.backbone.config, plain.adapter.kind):
            return Finding("note", f"not used, so the runs are slower: {reason}")
        # Short ones, since the plain path keeps logits for every token.
        short = sorted(self.tasks[0].train[: 4 * COMPARED_EXAMPLES], key=lambda row: row.length)
        comparison = Comparison(plain, short[:COMPARED_EXAMPLES])
        self.learner = Learner(plain.adapter, plain.tokenizer, plain.train, compute)
        self.learner.stop_token = plain.stop_token
        return comparison.check(self.learner)

    def try_largest_batches(self) -> str | Finding:
        longest = sorted((row for task in self.tasks for row in task.train), key=lambda row: -row.length)
        self._step(longest[: self.learner.train.batch_size])
        scored = max((task.scored for task in self.tasks), key=lambda rows: max(len(row.prompt) for row in rows))
        self._read([scored[row] for row in scoring_batches(scored, self.learner.score_tokens)[0]])
        peak, total = self._memory()
        used = f"{peak:.1f} of the {'GPU' if self.learner.device.type == 'cuda' else 'machine'}'s {total:.0f} GB"
        if self.learner.fitting:
            return Finding("note", f"the longest batches fit only in parts, which is slower; they took {used}")
        return f"the longest batches of training and evaluation took {used}"

    def try_speed(self, timing_path: Path | None) -> str:
        timing = self.timing()
        if timing_path:
            write_json(timing_path, timing)
        return f"plain training takes {1 / timing['train_seconds']:,.0f} tokens a second"

    def describe_graphs(self) -> str | Finding:
        engine: Any = self.learner.engine
        if not (engine.training_graphs.is_on and engine.training_graphs.speed_ups):
            return Finding("note", "not used")
        return f"the same numbers as without them, at {median(engine.training_graphs.speed_ups):.1f} times the speed"

    def timing(self) -> dict[str, Any]:
        learner, run = self.learner, self.run
        trained = [task.train[: learner.train.batch_size] for task in self.tasks if task.train]
        scored = [task.scored[: len(scoring_batches(task.scored, learner.score_tokens)[0])] for task in self.tasks]
        with tempfile.TemporaryDirectory() as folder:
            use_frozen_cache(replace(run, settings=replace(run.settings, output_dir=Path(folder))), learner)
            paces = {"train_seconds": self._pace(self._step, trained), "score_seconds": self._pace(self._read, scored)}
        peak, total = self._memory()
        return {"device": describe_environment(learner)["device"], **paces, "peak_gb": peak, "total_gb": total}

    def _pace(self, call: Callable[[Sequence[Example]], None], batches: Sequence[Sequence[Example]]) -> float:
        """Seconds for a token. Each call ends by fetching a result from the device."""
        seconds, tokens = 0.0, 0
        for batch in batches:
            if seconds < ENOUGH_SECONDS:
                seconds += min(timeit.repeat(partial(call, batch), number=1, repeat=CALLS[self.learner.device.type]))
                tokens += sum(row.length for row in batch)
        return seconds / tokens

    def _step(self, batch: Sequence[Example]) -> None:
        loss, length = self.learner.update(*self.learner.gradient(batch, dropout_seed=0), self.optimizer, lr=1e-6)
        if not isfinite(loss + length):
            raise UserError("The loss or its gradient is not finite. Try model.precision=fp32.")

    def _read(self, batch: Sequence[Example]) -> None:
        """An untrained model rambles, and a trained one writes about as much as the answer."""
        read = (lambda rows: self.learner.losses(rows).tolist()) if batch[0].is_raw_text else self.learner.generate
        read([replace(row, max_new_tokens=min(row.max_new_tokens, len(row.answer))) for row in batch])

    def _memory(self) -> tuple[float, float]:
        """The peak so far, and all that there is, in GB."""
        if (device := self.learner.device).type == "cuda":
            return torch.cuda.max_memory_reserved(device) / 1e9, torch.cuda.mem_get_info(device)[1] / 1e9
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, total / 1e9
