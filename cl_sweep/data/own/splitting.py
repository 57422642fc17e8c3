"""Setting rows aside from training, such that all copies of an input stay on one side."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cl_sweep.data.tasks import train_order
from cl_sweep.seeds import shuffled

SPLIT_SHARE, MAX_SPLIT_ROWS = 0.2, 1000


@dataclass(frozen=True)
class SetAside:
    rows: frozenset[int] = frozenset()
    is_regrouped: bool = False  # a plain draw of rows would have parted some copies


def seeded_split(task: str, inputs: Sequence[int]) -> SetAside:
    """The rows to evaluate on. `inputs` has a number for each row, which its copies share."""
    size = min(math.ceil(SPLIT_SHARE * len(inputs)), MAX_SPLIT_ROWS)
    return _with_copies(shuffled(range(len(inputs)), "split", task), size, inputs)


def holdout(task: str, size: int, inputs: Sequence[int]) -> SetAside:
    return _with_copies(train_order(task, len(inputs))[::-1], size, inputs) if 0 < size < len(inputs) else SetAside()


def _with_copies(order: list[int], size: int, inputs: Sequence[int]) -> SetAside:
    """Takes each input in turn whose copies still fit. Without copies, that is the first `size` rows."""
    copies, taken, room = Counter(inputs), set(), size
    if len(copies) == 1:  # nothing can be kept apart, and the run warns of the overlap
        return SetAside(frozenset(order[:size]))
    for row in order:
        if inputs[row] not in taken and copies[inputs[row]] <= room:
            taken.add(inputs[row])
            room -= copies[inputs[row]]
        if not room:
            break
    taken = taken or {min((inputs[row] for row in order), key=copies.__getitem__)}
    rows = frozenset(row for row, key in enumerate(inputs) if key in taken)
    return SetAside(rows, is_regrouped=rows != set(order[:size]))
