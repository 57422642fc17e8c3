"""Roughly how much work a run is, in forward passes of one token. Replay and probes are not foreseen."""

import time
from collections.abc import Sequence
from itertools import accumulate

import torch

from cl_sweep.data.encoding import Example
from cl_sweep.train.loop import Runner

BACKWARD_COST = 1.2  # the backbone is frozen, so it has no weight gradients
DECODING_COST = 3
MATMUL_SHARE = 0.6


class Workload:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scoring = [
            self._tokens(task.scored, 16) + DECODING_COST * sum(len(example.answer) for example in task.scored)
            for task in runner.tasks
        ]
        self.training = [
            (1 + BACKWARD_COST) * stage.train.epochs * self._tokens(stage.examples, stage.train.batch_size)
            for stage in runner.stages
        ]
        scoring = [sum(self.scoring[task] for task in stage.scored_tasks) for stage in runner.stages]
        zero_shot = sum(self.scoring[task] for task in runner.stages.zero_shot_columns)
        self.before = list(accumulate(map(sum, zip(self.training, scoring, strict=True)), initial=zero_shot))
        self.total = self.before[-1]

    def done(self) -> float:
        if self.runner.finished:
            return self.total
        cursor, stage = self.runner.cursor, self.runner.stage
        work = self.before[cursor.stage] + self.training[cursor.stage] * cursor.step / stage.steps
        if cursor.phase == "zero_shot":
            work = 0
        work += sum(self.scoring[task] for task in self.runner.columns[: cursor.scored])
        current = self.runner.column
        return work + self.scoring[current] * len(cursor.outputs) / len(self.runner.tasks[current].scored)

    def cpu_seconds(self) -> float:
        """The time left, from the model's size and a moment's measurement of this CPU."""
        model = self.runner.learner.adapter.model
        embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        weights = sum(parameter.numel() for parameter in model.parameters() if parameter not in embeddings)
        return 2 * weights * (self.total - self.done()) / (MATMUL_SHARE * matmul_flops(512, torch.device("cpu")))

    def _tokens(self, examples: Sequence[Example], batch_size: int) -> float:
        saved = 1 - 1 / batch_size if self.runner.learner.why_plain is None else 0
        return sum(example.length - saved * example.shared for example in examples)


def matmul_flops(size: int, device: torch.device, dtype: torch.dtype = torch.float32, tries: int = 5) -> float:
    matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype)
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
