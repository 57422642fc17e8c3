"""Takes a run from its checkpoint, or from the start, to its result or to the next request to stop."""

import logging
import time
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from cl_sweep.config.method import MethodSettings, ScheduleSettings
from cl_sweep.errors import UserError
from cl_sweep.files import write_json
from cl_sweep.model.device import choose_device, choose_precision, unused_gpu_warning
from cl_sweep.store import migrate
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.build import load_runner
from cl_sweep.train.checkpoint import check_disk, load_checkpoint, load_state, restore, save_checkpoint, state_of
from cl_sweep.train.first_task import FirstTaskWriter, share_first_task, stored_path
from cl_sweep.train.progress import Progress, log_result
from cl_sweep.train.recorder import Recorder, Written
from cl_sweep.train.result import data_warnings, describe_environment, describe_tasks, make_result
from cl_sweep.train.shards import from_all
from cl_sweep.train.signals import StopRequest
from cl_sweep.train.tracking import Tracker

log = logging.getLogger(__name__)

REPORT_EVERY_SECONDS = 5


class Attempt:
    def __init__(self, run: PlannedRun) -> None:
        self.run, self.folder = run, run.folder
        saved = load_checkpoint(run.folder, partial(from_all, run=run))
        self.environments: list[dict[str, Any]] = saved["environments"] if saved else []
        self._check_precision()

        tasks, self.runner = load_runner(run, run.matched_budgets())
        self.data = describe_tasks(tasks, self.runner)
        self.data_warnings = data_warnings(run.settings, tasks, self.runner)
        environment = describe_environment(self.runner.learner)
        if self.environments[-1:] != [environment]:
            self.environments.append(environment)
        self._introduce()
        if not self.runner.learner.adapter.shard:
            check_disk(run.folder, self.runner)

        if saved:
            restore(self.runner, migrate.todays_checkpoint(saved)["runner"])
            migrate.finish_restoring(self.runner, saved, run.folder)
        self.resumed = saved is not None
        self.recorder = Recorder(run, self.runner, Written(**saved["written"]) if saved else Written())
        self.progress = Progress(self.runner)

    def work(self, stop: StopRequest, live: bool) -> bool:
        """True if the run finished."""
        runner, tracker, result = self.runner, Tracker(self.run, self.runner, self.resumed), None
        runner.listeners += [self.recorder, tracker]
        try:
            with runner.learner.kernels():
                self._loop(stop, live)
                if runner.finished:
                    self.recorder.finish()
                from_all(None, self.run)  # the first process ends the others, so they must have done their writing
            if runner.finished and not runner.learner.adapter.shard:
                result = self._write_result()
        finally:
            tracker.close(result, was_stopped=not runner.finished and bool(stop))
        return runner.finished

    def _loop(self, stop: StopRequest, live: bool) -> None:
        runner, saved_at, reported_at = self.runner, time.monotonic(), -float("inf")
        self._share_first_task()
        with self.progress.shown(live):
            if self.resumed:
                log.info("Resuming at %s", self.progress.position())
            while not (runner.finished or self._agreed(bool(stop))):
                if time.monotonic() - reported_at > REPORT_EVERY_SECONDS:
                    self.recorder.flush()
                    self.folder.write_state("running", self.progress.position(), self.progress.seconds_left)
                    reported_at = time.monotonic()
                try:
                    runner.advance()
                except UserError:
                    self.recorder.flush()  # the last steps show how the run went wrong
                    raise
                self._share_first_task()
                self.progress.update()
                is_due = self._agreed(time.monotonic() - saved_at >= self.run.settings.checkpoint.seconds)
                if is_due or runner.cursor.phase == "start":
                    self._save()
                    saved_at = time.monotonic()
        if not runner.finished:
            self._save()

    def _agreed(self, decision: bool) -> bool:
        return from_all(decision, self.run)[0]

    def _share_first_task(self) -> None:
        runner = self.runner
        is_wanted = self.run.settings.compute.reuse_first_task and len(runner.stages) > 1
        if is_wanted and (runner.cursor.stage, runner.cursor.phase) == (0, "start"):
            share_first_task(self.run, runner)

    def _save(self) -> None:
        state = {"runner": state_of(self.runner), "environments": self.environments}
        save_checkpoint(self.folder, state | {"written": asdict(self.recorder.flush())})

    def _write_result(self) -> dict[str, Any]:
        with self.folder.editing():
            result = make_result(self.run, self.runner, self.data, self.data_warnings, self.environments)
            write_json(self.folder.result_path, result)
            self.folder.tidy()
        log_result(result, self.runner.schedule.describe_summary())
        for warning in result["warnings"]:
            if warning not in self.data_warnings + self.progress.warnings:
                log.warning("%s", warning)
        return result

    def _check_precision(self) -> None:
        settings = self.run.settings
        precision = choose_precision(settings.model.precision, choose_device(settings.compute.device))
        if self.environments and self.environments[0]["precision"] != precision:
            began = self.environments[0]
            raise UserError(
                f"This run began in {began['precision']} on {began['device']}, and would go on in {precision}.\n"
                f"Resume it on such a device, or start a separate run with model.precision={precision}."
            )

    def _introduce(self) -> None:
        environment, learner = self.environments[-1], self.runner.learner
        log.info("%s on %s in %s", self.run.settings.model.path, environment["device"], environment["precision"])
        if warning := unused_gpu_warning(self.run.settings.compute.device, learner.device):
            log.warning("%s", warning)
        if learner.adapter.shards > 1:
            log.info("Sharded over %d processes.", learner.adapter.shards)
        elif self.run.settings.launcher.gpu_count > 1 and learner.adapter.has_pairs:
            log.warning("launcher.gpus shards adapter=full only, so this run uses one GPU.")
        if learner.why_plain:
            log.info("Taking the plain path, which is slower: %s.", learner.why_plain)
        for task in self.data.values():
            for note in task["notes"]:
                log.info("%s", note)
        if self.run.settings.stream.epochs:
            epochs = (f"{task.name} {task.train.epochs}" for task in self.runner.stages.tasks)
            log.info("Epochs, by stream.epochs: %s.", ", ".join(epochs))
        cut = sum(task["cut_train"] + task["cut_scored"] for task in self.data.values())
        if cut:
            total = sum(task["train"] + task["scored"] for task in self.data.values())
            log.info("%d of %d inputs are cut to %d tokens.", cut, total, self.run.settings.data.max_input_tokens)
        for warning in self.data_warnings:
            log.warning("%s", warning)


def follow(run: PlannedRun) -> None:
    """What each further process of a sharded run does."""
    Attempt(run).work(StopRequest(), live=False)


def train_first_task(run: PlannedRun, stop: StopRequest, live: bool) -> bool:
    """Ahead of runs that start together. It has no checkpoint, as each can do without it. False if it is stopped."""
    first = run.settings.tasks[0]
    settings = replace(
        run.settings,
        method=MethodSettings(name="none"),
        schedule=ScheduleSettings(),
        stream=replace(run.settings.stream, orders=((first,),), held_out=None, epochs=None),
        order=1,
        train=run.settings.train_for(first),
        eval=replace(run.settings.eval, matrix="ends"),
    )
    identity = run.identity | {"tasks": run.identity["tasks"][:1], "held_out": ()}
    _, runner = load_runner(replace(run, settings=settings, identity=identity))
    path = stored_path(run, runner)
    if path.is_file() and load_state(path):
        return True
    runner.listeners.append(FirstTaskWriter(runner, path))
    with runner.learner.kernels(), Progress(runner).shown(live) as progress:
        while not (runner.finished or stop):
            runner.advance()
            progress.update()
    return runner.finished
