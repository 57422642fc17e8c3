"""Carries one run out in several ways, and finds the first step at which any of them differs from the first."""

import gc
import hashlib
import logging
import multiprocessing
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cl_sweep.config.method import MethodSettings, ScheduleSettings
from cl_sweep.errors import UserError, explain
from cl_sweep.findings import Finding
from cl_sweep.provenance import PACKAGE
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.attempt import Attempt
from cl_sweep.train.loop import Runner
from cl_sweep.train.signals import StopRequest

Place = tuple[int, str, bool]  # a stage, a phase, and whether the phase is under way

PHASES = {
    "zero_shot": "the untrained model's evaluation",
    "start": "a task's start",
    "train": "training",
    "replay": "a replay pass",
    "end": "a task's end",
    "score": "evaluation",
}
EVENTS = {
    "step": "step {step} of {task}",
    "replay": "the replay after step {step} of {task}",
    "score": "the evaluation of {scored} after {task}",
    "warning": "a warning in {task}",
}
RANDOMNESS = "Take random numbers from task.random(...), and keep state in the method's own attributes."
STATE = "Keep state in the method's own attributes, not in a module or a class."


class Failure(Exception):
    pass


def findings(run: PlannedRun) -> Iterator[Finding]:
    try:
        if run.reference and not run.reference.folder.is_finished:
            _work(run.reference)
        first = _copy(run)
        _work(first)
        yield from (Finding("note", warning) for warning in first.folder.read_result()["warnings"])
        yield _deterministic(first)
    except Failure as failure:
        yield Finding("FAILED", str(failure))
        return  # the other tests compare with a result that cannot be had twice
    for test in (_resumes, _shares):
        try:
            yield test(first)
        except Failure as failure:
            yield Finding("FAILED", str(failure))


def _deterministic(first: PlannedRun) -> Finding:
    again, elsewhere = _copy(first), _copy(first)
    _work(again)
    _compare(first, again, "is not deterministic: in a second run", RANDOMNESS)
    _in_a_new_process(elsewhere, None)
    _compare(first, elsewhere, "is not deterministic: in a new process", f"{RANDOMNESS} Do not loop over a set.")
    return Finding("ok", "is deterministic, in one process and across processes")


def _resumes(first: PlannedRun) -> Finding:
    """A new process goes on from each stop, as a requeued job does."""
    run = _copy(first)
    stops: set[Place] = set()
    try:
        while not run.folder.is_finished:
            stops = _in_a_new_process(run, stops)
    except Failure as failure:
        raise Failure(f"does not resume: {failure}") from None
    _compare(first, run, "does not resume exactly", STATE)
    phases = [words for phase, words in PHASES.items() if any(stop[1] == phase for stop in stops)]
    return Finding("ok", f"resumes exactly from {len(stops)} stops: {', '.join(phases)}")


def _shares(first: PlannedRun) -> Finding:
    plain = replace(
        first,
        settings=replace(first.settings, method=MethodSettings(name="none"), schedule=ScheduleSettings()),
        identity=first.identity | {"method": {"name": "none"}},
        reference=None,
    )
    plain_alone, plain_after = _copy(plain), _copy(plain, beside=first)
    after_plain = _copy(first, beside=plain_alone)
    for run in (plain_alone, after_plain, plain_after):
        _work(run)
    _compare(first, after_plain, "changes with a shared first task", STATE)
    _compare(plain_alone, plain_after, "changes a run of method=none that follows it", "Leave torch's settings alone.")
    is_reused = after_plain.folder.read_result()["provenance"]["first_task_reused"]
    how = "it reuses that task" if is_reused else "it trains that task itself"
    return Finding("ok", f"gives the same result when a first task is on offer: {how}")


def _compare(expected: PlannedRun, found: PlannedRun, fault: str, advice: str) -> None:
    if difference := first_difference(expected.folder, found.folder):
        raise Failure(f"{fault}, {difference}.\n{advice}")


