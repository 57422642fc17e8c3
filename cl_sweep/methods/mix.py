"""Experience replay: a `share` of every batch comes from the memory.

The memory's examples are added to the batch, so the current task gets the same steps and data as in other methods.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated

from pydantic import Field

from cl_sweep.data.batches import nth_batch
from cl_sweep.methods import Example, Method, Model, Positive, Task


@dataclass
class Mix(Method):
    share: Annotated[Positive, Field(lt=1)] = 0.2

    needs_memory = True

    def choose_batch(self, model: Model, step: int) -> Sequence[Example]:
        return [*self.task.batch(step), *mixed_in(self.memory, self.share, self.task, step)]


def mixed_in(memory: Sequence[Example], share: float, task: Task, step: int) -> list[Example]:
    if not memory:
        return []
    exact_share = Fraction(str(share))
    per_step = task.train.batch_size * exact_share / (1 - exact_share)
    # The remainder is carried from step to step, so that any share comes out right.
    draws = range(math.floor((step - 1) * per_step), math.floor(step * per_step))
    return [nth_batch(memory, 1, draw, task.seed, "mixed", task.name)[0] for draw in draws]
