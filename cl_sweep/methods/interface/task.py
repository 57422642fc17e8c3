"""A task and a training step, as methods and schedules see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from cl_sweep.config.run import TrainSettings
from cl_sweep.data.batches import count_steps, nth_batch, nth_torch_batch
from cl_sweep.data.encoding import Example
from cl_sweep.seeds import derive_seed


@dataclass(frozen=True)
class Task:
    """A task's training data. The examples that are evaluated are never here."""

    name: str
    seed: int
    train: TrainSettings
    examples: Sequence[Example] = field(repr=False)
    previous_examples: Sequence[Example] = field(repr=False)  # of the task before
    earlier: tuple[str, ...]  # the names of the tasks before
    instruction: str
    labels: tuple[str, ...]  # empty for free text
    example: Callable[[str, str], Example] = field(repr=False)  # a new one, from an input and its answer
    stream_length: int = field(default=1, kw_only=True)  # in tasks

    @property
    def index(self) -> int:  # from 0
        return len(self.earlier)

    @property
    def steps(self) -> int:
        return count_steps(len(self.examples), self.train.batch_size, self.train.epochs)

    def batch(self, step: int) -> list[Example]:
        """The usual batch of a step (from 1): the examples are shuffled anew for each epoch."""
        if self.train.shuffle == "torch":
            return nth_torch_batch(self.examples, self.train.batch_size, step - 1, self.seed)
        return nth_batch(self.examples, self.train.batch_size, step - 1, self.seed, "batches", self.name)

    def random(self, *purpose: int | str) -> Random:
        """A new generator, which gives the same numbers for the same seed, task and purpose."""
        return Random(derive_seed(self.seed, "method", self.name, *purpose))


@dataclass(frozen=True)
class Step:
    number: int  # from 1 in each task
    loss: float
    l2: float  # the Euclidean length of the optimiser's step
