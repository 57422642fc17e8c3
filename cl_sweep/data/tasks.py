"""A task as text, and the choice of the rows that a run uses."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from cl_sweep.config.run import RunSettings
from cl_sweep.errors import UserError
from cl_sweep.metrics.scorers import folded
from cl_sweep.seeds import shuffled

Turn = tuple[str, str]  # who speaks, and what


@dataclass(frozen=True, slots=True)
class TextExample:
    id: str
    input: str
    references: tuple[str, ...]
    instruction: str = ""  # its own, after the task's
    where: str = ""  # its file and row, for messages
    turns: tuple[Turn, ...] = ()  # of a conversation; a chat template gets these for the two texts above
    choices: tuple[str, ...] = ()  # those that the input lists by letter
    goes_on: bool = False  # raw text that stops before its document's end

    @property
    def input_key(self) -> str:
        """The same for copies of an input, also if they differ in case or spacing."""
        return " ".join(folded(f"{self.instruction} {self.input}").split())


@dataclass(frozen=True)
class TextTask:
    name: str
    instruction: str
    metric: str
    labels: tuple[str, ...]  # from the whole train file; empty for free text
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # these are published with a result, so they quote no row and no label
    train: tuple[TextExample, ...] = ()
    scored: tuple[TextExample, ...] = ()
    holdout: tuple[TextExample, ...] = ()
    train_rows: int = 0  # before any limit
    scored_rows: int = 0
    scored_in_train: int = 0  # scored examples whose input occurs anywhere in the train rows
    template: str = "plain"
    cut: str = "middle"  # where a long input loses tokens
    is_whole_prompt: bool = False  # the files hold instruction and input as one text, and a metric gets it so
    window_limits: tuple[int | None, ...] = ()  # for train, scored and holdout, if their rows are raw text


@dataclass
class Remarks:
    """What a run says, once, about how it read a task. `key` is the task's setting that changes the matter."""

    task: str
    notes: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)

    def note(self, text: str, key: str = "") -> None:
        self.notes[f"{self.task} {text}" + (key and f"; {self.key(key)}= changes that")] = None

    def warn(self, text: str, key: str = "") -> None:
        self.warnings[f"{self.task} {text}." + (key and f" Settle it with {self.key(key)}.")] = None

    def key(self, name: str) -> str:
        return f"stream.tasks.{self.task}.{name}"


@dataclass(frozen=True)
class Selection:
    train_limit: int | None
    holdout: int
    eval_limit: int | None
    scores_holdout: bool = False
    in_file_order: bool = False

    @staticmethod
    def of(settings: RunSettings, task: str) -> "Selection":
        if task in settings.held_out:
            return Selection(train_limit=0, holdout=0, eval_limit=settings.eval.limit)
        limits = settings.train.limit, settings.data.holdout, settings.eval.limit
        return Selection(*limits, settings.eval.split == "holdout", settings.train.shuffle == "torch")


def train_order(name: str, rows: int) -> list[int]:
    """The limit takes rows from the start. The holdout takes them from the end, so first those beyond the limit."""
    return shuffled(range(rows), "train rows", name)


def set_aside(rows: Sequence[TextExample], order: list[int], size: int) -> tuple[set[int], bool]:
    """Takes each input in turn whose copies all fit. It also tells if that is other than the first `size` rows."""
    inputs = [hash(row.input_key) for row in rows]
    copies, taken, room = Counter(inputs), set(), size
    if len(copies) == 1:  # nothing can be kept apart, and the run warns of the overlap
        return set(order[:size]), False
    for key in dict.fromkeys(inputs[at] for at in order):
        if copies[key] <= room:
            taken.add(key)
            room -= copies[key]
    taken = taken or {min((inputs[at] for at in order), key=copies.__getitem__)}
    aside = {at for at, key in enumerate(inputs) if key in taken}
    return aside, aside != set(order[:size])


def holdout_with_copies(name: str, train: Sequence[TextExample], size: int) -> tuple[set[int] | None, bool]:
    """As `set_aside`, for the holdout. None leaves it to `select_rows`, which also refuses one that is too large."""
    if not 0 < size < len(train):
        return None, False
    return set_aside(train, train_order(name, len(train))[::-1], size)


def select_rows(
    task: TextTask,
    train: Sequence[TextExample],
    scored: Sequence[TextExample],
    selection: Selection,
    holdout: Collection[int] | None = None,
) -> TextTask:
    """The choice depends on the task's name alone, so all seeds, orders and methods see the same rows."""
    if selection.holdout >= len(train) and selection.train_limit != 0:
        raise UserError(f"data.holdout={selection.holdout} takes all {len(train)} rows of {task.name}. Lower it.")
    order, limit = train_order(task.name, len(train)), selection.eval_limit
    holdout = set(order[len(order) - selection.holdout :]) if holdout is None else holdout
    rows = [at for at in order if at not in holdout][: selection.train_limit]
    trained = tuple(train[at] for at in (sorted(rows) if selection.in_file_order else rows))
    aside = tuple(train[at] for at in order if at in holdout)
    if selection.scores_holdout:
        # No row is both scored and a probe, or a method that reads its probes would see what it is judged on.
        scored, chosen, aside = aside, aside[:limit], aside[len(aside[:limit]) :]
    else:
        chosen = tuple(scored[at] for at in sorted(shuffled(range(len(scored)), "scored rows", task.name)[:limit]))
    train_keys = (row.input_key for row in (trained if selection.scores_holdout else train))
    seen = {row.input_key for row in chosen}.intersection(train_keys)
    task = replace(task, train_rows=len(train), scored_rows=len(scored), train=trained, holdout=aside, scored=chosen)
    return replace(task, scored_in_train=sum(row.input_key in seen for row in chosen))
