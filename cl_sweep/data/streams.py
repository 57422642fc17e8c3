"""The tasks of a run, from whichever source its stream names."""

from typing import Protocol

from cl_sweep.config import DataSettings, RunSettings
from cl_sweep.data.benchmarks import LongSequence, SuperNI
from cl_sweep.data.demo import Demo
from cl_sweep.data.tasks import Task, select_rows
from cl_sweep.errors import UserError


class Source(Protocol):
    def task_names(self) -> list[str]: ...

    def checksums(self, task: str, split: str) -> dict[str, str]: ...

    def load(self, task: str, split: str, data: DataSettings) -> Task: ...


SOURCES: dict[str, Source] = {"long_sequence": LongSequence(), "superni": SuperNI(), "demo": Demo()}


def data_checksums(settings: RunSettings) -> dict[str, dict[str, str]]:
    """What identifies each task's content. Nothing is downloaded."""
    source = SOURCES[settings.stream.source]
    for task in settings.tasks:
        if task not in source.task_names():
            raise UserError(
                f"stream={settings.stream.name} has no task '{task}'. It has {', '.join(source.task_names())}."
            )
    return {task: source.checksums(task, settings.eval.split) for task in settings.tasks}


def load_task(settings: RunSettings, name: str) -> Task:
    task = SOURCES[settings.stream.source].load(name, settings.eval.split, settings.data)
    return select_rows(task, settings.train.limit, settings.data.holdout, settings.eval.limit)
