"""What may make a stream's scores misleading. `inspect` and a run give the same warnings, and a result keeps them."""

from collections.abc import Iterator

from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.data.encoding import EncodedTask
from cl_sweep.data.own.remarks import listing
from cl_sweep.data.tasks import TextTask
from cl_sweep.errors import UserError

# A published benchmark cannot be corrected, and most have a few such rows. They are worth a warning from this share on.
BENCHMARK_SHARE = 0.05
# Of a prompt's tokens. It is low because one unknown token can stand for a whole sentence.
UNKNOWN_SHARE = 0.2
UNREADABLE = (
    "largely in characters that the model's tokenizer does not know, so the model cannot read them. "
    "Use a model that knows them."
)
LOWEST_CEILING = 95
# A benchmark may lose so many answers, however few of its rows are evaluated.
FEW_ANSWERS = 2


def stream_warnings(settings: RunSettings) -> list[str]:
    if not (unread := settings.stream.unread):
        return []
    return [
        f"The stream has {counted(len(unread), 'data file')} that no task reads: {listing(unread)}. "
        "Name a file as stream.tasks.NAME.train, dev or test, or move it away."
    ]


def task_warnings(task: TextTask, encoded: EncodedTask | None, settings: RunSettings) -> Iterator[str]:
    """Without `encoded`, those that need no tokenizer."""
    total, is_own = len(task.scored), settings.stream.source == "files"

    def matters(rows: int) -> bool:
        return rows > 0 and (is_own or rows >= BENCHMARK_SHARE * total)

    yield from task.warnings
    if matters(task.scored_in_train):
        yield (
            f"{task.name} has {task.scored_in_train} of its {total} evaluated inputs among its train rows too, "
            "so its score partly measures memorisation."
        )
    has_no_place = "{input}" in task.template and "{instruction}" not in task.template
    if has_no_place and any(row.instruction for row in (*task.train, *task.scored)):
        yield f"{task.name} has rows with their own instruction, but data.template has no {{instruction}}."
    if encoded is None:
        return

    # `choice` reads no further than an answer's first letter.
    too_long = [len(row.answer) - 1 for row in encoded.scored if len(row.answer) - 1 > row.max_new_tokens]
    if matters(len(too_long)) and task.metric != "choice" and not task.labels:
        yield (
            f"{task.name} has {len(too_long)} of its {total} evaluated answers longer than the "
            f"{settings.eval.max_new_tokens} tokens that are decoded, so they cannot be produced whole. "
            f"eval.max_new_tokens={max(too_long)} fits them all."
        )
    if encoded.ceiling < 100:
        yield f"{_loses_answers(encoded)}."
    if matters(unread := _unreadable(encoded)):
        yield f"{task.name} has {unread} of its {total} evaluated inputs {UNREADABLE}"


def check_it_can_be_scored(task: EncodedTask, settings: RunSettings) -> None:
    lost = round((100 - task.ceiling) / 100 * len(task.scored))
    if task.ceiling < LOWEST_CEILING and (settings.stream.source == "files" or lost > FEW_ANSWERS):
        raise UserError(f"{_loses_answers(task)}, so it cannot be scored.\n{_lost_answer(task)}")
    if 2 * _unreadable(task) > len(task.scored):
        raise UserError(f"{task.name} cannot be scored: most of its inputs are {UNREADABLE}")


def _loses_answers(task: EncodedTask) -> str:
    return (
        f"{task.name} has a ceiling of {task.ceiling:g}: not all of its right answers pass through the model's "
        "tokenizer and the metric"
    )


def _lost_answer(task: EncodedTask) -> str:
    row = min(task.scored, key=lambda row: row.score(task.decode(row.answer[:-1])))
    answer, output = row.references[0], task.decode(row.answer[:-1])
    if row.score(output) < row.score(answer):
        return f"The tokenizer makes {output[:60]!r} of {answer[:60]!r}. Use another model, or leave the task out."
    return f"{row.metric} gives the right answer {answer[:60]!r} a score of {row.score(answer):g}. Use another metric."


def _unreadable(task: EncodedTask) -> int:
    return sum(row.prompt.count(task.unknown_token) >= UNKNOWN_SHARE * len(row.prompt) for row in task.scored)
