"""Writes a run's events to its trace and its predictions, and makes sure that what was written is still there."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically
from cl_sweep.store.folder import RunFolder
from cl_sweep.train.loop import Event, Runner


@dataclass
class Written:
    """A checkpoint holds this, with SHA-256 checksums."""

    trace_bytes: int = 0
    trace: str = hashlib.sha256().hexdigest()
    predictions: dict[str, str] = field(default_factory=dict)  # by path in the run folder


def damaged(path: Path, how: str = "is not as the run wrote it") -> UserError:
    return UserError(
        f"{path} {how if path.is_file() else 'is missing'}, so the result would have a hole.\n"
        "Restore it from a backup, or delete this run's checkpoint files to start the run again."
    )


class Recorder:
    """Events wait in memory until `flush`, and a resumed run drops what was written after its checkpoint."""

    def __init__(self, folder: RunFolder, runner: Runner, written: Written) -> None:
        self.folder, self.runner, self.written = folder, runner, written
        self.lines: list[str] = []
        if not written.trace_bytes:
            folder.trace_path.touch()
        self.trace_checksum = hashlib.sha256(self.verify())
        os.truncate(folder.trace_path, written.trace_bytes)

    def verify(self) -> bytes:
        """Returns the trace as far as it is vouched for."""
        path, written = self.folder.trace_path, self.written
        if not path.is_file() or path.stat().st_size < written.trace_bytes:
            raise damaged(path, "is shorter than its checkpoint says")
        trace = path.read_bytes()[: written.trace_bytes]
        if hashlib.sha256(trace).hexdigest() != written.trace:
            raise damaged(path)
        for name, checksum in written.predictions.items():
            path = self.folder.path / name
            if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
                raise damaged(path)
        return trace

    def __call__(self, event: Event) -> None:
        if "predictions" in event:
            stage = -1 if self.runner.cursor.phase == "zero_shot" else self.runner.cursor.stage
            path = self.folder.predictions_path(stage, self.runner.column, event["scored"])
            content = "".join(json.dumps(row) + "\n" for row in event["predictions"]).encode()
            write_atomically(path, content)
            self.written.predictions[str(path.relative_to(self.folder.path))] = hashlib.sha256(content).hexdigest()
        self.lines.append(json.dumps({key: value for key, value in event.items() if key != "predictions"}) + "\n")

    def flush(self) -> Written:
        content, self.lines = "".join(self.lines).encode(), []
        with self.folder.trace_path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self.trace_checksum.update(content)
        self.written.trace_bytes += len(content)
        self.written.trace = self.trace_checksum.hexdigest()
        return self.written
