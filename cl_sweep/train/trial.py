"""What `doctor` tries on the device: the model, the fast path against transformers, the largest batches, and a step."""

import resource
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from cl_sweep.config.run import ComputeSettings, RunSettings
from cl_sweep.console import duration
from cl_sweep.data.audit import check_it_can_be_scored
from cl_sweep.data.batches import count_steps, scoring_batches
from cl_sweep.data.encoding import EncodedTask, Example
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError
from cl_sweep.findings import Finding, tried
from cl_sweep.model.device import choose_device, driver_and_build, unused_gpu_warning
from cl_sweep.model.graphs import CALLS_BEFORE_RECORDING
from cl_sweep.model.learner import Learner, why_plain
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.build import build_encoder, build_learner
from cl_sweep.train.rounding import Comparison
from cl_sweep.train.timing import Timer

COMPARED_EXAMPLES = 8


def try_device(settings: RunSettings) -> str | Finding:
    device = choose_device(settings.compute.device)
    if warning := unused_gpu_warning(settings.compute.device, device):
        return Finding("FAILED", f"{warning}\nIf you mean to use the CPU, set compute.device=cpu.")
    return f"{device}; {driver_and_build()}"


class Trial:
    """For runs that differ in nothing that bears on the model's size or its arithmetic."""

    def __init__(self, runs: Sequence[PlannedRun]) -> None:
        self.runs, self.settings = runs, runs[0].settings

    def findings(self) -> Iterator[Finding]:
        loaded = tried("loading", self._load)
        yield loaded
        if loaded.failed:
            return
        with self.learner.kernels():
            yield tried("fast path", self._compare)
            yield tried("memory", self._largest_batches)
            yield tried("speed", self._time_a_step)
            if self.learner.device.type == "cuda" and not self.learner.why_plain:
                yield tried("CUDA graphs", self._try_graphs)

    def _load(self) -> str:
        settings, folder = self.settings, self.runs[0].model_folder
        assert folder is not None
        tokenizer = load_tokenizer(folder)
        self.tasks: list[EncodedTask] = []
        for run in {repr(sorted(run.checksums.items())): run for run in self.runs}.values():
            encoder = build_encoder(run.settings, tokenizer, folder)
            for task in map(encoder.encode_task, Sources().load(run.settings, run.checksums)):
                check_it_can_be_scored(task, run.settings)
                self.tasks.append(task)
        plainly = replace(settings, compute=replace(settings.compute, path="plain"))
        self.learner = learner = build_learner(plainly, tokenizer, folder)
        learner.stop_token = encoder.stop_token
        # B starts at 0, which would hide any fault in A's gradient.
        noise = torch.randn(learner.weights.shape, generator=torch.Generator().manual_seed(0))
        learner.set_weights(learner.weights + 1e-3 * noise.to(learner.device))
        return f"{settings.model.path} in {learner.precision}, with {len(learner.weights):,} trainable weights"

    def _compare(self) -> str | Finding:
        plain, compute = self.learner, self.settings.compute
        if reason := why_plain(compute, plain.adapter.model.config):
            self.learner = _with(plain, compute)
            return Finding("note", f"not used, so the runs are slower: {reason}")
        # Short ones, since the plain path keeps logits for every token.
        short = sorted(self.tasks[0].train[: 4 * COMPARED_EXAMPLES], key=lambda item: item.length)
        comparison = Comparison(plain, short[:COMPARED_EXAMPLES])
        self.learner = _with(plain, compute)  # only now, as the fast path puts its own kernels into the model
        return comparison.check(self.learner)

    def _largest_batches(self) -> str | Finding:
        learner = self.learner
        longest = sorted((item for task in self.tasks for item in task.train), key=lambda item: -item.length)
        self._step(longest[: learner.train.batch_size], learner.new_optimizer())
        scored = max((task.scored for task in self.tasks), key=lambda rows: max(len(item.prompt) for item in rows))
        learner.generate([scored[row] for row in scoring_batches(scored, learner.score_tokens)[0]])
        if learner.device.type == "cuda":
            peak, total = torch.cuda.max_memory_reserved(learner.device), torch.cuda.mem_get_info(learner.device)[1]
            used = f"{peak / 1e9:.1f} of the GPU's {total / 1e9:.0f} GB"
        else:
            used = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"
        if learner.splitter.fitting:
            return Finding("note", f"the longest batches fit only in parts, which is slower; they took {used}")
        return f"the longest batches of training and evaluation took {used}"

    def _time_a_step(self) -> str:
        timer, task, train = Timer(self.learner, self.tasks), self.tasks[0], self.learner.train
        self.timing = timer.timing(self.runs[0])
        typical, steps = timer.usual_step(self.timing), count_steps(len(task.train), train.batch_size, train.epochs)
        return f"a plain step takes {typical:.3g} s, so {steps} steps take {duration(typical * steps)}"

    def _try_graphs(self) -> str | Finding:
        engine: Any = self.learner.engine
        batch = self.tasks[0].train[: self.learner.train.batch_size]
        for _ in range(CALLS_BEFORE_RECORDING + 1):
            self.learner.gradient(batch, dropout_seed=0)
        if not (engine.training_graphs.is_on and engine.training_graphs.speed_ups):
            return Finding("note", "not used")
        return f"the same numbers as without them, at {median(engine.training_graphs.speed_ups):.1f} times the speed"

    def _step(self, batch: Sequence[Example], optimizer: torch.optim.Optimizer) -> None:
        loss, length = self.learner.update(*self.learner.gradient(batch, dropout_seed=0), optimizer, lr=1e-6)
        if not torch.tensor([loss, length]).isfinite().all():
            raise UserError("The loss or its gradient is not finite. Try model.precision=fp32.")


def _with(plain: Learner, compute: ComputeSettings) -> Learner:
    learner = Learner(plain.adapter, plain.tokenizer, plain.train, compute)
    learner.stop_token = plain.stop_token
    return learner
