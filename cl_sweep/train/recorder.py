"""Writes a run's events to its folder, and makes sure that what was written is still there."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically
from cl_sweep.metrics.registry import find_scorer, reads_source
from cl_sweep.model.adapter import are_equal
from cl_sweep.store.folder import slug
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.loop import Event, Runner


@dataclass
class Written:
    """A checkpoint holds this, with SHA-256 checksums."""

    trace_bytes: int = 0
    trace: str = hashlib.sha256().hexdigest()
    predictions: dict[str, str] = field(default_factory=dict)  # by path in the run folder


def _damaged(path: Path, how: str = "is not as the run wrote it") -> UserError:
    return UserError(
        f"{path} {how if path.is_file() else 'is missing'}, so the result would have a hole.\n"
        "Restore it from a backup, or delete this run's checkpoint files to start the run again."
    )


class Recorder:
    """Events wait in memory until `flush`, and a resumed run drops what was written after its checkpoint."""

    def __init__(self, run: PlannedRun, runner: Runner, written: Written) -> None:
        self.run, self.folder, self.runner, self.written = run, run.folder, runner, written
        self.lines: list[str] = []
        if not written.trace_bytes:
            self.folder.trace_path.touch()
        self.trace_checksum = hashlib.sha256(self.verify())
        os.truncate(self.folder.trace_path, written.trace_bytes)

    def verify(self) -> bytes:
        """Returns the trace as far as it is vouched for."""
        path, written = self.folder.trace_path, self.written
        if not path.is_file() or path.stat().st_size < written.trace_bytes:
            raise _damaged(path, "is shorter than its checkpoint says")
        trace = path.read_bytes()[: written.trace_bytes]
        if hashlib.sha256(trace).hexdigest() != written.trace:
            raise _damaged(path)
        for name, checksum in written.predictions.items():
            path = self.folder.path / name
            if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
                raise _damaged(path)
        return trace

    def __call__(self, event: Event) -> None:
        if "predictions" in event:
            runner = self.runner
            stage = -1 if runner.cursor.phase == "zero_shot" else runner.cursor.stage
            path = self.folder.predictions_path(stage, runner.column, event["scored"])
            content = "".join(json.dumps(row) + "\n" for row in event["predictions"]).encode()
            write_atomically(path, content)
            self.written.predictions[str(path.relative_to(self.folder.path))] = hashlib.sha256(content).hexdigest()
            if self.run.settings.checkpoint.keep_adapters and stage >= 0 and runner.column == runner.columns[-1]:
                self._save_adapters(self.folder.kept_adapters_path / f"after-{stage + 1:02d}-{slug(runner.stage.name)}")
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

    def finish(self) -> None:
        self.flush()
        self.verify()
        self._save_adapters(self.folder.adapter_path)
        # For metrics that read the input. Label tasks are the largest, and seldom have one.
        for column, task in enumerate(self.runner.tasks):
            if not task.labels or reads_source(find_scorer(task.scored[0].metric)):
                lines = [json.dumps({"id": example.id, "source": example.source}) + "\n" for example in task.scored]
                write_atomically(self.folder.sources_path(column, task.name), "".join(lines).encode())

    def _save_adapters(self, root: Path) -> None:
        """The weights that were last evaluated: one adapter, or one for each task if they differ."""
        run, adapter, evaluated = self.run, self.runner.learner.adapter, self.runner.evaluated_weights
        first = next(iter(evaluated.values()), None) or adapter.snapshot(adapter.weights)
        folders = {
            root / run.folder.task_adapter_path(at, run.settings.tasks[at]).name: evaluated[at] for at in evaluated
        }
        if all(are_equal(weights, first) for weights in evaluated.values()):
            folders = {root: first}
        shutil.rmtree(root, ignore_errors=True)
        # A hub name works on any machine; other models are named by their folder.
        base_model = run.settings.model.path if run.model_revision else str(run.model_folder)
        for folder, weights in folders.items():
            with adapter.using(weights):
                adapter.save(folder, self.runner.learner.tokenizer, base_model, run.model_revision)
