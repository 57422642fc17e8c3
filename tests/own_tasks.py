"""Reading the user's tasks without composing a whole run, which is many times quicker."""

import json

import pytest
from helpers import plan

from cl_sweep.config.stream import StreamSettings
from cl_sweep.data.audit import stream_warnings, task_warnings
from cl_sweep.data.own.stream import describe_stream
from cl_sweep.data.own.task import read_task
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import Selection
from cl_sweep.errors import UserError


def stream(root):
    return "stream=files", f"stream.path={root}"


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def described(root, **keys):
    return StreamSettings(**describe_stream({"path": str(root), **keys}))


def reading(root, name="t", split="test", holdout=0, normalize=None, **keys):
    """The task and its checksums."""
    settings = described(root, **keys)
    selection = Selection(0 if name in settings.held_out else None, holdout, None)
    return read_task(name, settings.tasks[name], split, normalize, selection)


def read(root, split="test", **keys):
    return {name: reading(root, name, split, **keys)[0] for name in described(root, **keys).tasks}


def fault(root, **keys):
    with pytest.raises(UserError) as raised:
        read(root, **keys)
    assert len(str(raised.value).splitlines()) <= 2
    return str(raised.value)


def everything(task):
    """In the order of the files."""
    return tuple(sorted((*task.train, *task.scored), key=lambda row: (len(row.id), row.id)))


def warnings_of(root, *overrides):
    [run] = plan(*stream(root), *overrides)
    tasks = Sources().load(run.settings, run.checksums)
    return stream_warnings(run.settings) + [text for task in tasks for text in task_warnings(task, None, run.settings)]
