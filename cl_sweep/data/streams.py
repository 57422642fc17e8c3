"""The tasks of a run, from whichever source its stream names."""

from dataclasses import replace
from typing import Protocol

from cl_sweep.config.run import RunSettings
from cl_sweep.data.benchmarks import Benchmark, LongSequence, SuperNI, Trace
from cl_sweep.data.demo import Demo
from cl_sweep.data.download import needs_network
from cl_sweep.data.own.source import OwnTasks
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.metrics.registry import check_scale, normalized

Checksums = dict[str, dict[str, str]]  # by task, then by split
# Beside a task's checksums in a run's identity, where the limit on tokens cuts rows that have their own instruction.
CUTS_INSTRUCTIONS = "cuts_instructions"
# Likewise, where eval.fit_answers may raise the limit on decoding.
FITS_ANSWERS = "fits_answers"
# Likewise, where a chat template gets a conversation's turns.
HAS_TURNS = "has_turns"
# Likewise, where numbers keep their signs and points under eval.normalize=punctuation.
KEEPS_SIGNS = "keeps_signs"


class Source(Protocol):
    def task_names(self, settings: RunSettings) -> list[str]: ...

    def checksums(self, settings: RunSettings, task: str) -> dict[str, str]: ...

    def load(self, settings: RunSettings, task: str, checksums: dict[str, str]) -> TextTask: ...


class Sources:
    """One for each command, so that the user's files are read once however many runs share them."""

    def __init__(self) -> None:
        self._by_name: dict[str, Source] = {
            "long_sequence": LongSequence(),
            "superni": SuperNI(),
            "trace": Trace(),
            "demo": Demo(),
            "files": OwnTasks(),
        }

    def checksums(self, settings: RunSettings) -> Checksums:
        """What identifies each task's content. No benchmark file is downloaded for this."""
        source = self._by_name[settings.stream.source]
        known = source.task_names(settings)
        for task in (*settings.tasks, *(settings.stream.held_out or ())):
            if task not in known:
                hint = did_you_mean(task, known) or f" It has {', '.join(known[:20])}."
                raise UserError(f"The stream {settings.stream.name} has no task '{task}'.{hint}")
        return {task: source.checksums(settings, task) for task in (*settings.tasks, *settings.held_out)}

    def yet_to_download(self, settings: RunSettings, checksums: Checksums) -> list[str]:
        if not isinstance(self._by_name[settings.stream.source], Benchmark):
            return []
        mirror, cache = settings.data.mirror, settings.data.cache
        return [task for task, ids in checksums.items() if any(needs_network(i, mirror, cache) for i in ids.values())]

    def load(self, settings: RunSettings, checksums: Checksums) -> list[TextTask]:
        source = self._by_name[settings.stream.source]
        marks = CUTS_INSTRUCTIONS, FITS_ANSWERS, HAS_TURNS, KEEPS_SIGNS
        of_rows = {task: {k: v for k, v in own.items() if k not in marks} for task, own in checksums.items()}
        return [_as_set(source.load(settings, *task), settings) for task in of_rows.items()]


def _as_set(task: TextTask, settings: RunSettings) -> TextTask:
    """With the settings that go before a stream's own conventions."""

    def limited(rows: tuple[TextExample, ...]) -> tuple[TextExample, ...]:
        if settings.eval.references == "best":
            return rows
        return tuple(replace(row, references=row.references[:1]) for row in rows)

    check_scale(task.metric, task.scored[0].references, task.scored[0].input)
    if settings.stream.source != "files":  # the user's own are normalised as they are read
        answers = task.labels or [row.references[0] for row in (*task.train, *task.scored)]
        task = replace(task, metric=normalized(task.metric, settings.eval.normalize, answers))
    return replace(
        task,
        template=settings.data.template or task.template,
        cut=settings.data.cut or task.cut,
        train=limited(task.train),
        scored=limited(task.scored),
        heldout=limited(task.heldout),
    )
