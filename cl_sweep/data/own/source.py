"""The user's tasks are read when a run is planned, and the rows it uses are kept in the cache.

So a queued job needs neither the files nor a network, and editing a file cannot change it.
"""

import hashlib
import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cl_sweep.config.run import RunSettings
from cl_sweep.data.own.reading import TaskReader
from cl_sweep.data.tasks import Selection, TextTask
from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically

TASK = TypeAdapter(TextTask)


class OwnTasks:
    def __init__(self) -> None:
        self._checksums: dict[tuple[Path, str], dict[str, str]] = {}

    def task_names(self, settings: RunSettings) -> list[str]:
        return list(settings.stream.tasks)

    def checksums(self, settings: RunSettings, task: str) -> dict[str, str]:
        key = settings.data.cache, _how_read(settings, task)
        if key not in self._checksums:
            self._checksums[key] = self._read(settings, task)[1]
        return self._checksums[key]

    def load(self, settings: RunSettings, task: str, checksums: dict[str, str]) -> TextTask:
        try:
            return TASK.validate_json(_kept_path(settings, task, checksums).read_bytes())
        except (FileNotFoundError, ValidationError):
            loaded, now = self._read(settings, task)
        if now != checksums:
            raise UserError(f"The files of {task} have changed since this run was planned. Start it again.")
        return loaded

    def _read(self, settings: RunSettings, name: str) -> tuple[TextTask, dict[str, str]]:
        reader = TaskReader(name, settings.stream.tasks[name], settings.eval.normalize)
        task, checksums = reader.read(settings.eval.split, Selection.of(settings, name))
        write_atomically(_kept_path(settings, name, checksums), TASK.dump_json(task))
        return task, checksums


def _how_read(settings: RunSettings, task: str) -> str:
    """With the files' paths: two folders with the same rows need not have the same notes and warnings."""
    evaluation = settings.eval.split, settings.eval.normalize
    return repr((task, settings.stream.tasks[task], evaluation, Selection.of(settings, task)))


def _kept_path(settings: RunSettings, task: str, checksums: dict[str, str]) -> Path:
    key = json.dumps([_how_read(settings, task), checksums], sort_keys=True)
    return settings.data.cache / "tasks" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
