"""What may make a stream's scores misleading. `inspect` and a run give the same warnings, and a result keeps them."""

from collections.abc import Iterator

from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.data.encoding import EncodedTask
from cl_sweep.data.own.remarks import listing
from cl_sweep.data.tasks import TextTask

# A published benchmark cannot be corrected, and most have a few such rows. They are worth a warning from this share on.
BENCHMARK_SHARE = 0.05
# Of a prompt's tokens. It is low because one unknown token can stand for a whole sentence.
UNKNOWN_SHARE = 0.2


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
    if matters(unknown := sum(encoded.unknown_token in row.answer[:-1] for row in encoded.scored)):
        yield (
            f"{task.name} has {unknown} of its {total} evaluated answers with characters that the model's tokenizer "
            "does not know, so they can never be produced. Use a model that knows them."
        )
    prompts = [row.prompt for row in encoded.scored]
    if matters(unread := sum(ids.count(encoded.unknown_token) >= UNKNOWN_SHARE * len(ids) for ids in prompts)):
        yield (
            f"{task.name} has {unread} of its {total} evaluated inputs largely in characters that the model's "
            "tokenizer does not know, so the model cannot read them. Use a model that knows them."
        )
