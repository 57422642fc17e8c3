"""A task as text, and the choice of the rows that a run uses."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from cl_sweep.config.run import RunSettings
from cl_sweep.errors import UserError
from cl_sweep.metrics import Metric
from cl_sweep.metrics.matching import folded
from cl_sweep.seeds import shuffled

Turn = tuple[str, str]  # who speaks, and what


@dataclass(frozen=True)
class TextExample:
    id: str
    input: str
    references: tuple[str, ...]
    instruction: str = ""  # its own, after the task's
    where: str = ""  # its file and row, for messages
    turns: tuple[Turn, ...] = ()  # of a conversation; a chat template gets these for the two texts above


@dataclass(frozen=True)
class TextTask:
    name: str
    instruction: str
    metric: Metric
    labels: tuple[str, ...]  # from the whole train file; empty for free text
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # these are published with a result, so they quote no row and no label
    train: tuple[TextExample, ...] = ()
    scored: tuple[TextExample, ...] = ()
    heldout: tuple[TextExample, ...] = ()
    train_rows: int = 0  # before any limit
    scored_rows: int = 0
    scored_in_train: int = 0  # scored examples whose input occurs anywhere in the train rows
    template: str = "plain"
    cut: str = "middle"  # where a long input loses tokens
    is_whole_prompt: bool = False  # the files hold instruction and input as one text, and a metric gets it so


@dataclass(frozen=True)
class Selection:
    train_limit: int | None
    holdout: int
    eval_limit: int | None
    scores_holdout: bool = False

    @staticmethod
    def of(settings: RunSettings, task: str) -> "Selection":
        if task in settings.held_out:
            return Selection(train_limit=0, holdout=0, eval_limit=settings.eval.limit)
        scores_holdout = settings.eval.split == "holdout"
        return Selection(settings.train.limit, settings.data.holdout, settings.eval.limit, scores_holdout)


def label_set(train: Sequence[TextExample]) -> tuple[str, ...]:
    return tuple(sorted({example.references[0] for example in train}))


def input_key(instruction: str, text: str) -> str:
    """The same for copies of an input, also if they differ in case or spacing."""
    return " ".join(folded(f"{instruction} {text}").split())


def train_order(name: str, rows: int) -> list[int]:
    """The limit takes rows from the start. The holdout takes them from the end, so first those beyond the limit."""
    return shuffled(range(rows), "train rows", name)


def select_rows(
    task: TextTask,
    train: Iterable[TextExample],
    train_rows: int,
    scored: Iterable[TextExample],
    scored_rows: int,
    selection: Selection,
    holdout: Collection[int] | None = None,
) -> TextTask:
    """The choice depends on the task's name alone, so all seeds, orders and methods see the same rows."""
    available = train_rows - selection.holdout
    if available < 1 and selection.train_limit != 0:
        raise UserError(
            f"data.holdout={selection.holdout} leaves {task.name} nothing to train on: it has {train_rows} rows. "
            "Lower it."
        )
    scored_choice = set(shuffled(range(scored_rows), "scored rows", task.name)[: selection.eval_limit])
    chosen = tuple(example for row, example in enumerate(scored) if row in scored_choice)

    order = train_order(task.name, train_rows)
    if holdout is not None:
        order.sort(key=holdout.__contains__)
        available = train_rows - len(holdout)
    train_choice, heldout_choice = order[:available][: selection.train_limit], order[available:]
    wanted, kept = {*train_choice, *heldout_choice}, {}
    unseen = Counter(input_key(example.instruction, example.input) for example in chosen)
    for row, example in enumerate(train):
        unseen.pop(input_key(example.instruction, example.input), None)
        if row in wanted:
            kept[row] = example
    task = replace(
        task,
        train=tuple(kept[row] for row in train_choice),
        heldout=tuple(kept[row] for row in heldout_choice),
        scored=chosen,
        train_rows=train_rows,
        scored_rows=scored_rows,
        scored_in_train=len(chosen) - unseen.total(),
    )
    return _scoring_holdout(task, selection.eval_limit) if selection.scores_holdout else task


def _scoring_holdout(task: TextTask, limit: int | None) -> TextTask:
    """No row is both scored and a probe, or a method that reads its probes would see what it is judged on."""
    scored = task.heldout[:limit]
    trained = {input_key(example.instruction, example.input) for example in task.train}
    return replace(
        task,
        scored=scored,
        heldout=task.heldout[len(scored) :],
        scored_rows=len(task.heldout),
        scored_in_train=sum(input_key(example.instruction, example.input) in trained for example in scored),
    )
