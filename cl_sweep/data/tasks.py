"""A task as text, and the choice of the rows that a run uses."""

from dataclasses import dataclass, replace

from cl_sweep.errors import UserError
from cl_sweep.metrics import Metric
from cl_sweep.seeds import shuffled


@dataclass(frozen=True)
class Example:
    id: str
    input: str
    references: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    name: str
    instruction: str
    metric: Metric
    labels: tuple[str, ...]  # from the whole train file; empty for free text
    train: tuple[Example, ...]
    scored: tuple[Example, ...]
    heldout: tuple[Example, ...] = ()
    notes: tuple[str, ...] = ()


def label_set(train: tuple[Example, ...]) -> tuple[str, ...]:
    return tuple(sorted({example.references[0] for example in train}))


def select_rows(task: Task, train_limit: int | None, holdout: int, eval_limit: int | None) -> Task:
    """The choice depends on the task's name alone, so all seeds, orders and methods see the same rows."""
    if holdout >= len(task.train):
        raise UserError(
            f"data.holdout={holdout} leaves {task.name} nothing to train on: it has {len(task.train)} rows. Lower it."
        )
    rows = shuffled(task.train, "train rows", task.name)
    # Taken from the far end, the holdout uses up the rows beyond the limit first.
    available, heldout = rows[: len(rows) - holdout], rows[len(rows) - holdout :]
    chosen = sorted(shuffled(range(len(task.scored)), "scored rows", task.name)[:eval_limit])
    return replace(
        task,
        train=tuple(available[:train_limit]),
        heldout=tuple(heldout),
        scored=tuple(task.scored[row] for row in chosen),
    )