def _copy(run: PlannedRun, beside: PlannedRun | None = None) -> PlannedRun:
    """The same run in a new folder: in a study of its own, or in that of another run."""
    run.settings.output_dir.mkdir(parents=True, exist_ok=True)
    study = beside.settings.study_dir if beside else Path(tempfile.mkdtemp(dir=run.settings.output_dir))
    folder = RunFolder(Path(tempfile.mkdtemp(dir=study)))
    return replace(run, settings=replace(run.settings, study=study.name), folder=folder)


class _StopAtNewPlaces(StopRequest):
    def __init__(self, runner: Runner, stops: set[Place]) -> None:
        super().__init__()
        self.runner, self.stops = runner, stops

    def place(self) -> Place:
        cursor = self.runner.cursor
        under_way = {
            "train": 2 * cursor.step > self.runner.stage.steps,
            "replay": bool(cursor.pass_losses),
            "score": bool(cursor.outputs),
            "zero_shot": bool(cursor.outputs),
        }
        return cursor.stage, cursor.phase, under_way.get(cursor.phase, False)

    def __bool__(self) -> bool:
        return self.place() not in self.stops and self.place() not in ((0, "start", False), (0, "zero_shot", False))


def _work(run: PlannedRun, stops: set[Place] | None = None) -> set[Place]:
    """To the run's end or, given the stops so far, to the next place that is not among them. Returns all stops."""
    logging.getLogger("cl_sweep").setLevel(logging.ERROR)  # in a new process too
    try:
        run.write_config()
        attempt = Attempt(run)
        if stops is None:
            attempt.work(StopRequest(), live=False)
            return set()
        stop = _StopAtNewPlaces(attempt.runner, stops)
        return stops if attempt.work(stop, live=False) else {*stops, stop.place()}
    except Exception as error:
        raise Failure(f"the run failed. {explain(error)}{_where(error)}") from None


def _where(error: Exception) -> str:
    """The last line of the method's own code on the way to an error."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(PACKAGE) and "/lib/python" not in frame.filename
    ]
    if not frames:
        return "" if isinstance(error, UserError) else "\n" + "".join(traceback.format_exception(error))
    return f"\n{frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}"


def _in_a_new_process(run: PlannedRun, stops: set[Place] | None) -> set[Place]:
    # Forked from a server that has imported the libraries but no plug-in, a process starts at once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "cl_sweep.train.warm_start"])
    # A first collection of garbage would walk through all of those libraries.
    with ProcessPoolExecutor(1, context, initializer=gc.freeze) as process:
        try:
            return process.submit(_work, run, stops).result()
        except BrokenProcessPool:
            raise Failure("the run's process died.") from None


def first_difference(expected: RunFolder, found: RunFolder) -> str | None:
    """Where two finished runs that should be equal first part."""
    for (place, ours), (other_place, theirs) in zip_longest(
        _record(expected), _record(found), fillvalue=("the end", {})
    ):
        if place != other_place:
            return f"{other_place} comes in place of {place}"
        for key in ours | theirs:
            if repr(ours.get(key)) != repr(theirs.get(key)):  # as text, so that NaN equals NaN
                return f"{place} is the first to differ: its {key} is {theirs.get(key)} and was {ours.get(key)}"
    return None


def _record(folder: RunFolder) -> Iterator[tuple[str, dict[str, Any]]]:
    for event in folder.read_trace():
        yield EVENTS[event["event"]].format(**event), event
    for path in sorted([*folder.path.glob("predictions/*/*"), *filter(Path.is_file, folder.adapter_path.rglob("*"))]):
        yield str(path.relative_to(folder.path)), {"checksum": hashlib.sha256(path.read_bytes()).hexdigest()[:8]}
    result = folder.read_result()
    yield "the cost", {kind: (cost["steps"], cost["tokens"]) for kind, cost in result["cost"].items()}
    yield "the result", {key: result[key] for key in ("schedule", "warnings")}
