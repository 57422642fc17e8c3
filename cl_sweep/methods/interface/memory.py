"""The memory: a list of examples that no method can fill beyond the run's capacity."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import zip_longest
from random import Random
from typing import Any, NoReturn

from cl_sweep.data.encoding import Example
from cl_sweep.errors import UserError
from cl_sweep.methods.interface.model import Model
from cl_sweep.methods.interface.task import Task
from cl_sweep.seeds import shuffled

ADD_A_MEMORY = "Add the line `memory: ${memory}` to its file."


def memory_size(examples: int, fraction: float) -> int:
    # In floats, 2% of 350 is a hair above 7 and would round up to 8.
    return math.ceil(Fraction(str(fraction)) * examples)


def take_in_turn(groups: Mapping[str, Iterable[Example]], count: int, *key: int | str) -> list[Example]:
    """A seeded sample that takes one example from each group in turn."""
    queues = [shuffled(groups[name], *key, name) for name in shuffled(sorted(groups), *key)]
    return [example for turn in zip_longest(*queues) for example in turn if example is not None][:count]


class Memory(list[Example]):
    def __init__(self, fraction: float, tasks: Sequence[Task], rule: str | None = None) -> None:
        super().__init__()
        self._fraction = fraction
        self._sizes = [len(task.examples) for task in tasks]
        self.rule = rule  # if set, it chooses in the method's place
        # What the usual rule holds while the last task is trained.
        self.capacity = sum(map(self.share, tasks[:-1]))
        self.task = tasks[0]  # the one being trained
        self.draws = 0  # samples drawn in it

    def share(self, task: Task) -> int:
        """How many of a task's examples the usual rule keeps."""
        return memory_size(len(task.examples), self._fraction)

    def examples_before(self, task: Task) -> int:
        return sum(self._sizes[: task.index])

    def balanced_sample(self, task: Task) -> list[Example]:
        """The usual rule: the task's share, taken from each label in turn."""
        by_label = defaultdict(list)
        for example in task.examples:
            by_label[example.references[0] if task.labels else ""].append(example)
        return take_in_turn(by_label, self.share(task), task.seed, "memory", task.name)

    def offer(self, example: Example, seen: int, random: Random) -> None:
        """Reservoir sampling, after `seen` earlier offers: each is equally likely to be held."""
        if len(self) < self.capacity:
            self.append(example)
        elif (slot := random.randint(0, seen)) < self.capacity:
            self[slot] = example

    def sample(self, step: int, size: int | None = None) -> list[Example]:
        """A random batch, without repeats, of the training batch's size or `size`. Each call draws anew."""
        task = self.task
        self.draws += 1
        order = shuffled(self, task.seed, "memory sample", task.name, step, self.draws)
        return order[: task.train.batch_size if size is None else size]

    def apply_rule(self, model: Model, task: Task) -> None:
        """memory.rule chooses what is kept of a task that has ended."""
        if self.rule == "balanced":
            self.extend(self.balanced_sample(task))
        elif self.rule == "reservoir":  # Vitter, 1985
            random = task.random("reservoir")
            for seen, example in enumerate(task.examples, self.examples_before(task)):
                self.offer(example, seen, random)
        else:
            hardest = model.losses(task.examples).argsort(descending=True, stable=True)[: self.share(task)]
            self.extend(task.examples[row] for row in hardest.tolist())

    def check(self) -> None:
        if len(self) > self.capacity:
            raise UserError(
                f"The method keeps {len(self)} examples in a memory with room for {self.capacity}. "
                "Keep within self.memory.capacity. If it fills the memory as it trains, `remember` should return []."
            )
        for item in self:
            if not isinstance(item, Example):
                raise UserError(
                    f"The memory holds examples, and was given a {type(item).__name__}. "
                    "Keep anything else in an attribute of the method."
                )


class NoMemory:
    """What a method finds if its file gives it no memory. An empty one would silently make it another method."""

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UserError(f"The method uses self.memory, but has none. {ADD_A_MEMORY}")

    __len__ = __iter__ = __getitem__ = __setitem__ = __iadd__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python's own questions, such as whether it is abstract
            raise AttributeError(name)
        self._refuse()
