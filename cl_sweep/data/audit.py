"""What may make a stream's scores misleading. `inspect` and a run give the same warnings, and a result keeps them."""

from collections.abc import Iterator

from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.data.encoding import EncodedTask
from cl_sweep.data.tasks import TextTask
from cl_sweep.errors import UserError

BENCHMARK_SHARE = 0.05  # a benchmark cannot be corrected, and most have a few faulty rows
UNKNOWN_SHARE = 0.2  # of a prompt's tokens; it is low because one unknown token can stand for a whole sentence
LOWEST_CEILING, FEW_ANSWERS = 95, 2  # a benchmark may lose so many answers, however few of its rows are evaluated
LOSES_ANSWERS = "not all of its right answers pass through the model's tokenizer and the metric"
UNREADABLE = "largely in characters that the model's tokenizer lacks, so the model cannot read them. Use another model."


def stream_warnings(settings: RunSettings) -> list[str]:
    unread = settings.stream.unread
    found = f"The stream has {counted(len(unread), 'data file')} that no task reads: {', '.join(unread[:20])}."
    return [f"{found} Name a file as stream.tasks.NAME.train, dev or test, or move it away."] if unread else []


def task_warnings(task: TextTask, encoded: EncodedTask | None, settings: RunSettings) -> Iterator[str]:
    """Without `encoded`, those that need no tokenizer."""
    name, of_all = task.name, f"of its {len(task.scored)} evaluated"
    enough = 1 if settings.stream.source == "files" else BENCHMARK_SHARE * len(task.scored)
    yield from task.warnings
    if (seen := task.scored_in_train) >= enough:
        yield f"{name} has {seen} {of_all} inputs among its train rows too, so its score partly measures memorisation."
    has_no_place = "{input}" in task.template and "{instruction}" not in task.template
    if has_no_place and any(row.instruction for row in (*task.train, *task.scored)):
        yield f"{name} has rows with their own instruction, but data.template has no {{instruction}}."
    if encoded is None:
        return
    decoded = (row for row in encoded.scored if not row.is_raw_text)
    too_long = [len(row.answer) - 1 for row in decoded if len(row.answer) - 1 > row.max_new_tokens]
    if len(too_long) >= enough and task.metric != "choice" and not task.labels:  # `choice` reads just the first letter
        yield (
            f"{name} has {len(too_long)} {of_all} answers longer than the {settings.eval.max_new_tokens} tokens that "
            f"are decoded, so they cannot be produced whole. eval.max_new_tokens={max(too_long)} fits them all."
        )
    if encoded.ceiling < 100:
        yield f"{name} has a ceiling of {encoded.ceiling:g}: {LOSES_ANSWERS}."
    if (unreadable := _unreadable(encoded)) >= enough:
        yield f"{name} has {unreadable} {of_all} inputs {UNREADABLE}"


def check_it_can_be_scored(task: EncodedTask, settings: RunSettings) -> None:
    lost = round((100 - task.ceiling) / 100 * len(task.scored))
    if task.ceiling < LOWEST_CEILING and (settings.stream.source == "files" or lost > FEW_ANSWERS):
        row = min(task.scored, key=lambda row: row.score(task.decode(row.answer[:-1])))
        answer, output = row.references[0], task.decode(row.answer[:-1])
        if row.score(output) < row.score(answer):
            cause = f"The tokenizer makes {output[:60]!r} of {answer[:60]!r}. Use another model, or leave the task out."
        else:
            cause = f"{row.metric} scores the right answer {answer[:60]!r} as {row.score(answer):g}. Set another."
        raise UserError(f"{task.name} has a ceiling of {task.ceiling:g}, so it cannot be scored.\n{cause}")
    if 2 * _unreadable(task) > len(task.scored):
        raise UserError(f"{task.name} cannot be scored: most of its inputs are {UNREADABLE}")
    needs_holdout = settings.schedule.probe and settings.schedule.probe.source == "heldout"
    if needs_holdout and task.train and task.train[0].is_raw_text and not task.holdout:
        raise UserError(f"{task.name} has too few documents to hold out probes as well. Use probe.source=train.")


def _unreadable(task: EncodedTask) -> int:
    return sum(row.given.count(task.unknown_token) >= UNKNOWN_SHARE * len(row.given) for row in task.scored)
