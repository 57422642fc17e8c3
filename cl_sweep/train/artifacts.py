"""What a run leaves beside its result: adapters, and the inputs that a metric may need to evaluate it again."""

import json
import shutil
from pathlib import Path

from cl_sweep.files import write_atomically
from cl_sweep.metrics.registry import find_scorer, reads_source
from cl_sweep.model.adapter import are_equal
from cl_sweep.model.saving import save_adapter
from cl_sweep.store.folder import slug
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.loop import Event, Runner


def save_evaluated_adapters(run: PlannedRun, runner: Runner, root: Path) -> None:
    """The weights that were last evaluated: one adapter, or one for each task if they differ."""
    adapter, evaluated = runner.learner.adapter, runner.evaluated_weights
    first = next(iter(evaluated.values()), adapter.snapshot(adapter.weights))
    if all(are_equal(weights, first) for weights in evaluated.values()):
        folders = {root: first}
    else:
        folders = {
            root / run.folder.task_adapter_path(at, run.settings.tasks[at]).name: evaluated[at] for at in evaluated
        }
    shutil.rmtree(root, ignore_errors=True)
    # A hub name works on any machine; other models are named by their folder.
    base_model = run.settings.model.path if run.model_revision else str(run.model_folder)
    for folder, weights in folders.items():
        with adapter.using(weights):
            save_adapter(adapter, folder, base_model, run.model_revision)


def keep_adapter(run: PlannedRun, runner: Runner, event: Event) -> None:
    """A listener that saves the adapter as a stage's last task is evaluated."""
    if event["event"] == "score" and runner.cursor.phase == "score" and runner.column == runner.columns[-1]:
        name = f"after-{runner.cursor.stage + 1:02d}-{slug(runner.stage.name)}"
        save_evaluated_adapters(run, runner, run.kept_adapters_path / name)


def save_sources(run: PlannedRun, runner: Runner) -> None:
    """Label tasks are the largest, and have no use for them unless their metric does."""
    for column, task in enumerate(runner.tasks):
        if not task.labels or reads_source(find_scorer(task.scored[0].metric)):
            lines = [json.dumps({"id": example.id, "source": example.source}) + "\n" for example in task.scored]
            write_atomically(run.folder.sources_path(column, task.name), "".join(lines).encode())
