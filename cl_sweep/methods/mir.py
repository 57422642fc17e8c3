"""Maximally Interfered Retrieval: Aljundi et al., NeurIPS 2019, arXiv 1908.04742.

With g the gradient of the task's batch, the trial weights are θ' = θ - learning rate × g. Of `candidates` random
examples of the memory, the `samples` whose loss would rise most, loss(θ') - loss(θ), are replayed: the gradient of
their loss at θ is added to g.

Departures: the paper steps with SGD, so its trial step is the real one. Under AdamW it is not, and a step of
train.lr × g can be too short to measure in bf16. By default, the trial step therefore has the direction of -g and the
length of the last real step. `trial_lr` gives the paper's form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cl_sweep.methods import Count, Example, Method, Model, Positive, Tensor


@dataclass
class Mir(Method):
    candidates: Count = 50
    samples: Count = 10
    trial_lr: Positive | None = None

    needs_memory = True

    def __post_init__(self) -> None:
        self.last_length = 0.0

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        gradient = model.gradient(batch)
        if self.memory:
            chosen = self.memory.sample(step, self.candidates)
            if len(chosen) > self.samples:
                rises = self.interference(model, chosen, gradient)
                chosen = [chosen[row] for row in rises.argsort(descending=True, stable=True)[: self.samples].tolist()]
            gradient += model.gradient(chosen)
        # A warm-up's first step has no length.
        self.last_length = model.update(gradient).l2 or self.last_length

    def interference(self, model: Model, examples: Sequence[Example], gradient: Tensor) -> Tensor:
        lr = self.trial_lr or self.last_length / gradient.norm().clamp(min=1e-12)
        with model.using(model.weights.detach() - lr * gradient):
            after = model.losses(examples)
        return after - model.losses(examples)
