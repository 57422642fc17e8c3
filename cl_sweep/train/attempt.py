"""Takes a run from its checkpoint, or from the start, to its result or to the next request to stop."""

import logging
import time
from dataclasses import asdict
from functools import partial
from typing import Any

from cl_sweep.errors import UserError
from cl_sweep.files import write_json
from cl_sweep.model.device import choose_device, choose_precision, unused_gpu_warning
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.artifacts import keep_adapter, save_evaluated_adapters, save_sources
from cl_sweep.train.build import load_runner
from cl_sweep.train.checkpoint import Checkpoints
from cl_sweep.train.first_task import SharedFirstTask
from cl_sweep.train.format1 import restore_format_1, written_under_format_1
from cl_sweep.train.progress import Progress, log_result
from cl_sweep.train.recorder import Recorder, Written
from cl_sweep.train.result import data_warnings, describe_environment, describe_tasks, make_result
from cl_sweep.train.signals import StopRequest
from cl_sweep.train.state import restore, state_of
from cl_sweep.train.tracking import Tracker

log = logging.getLogger(__name__)

REPORT_EVERY_SECONDS = 5


class Attempt:
    def __init__(self, run: PlannedRun, budgets: dict[str, int] | None) -> None:
        self.run, self.folder = run, run.folder
        self.checkpoints = Checkpoints(run.folder)
        saved = self.checkpoints.load()
        self.environments: list[dict[str, Any]] = saved["environments"] if saved else []
        self._check_precision()

        tasks, self.runner = load_runner(run, budgets)
        self.data = describe_tasks(tasks, self.runner)
        self.data_warnings = data_warnings(run.settings, tasks, self.runner)
        environment = describe_environment(self.runner.learner)
        if self.environments[-1:] != [environment]:
            self.environments.append(environment)
        self._introduce()

        self.resumed = saved is not None
        self.recorder = Recorder(run.folder, self.runner, self._resume(saved) if saved else Written())
        self.first_task = SharedFirstTask(run, self.runner, environment)
        self.pieces_done = 0
        self.position = ""

    def _resume(self, saved: dict[str, Any]) -> Written:
        if saved["format_version"] == 1:
            restore_format_1(self.runner, saved["runner"])
            return written_under_format_1(self.folder, self.runner, saved["trace_bytes"])
        restore(self.runner, saved["runner"])
        return Written(**saved["written"])

    def work(self, stop: StopRequest, live: bool) -> bool:
        """True if the run finished."""
        with self.runner.learner.kernels():
            return self._work(stop, live)

    def _work(self, stop: StopRequest, live: bool) -> bool:
        tracker, result, was_stopped = Tracker(self.run, self.runner, self.resumed), None, False
        self.runner.listeners += [self.recorder, tracker]
        if self.run.settings.checkpoint.keep_adapters:
            self.runner.listeners.append(partial(keep_adapter, self.run, self.runner))
        try:
            self._share_first_task()
            with Progress(self.runner, live) as progress:
                self.runner.listeners.append(progress)
                if self.resumed:
                    log.info("Resuming at %s", progress.describe())
                self._loop(stop, progress)
                self.position = progress.describe()
            was_stopped = not self.runner.finished
            if not was_stopped:
                result = self._finish(self.data_warnings + progress.warnings)
        finally:
            tracker.close(result, was_stopped)
        return result is not None

    def _loop(self, stop: StopRequest, progress: Progress) -> None:
        runner, saved_at, reported_at = self.runner, time.monotonic(), -float("inf")
        while not (runner.finished or stop):
            if time.monotonic() - reported_at > REPORT_EVERY_SECONDS:
                self.recorder.flush()
                self.folder.write_state("running", progress.describe())
                reported_at = time.monotonic()
            try:
                runner.advance()
            except UserError:
                self.recorder.flush()  # the last steps show how the run went wrong
                raise
            self.pieces_done += 1
            self._share_first_task()
            progress.update()
            stage_ended = runner.cursor.phase == "start"
            if stage_ended or time.monotonic() - saved_at >= self.run.settings.checkpoint.seconds:
                self._save()
                saved_at = time.monotonic()
            if stage_ended and runner.cursor.stage == 1:
                self.first_task.offer()
        if not runner.finished:
            self._save()

    def _share_first_task(self) -> None:
        if (self.runner.cursor.stage, self.runner.cursor.phase) == (0, "start"):
            self.first_task.take_or_watch()

    def _save(self) -> None:
        state = {"runner": state_of(self.runner), "environments": self.environments}
        self.checkpoints.save(state | {"written": asdict(self.recorder.flush())})

    def _finish(self, already_shown: list[str]) -> dict[str, Any]:
        run, folder = self.run, self.folder
        self.recorder.flush()
        self.recorder.verify()
        save_evaluated_adapters(run, self.runner, folder.adapter_path)
        save_sources(run, self.runner)
        with folder.editing():
            result = make_result(run, self.runner, self.data, self.data_warnings, self.environments)
            write_json(folder.result_path, result)
            folder.tidy()
        log_result(result, self.runner.schedule.describe_summary())
        for warning in result["warnings"]:
            if warning not in already_shown:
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
