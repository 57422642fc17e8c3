"""Progress for a person: a live bar on a terminal, plain lines in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import fmean
from typing import Any

import rich.progress

from cl_sweep.console import aligned, console, counted, duration
from cl_sweep.train.loop import Event, Runner

log = logging.getLogger(__name__)

LINE_EVERY_SECONDS = 30
LONG_RUN_SECONDS = 3600
SETTLED_AFTER_PIECES = 4
# Work is counted in tokens of a forward pass. Replay is not known ahead, and shows as a lower speed.
TRAINED_TOKEN, DECODED_TOKEN = 2.2, 10


class Progress:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.training = [TRAINED_TOKEN * s.train.epochs * sum(row.length for row in s.examples) for s in runner.stages]
        self.scoring = [
            sum(len(row.prompt) + (1 if row.is_raw_text else DECODED_TOKEN) * len(row.answer) for row in t.scored)
            for t in runner.tasks
        ]
        self.bar = rich.progress.Progress(
            rich.progress.BarColumn(20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=LONG_RUN_SECONDS,
        )
        self.pieces = 0
        self.losses: list[float] = []
        self.warnings: list[str] = []
        self.last_line = time.monotonic()

    @contextmanager
    def shown(self, live: bool) -> Iterator["Progress"]:
        self.total = self._work_left()
        self.bar_task = self.bar.add_task("", total=self.total)
        self.runner.listeners.append(self)
        with self.bar if live and console.is_interactive else nullcontext():
            yield self

    @property
    def seconds_left(self) -> float | None:
        return self.bar.tasks[0].time_remaining if self.pieces > SETTLED_AFTER_PIECES else None

    def _work_left(self) -> float:
        runner, cursor = self.runner, self.runner.cursor
        if runner.finished:
            return 0
        columns = [column for stage in runner.stages[cursor.stage :] for column in stage.scored_tasks]
        if cursor.phase == "zero_shot":
            columns = [*runner.columns, *columns]
        evaluated = len(cursor.outputs) / len(runner.tasks[runner.column].scored) * self.scoring[runner.column]
        trained = cursor.step / runner.stage.steps * self.training[cursor.stage]
        scoring = sum(self.scoring[column] for column in columns[cursor.scored :])
        return sum(self.training[cursor.stage :]) - trained + scoring - evaluated

    def __call__(self, event: Event) -> None:
        if event["event"] == "step":
            self.losses = [*self.losses[-9:], event["loss"]] if event["step"] > 1 else [event["loss"]]
            if event["step"] in (1, self.runner.stage.steps):
                self._line()
        elif event["event"] == "replay":
            size = counted(event["examples"], "example")
            log.info("  replay after step %d: a memory of %s, loss %.3f", event["step"], size, fmean(event["losses"]))
        elif event["event"] == "score":
            log.info("  %s on %s: %.1f", "score" if event["task"] else "untrained", event["scored"], event["score"])
        elif event["event"] == "warning":
            log.warning("%s", event["message"])
            self.warnings.append(event["message"])

    def update(self) -> None:
        self.pieces += 1
        self.bar.update(self.bar_task, completed=self.total - self._work_left(), description=self.describe())
        is_first_estimate = self.pieces == SETTLED_AFTER_PIECES + 1 and self.runner.learner.device.type == "cpu"
        if is_first_estimate and (seconds := self.seconds_left or 0) > LONG_RUN_SECONDS:
            way_out = "Try a GPU, or model=smollm2_135m recipe=small"
            log.warning("On this CPU, the run will take hours: about %s. %s.", duration(seconds), way_out)
        if time.monotonic() - self.last_line > LINE_EVERY_SECONDS:
            self._line(logging.DEBUG if self.bar.live.is_started else logging.INFO)

    def position(self) -> str:
        runner, cursor = self.runner, self.runner.cursor
        if runner.finished:
            return "saving the result"
        parts = [f"task {cursor.stage + 1}/{len(runner.stages)} {runner.stage.name}"]
        if cursor.phase == "zero_shot":
            parts = ["before training"]
        if cursor.phase in ("zero_shot", "score"):
            parts.append(f"evaluating {runner.tasks[runner.column].name}")
        else:
            replaying = " (replaying)" if cursor.phase == "replay" else ""
            parts.append(f"step {cursor.step}/{runner.stage.steps}{replaying}")
            if self.losses and cursor.step:
                parts.append(f"loss {fmean(self.losses):.3f}")
        return ", ".join(parts)

    def describe(self) -> str:
        seconds = self.seconds_left
        return self.position() + ("" if seconds is None else f", about {duration(seconds)} left")

    def _line(self, level: int = logging.INFO) -> None:
        self.last_line = time.monotonic()
        log.log(level, "%s", self.describe())


def log_result(result: dict[str, Any], schedule_lines: list[str]) -> None:
    held_out = result["held_out_scores"]
    rows = [["after", *result["tasks"], *(f"{task} (held out)" for task in held_out)]]
    matrix = [result["zero_shot"] or [None] * len(result["tasks"]), *result["scores"]]
    for at, stage in enumerate(["no training", *result["stages"]]):
        scores = [*matrix[at], *(column[at] for column in held_out.values())]
        if any(score is not None for score in scores):
            rows.append([stage, *("" if score is None else f"{score:.1f}" for score in scores)])
    log.info("Scores:")
    for line in aligned(rows):
        log.info("  %s", line)
    for task, column in result["perplexity"].items():
        stages = zip(["no training", *result["stages"]], column, strict=True)
        log.info("Perplexity on %s: %s", task, ", ".join(f"{it:.2f} after {stage}" for stage, it in stages if it))
    bwt = "undefined" if result["bwt"] is None else f"{result['bwt']:.2f}"
    log.info("OP %.2f, BWT %s, %s", result["op"], bwt, counted(result["replay_passes"], "replay pass", "replay passes"))
    if result["fwt"] is not None:
        log.info("Zero-shot forward transfer %+.2f", result["fwt"])
    if held_out:
        log.info("Change on the held-out tasks %+.2f", fmean(column[-1] - column[0] for column in held_out.values()))
    for line in schedule_lines:
        log.info("%s", line)
