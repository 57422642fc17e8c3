"""The tasks of a run, from a built-in stream or from the user's files.

The user's tasks are read when a run is planned, and the rows that it uses are kept in the cache. So a queued job needs
neither the files nor a network, and editing a file cannot change it.
"""

import hashlib
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cl_sweep.config.run import RunSettings
from cl_sweep.data import benchmarks
from cl_sweep.data.download import needs_network
from cl_sweep.data.own.task import read_task
from cl_sweep.data.tasks import Selection, TextTask
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.files import write_atomically
from cl_sweep.metrics.registry import check_scale

Checksums = dict[str, dict[str, str]]  # by task, then by split
TASK = TypeAdapter(TextTask)


class Sources:
    """One for each command, so that the user's files are read once however many runs share them."""

    def __init__(self) -> None:
        self._read: dict[Path, dict[str, str]] = {}

    def checksums(self, settings: RunSettings) -> Checksums:
        """What identifies each task's content. No benchmark file is downloaded for this."""
        stream = settings.stream
        known = list(stream.tasks) if stream.source == "files" else benchmarks.task_names(stream.source)
        for task in (*settings.tasks, *(stream.held_out or ()), *(stream.epochs or ())):
            if task not in known:
                hint = did_you_mean(task, known) or f" It has {', '.join(known[:20])}."
                raise UserError(f"The stream {stream.name} has no task '{task}'.{hint}")
        find = self._own_checksums if stream.source == "files" else benchmarks.checksums
        return {task: find(settings, task) for task in (*settings.tasks, *settings.held_out)}

    def yet_to_download(self, settings: RunSettings, checksums: Checksums) -> list[str]:
        if settings.stream.source in ("files", "demo"):
            return []
        mirror, cache = settings.data.mirror, settings.data.cache
        return [task for task, ids in checksums.items() if any(needs_network(it, mirror, cache) for it in ids.values())]

    def load(self, settings: RunSettings, checksums: Checksums) -> list[TextTask]:
        if settings.stream.source == "files":
            return [_as_set(_kept_task(settings, *task), settings) for task in checksums.items()]
        return [_as_set(benchmarks.load(settings, task), settings) for task in checksums]

    def _own_checksums(self, settings: RunSettings, name: str) -> dict[str, str]:
        if (key := _kept_path(settings, name, {})) not in self._read:
            self._read[key] = _read_and_keep(settings, name)[1]
        return self._read[key]


def _kept_task(settings: RunSettings, name: str, marked: dict[str, str]) -> TextTask:
    checksums = {key: value for key, value in marked.items() if key in ("train", "dev", "test", "reading")}
    try:
        return TASK.validate_json(_kept_path(settings, name, checksums).read_bytes())
    except (FileNotFoundError, ValidationError):
        task, now = _read_and_keep(settings, name)
    if now != checksums:
        raise UserError(f"The files of {name} have changed since this run was planned. Start it again.")
    return task


def _read_and_keep(settings: RunSettings, name: str) -> tuple[TextTask, dict[str, str]]:
    own, selection = settings.stream.tasks[name], Selection.of(settings, name)
    task, checksums = read_task(name, own, settings.eval.split, settings.eval.normalize, selection)
    write_atomically(_kept_path(settings, name, checksums), TASK.dump_json(task))
    return task, checksums


def _kept_path(settings: RunSettings, name: str, checksums: dict[str, str]) -> Path:
    """The files' paths count too: two folders with the same rows need not have the same notes and warnings."""
    how = settings.stream.tasks[name], settings.eval.split, settings.eval.normalize, Selection.of(settings, name)
    key = ascii((name, how, sorted(checksums.items())))
    return settings.data.cache / "tasks" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def _as_set(task: TextTask, settings: RunSettings) -> TextTask:
    """With the settings that go before a stream's own conventions."""
    check_scale(task.metric, task.scored[0].references, task.scored[0].input)
    if settings.eval.references == "first":
        parts = task.train, task.scored, task.holdout
        train, scored, aside = (tuple(replace(row, references=row.references[:1]) for row in rows) for rows in parts)
        task = replace(task, train=train, scored=scored, holdout=aside)
    return replace(task, template=settings.data.template or task.template, cut=settings.data.cut or task.cut)
