"""Choosing the probes: a few examples of earlier tasks, on which cues measure forgetting."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from cl_sweep.data.encoding import Example
from cl_sweep.methods.interface.memory import take_in_turn
from cl_sweep.methods.interface.task import Task
from cl_sweep.seeds import shuffled


def unreplayed_rows(old_tasks: Sequence[Task], memory: Iterable[Example], count: int) -> list[Example]:
    """Each old task's share of `count`, from its training rows that are not in the memory.

    A share only shrinks as tasks are added, and its rows come in one order, so a run need keep no others.
    """
    # By prompt, since a task may repeat a row, and a memory may hold copies.
    replayed = {example.prompt for example in memory}
    rows = []
    for task in old_tasks:
        order = shuffled(task.examples, task.seed, "probe rows", task.name)
        rows += [row for row in order if row.prompt not in replayed][: math.ceil(count / len(old_tasks))]
    return rows


def draw_probes(pool: Iterable[Example], count: int, seed: int, next_task: str) -> list[Example]:
    """Spread over the old tasks, and so is any leading part of the list, such as the KL probes."""
    by_task = defaultdict(list)
    for example in pool:
        by_task[example.task].append(example)
    return take_in_turn(by_task, count, seed, "probes", next_task)
