"""The real examples that every contender gets."""

from dataclasses import dataclass, replace

import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

from cl_sweep.compose.composer import Composer
from cl_sweep.compose.grid import expand
from cl_sweep.data.batches import nth_batch
from cl_sweep.data.encoding import EncodedTask, Encoder, Example
from cl_sweep.data.streams import Sources
from cl_sweep.model.build import build_learner
from cl_sweep.model.device import choose_device
from cl_sweep.model.fast.graphs import CALLS_BEFORE_RECORDING
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.seeds import shuffled
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.plan import plan_runs
from cl_sweep.train.build import build_encoder


@dataclass(frozen=True)
class Sample:
    """The same examples twice: as they come from a shuffle, and in batches of similar length."""

    task: str
    shuffled: list[Example]
    grouped: list[Example]


def plan(*overrides: str) -> PlannedRun:
    [run] = plan_runs(expand(Composer(), list(overrides), multirun=False).points, download=True)
    return run


def warm_ups(run: PlannedRun) -> int:
    """How often a batch has to be seen before it takes the time that it would in the middle of a run."""
    return CALLS_BEFORE_RECORDING + 1 if choose_device(run.settings.compute.device).type == "cuda" else 0


def encoded_tasks(run: PlannedRun) -> tuple[Encoder, list[EncodedTask]]:
    assert run.model_folder is not None
    encoder = build_encoder(run.settings, load_tokenizer(run.model_folder), run.model_folder)
    tasks = Sources().load(run.settings, run.checksums)
    return encoder, [encoder.encode_task(task) for task in tasks]


def trained_weights(run: PlannedRun, steps: int = 60) -> torch.Tensor:
    """An adapter that has learned to answer and to stop, as one in a run has. Short inputs suffice for that."""
    assert run.model_folder is not None
    short = replace(run.settings, data=replace(run.settings.data, max_input_tokens=32))
    encoder, tasks = encoded_tasks(replace(run, settings=short))
    learner = build_learner(short, encoder.tokenizer, run.model_folder)
    optimizer = learner.new_optimizer()
    for step in range(steps):
        batch = nth_batch(tasks[step % len(tasks)].train, short.train.batch_size, step, "benchmark")
        learner.update(*learner.gradient(batch, dropout_seed=step), optimizer, lr=2e-3 * (1 - step / steps))
    return learner.weights.detach().cpu()


def training_sample(task: EncodedTask, batch_size: int, batches: int) -> Sample:
    """Grouping a small sample would pad far more than grouping a whole task, so the whole task is grouped first."""
    lengths = [example.length for example in task.train]
    order = get_length_grouped_indices(lengths, batch_size, generator=torch.Generator().manual_seed(0))
    return _spread_over_lengths(task.name, [task.train[row] for row in order], batch_size, batches)


def scoring_sample(task: EncodedTask, batch_size: int, batches: int) -> Sample:
    return _spread_over_lengths(task.name, sorted(task.scored, key=lambda item: -len(item.prompt)), batch_size, batches)


def _spread_over_lengths(task: str, examples: list[Example], batch_size: int, count: int) -> Sample:
    batches = [examples[start : start + batch_size] for start in range(0, len(examples) - batch_size + 1, batch_size)]
    batches.sort(key=lambda batch: -sum(example.length for example in batch))
    count = min(count, len(batches))
    grouped = [example for at in range(count) for example in batches[int((at + 0.5) * len(batches) / count)]]
    return Sample(task, shuffled(grouped, "benchmark"), grouped)
