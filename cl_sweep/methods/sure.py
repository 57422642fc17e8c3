"""SuRe: Hazard, Fountas, Benfeghoul, Oomerjee, Wang and Bou-Ammar, 2025, arXiv 2511.22367.

The memory keeps the most surprising examples: after t tasks, floor(capacity / t) of each. Surprise is the mean loss of
all of an example's tokens, just after its task. Every second step averages the task's loss with that of half a batch
from the memory. What is evaluated is a slow adapter, which never feeds back into training:

    slow <- decay × slow + (1 - decay) × weights,   after each step.

Departures: without a `decay`, the average spans a quarter of the task's steps, so that it can follow a short task.
From 800 steps on, that is the paper's 0.995. The other defaults are the paper's too, as others report it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from cl_sweep.methods import Count, Example, Method, Model, Share, Task, Tensor, Weights


@dataclass
class Sure(Method):
    decay: Share | None = None
    interval: Count = 2

    compares_weights = True

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index == 0:
            self.slow = model.weights.detach().clone()

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        gradient = model.gradient(batch)
        if self.memory and step % self.interval == 0:
            half = max(1, self.task.train.batch_size // 2)
            gradient = (gradient + model.gradient(self.memory.sample(step, half))) / 2
        model.update(gradient)

    def after_update(self, model: Model, gradient: Tensor, step: int, replaying: bool) -> None:
        decay = min(0.995, max(0.0, 1 - 4 / self.task.steps)) if self.decay is None else self.decay
        self.slow = decay * self.slow + (1 - decay) * model.weights.detach()

    def remember(self, model: Model, task: Task) -> Iterable[Example]:
        quota = self.memory.capacity // (task.index + 1)
        # Each task's examples stand in the order of their surprise, so the first ones stay.
        by_task = [[example for example in self.memory if example.task == name] for name in task.earlier]
        self.memory[:] = [example for examples in by_task for example in examples[:quota]]
        surprise = model.losses(map(all_as_answer, task.examples))
        return [task.examples[row] for row in surprise.argsort(descending=True, stable=True)[:quota].tolist()]

    def weights_for(self, model: Model, task: Task) -> Weights:
        return self.slow


def all_as_answer(example: Example) -> Example:
    """So that every token but the first has a loss."""
    return replace(example, prompt=example.prompt[:1], shared=0, answer=example.prompt[1:] + example.answer)
