"""Replay timed by a forecast of old-task loss, which is learned from how earlier forecasts turned out.

The probes are read every `probe.interval` steps and around each pass. `forgetting` is the rise of their loss over the
next interval, and `recovery` the loss that a pass wins back. A pass is made when the forecast ranks high enough among
earlier ones to meet every deadline. With `earlier=0 later=0`, no forecast steers the readings.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from cl_sweep.config.fields import Count, NonNegative, Positive, as_list
from cl_sweep.replay.cues import KlCue, PerfCue
from cl_sweep.replay.probes import Prober
from cl_sweep.replay.schedule import Decision, Schedule, Stage, Step
from cl_sweep.replay.timetables import Window, windows

Input = Literal["l2", "kl", "perf", "loss_change", "loss_rise", "entropy", "since_replay", "steps_left"]
Target = Literal["recovery", "forgetting"]
TARGETS: tuple[Target, ...] = get_args(Target)
MIN_TRUTHS = 3
MIN_SPREAD = 1e-9  # an input that varies by less is constant but for rounding, and gets no weight


@dataclass(frozen=True)
class Line:
    intercept: float
    slopes: list[float]

    def __call__(self, rows: list[list[float]]) -> list[float]:
        return (self.intercept + np.array(rows, dtype=float) @ np.array(self.slopes)).tolist()


def fit_line(rows: list[list[float]], truths: dict[int, float], shrinkage: float) -> Line:
    """Ridge regression on the rows that have a true value. `shrinkage` counts like so many rows with no effect."""
    seen, values = np.array(rows, dtype=float), np.array(list(truths.values()))
    inputs = seen[list(truths)]
    # The spread of all rows: a few may agree by chance, and would then earn a huge slope.
    centre, spread = inputs.mean(axis=0), seen.std(axis=0)
    spread[spread < MIN_SPREAD] = np.inf
    standard = (inputs - centre) / spread
    system = standard.T @ standard + shrinkage * np.eye(len(centre))
    slopes = np.linalg.solve(system, standard.T @ (values - values.mean())) / spread
    return Line(float(values.mean() - centre @ slopes), slopes.tolist())


def share_to_spend(unspent: list[Window], step: int, interval: int) -> float:
    """Of the decisions still to come, this one included, the share that must be passes to meet every deadline."""
    return max(due / (math.ceil((window.closes - step) / interval) + 1) for due, window in enumerate(unspent, 1))


@dataclass
class Position:
    """All that starts again with each task."""

    steps: int = 0
    budget: int = 0
    step: int = 0
    spent: int = 0
    replayed_at: int = 0
    read_at: int = 0
    loss: float | None = None  # at the last reading
    loss_change: float = 0.0  # over the last stretch of training
    l2: float = 0.0  # of that stretch


@dataclass
class Experience:
    """All that lasts for the stream: each reading's inputs, and the true values that followed some of them."""

    readings: list[list[float]] = field(default_factory=list)
    passes_forecast: int = 0  # those placed once the predictor was trained
    decisions: list[int] = field(default_factory=list)  # the readings after a step, and not after a pass
    truths: dict[str, dict[int, float]] = field(default_factory=lambda: {target: {} for target in TARGETS})


@dataclass
class Forecast(Schedule):
    interval: Count  # steps between readings
    predicts: Target = "forgetting"  # the loss that is about to be lost, or that a pass would win back
    inputs: Annotated[tuple[Input, ...], Field(min_length=1), BeforeValidator(as_list)] = get_args(Input)
    shrinkage: Positive = 4
    earlier: NonNegative = 1  # how far a pass may move from the uniform timetable, in gaps between passes
    later: NonNegative = 1

    cues = (KlCue(), PerfCue())
    needs_budget = True

    def __post_init__(self) -> None:
        self.inputs = tuple(name for name in get_args(Input) if name in self.inputs)
        self.position, self.experience = Position(), Experience()

    def start_task(self, stage: Stage) -> None:
        self.position = Position(steps=stage.steps, budget=stage.budget or 0)

    def after_step(self, step: Step, prober: Prober) -> Decision:
        if not prober.probes:
            return Decision()
        at = self.position
        at.l2 = step.l2 + (at.l2 if at.step > at.read_at else 0.0)
        at.step = step.number
        unspent = windows(at.steps, at.budget, self.earlier, self.later)[at.spent :]
        # Until there is something to learn from, the passes keep the uniform timetable.
        is_trained = self._is_trained(self.predicts)
        passes = sum((window.closes if is_trained else window.uniform) <= at.step for window in unspent)
        is_probe_step = at.step - at.read_at == self.interval
        if not (is_probe_step or passes):
            return Decision()

        trace = self._read(prober, "forgetting" if is_probe_step else None)
        if is_trained and not passes and unspent and unspent[0].opens <= at.step:
            passes = int(self._is_among_the_best(unspent))
        self.experience.decisions.append(len(self.experience.readings) - 1)
        at.spent += passes
        if is_trained:
            self.experience.passes_forecast += passes
        return Decision(passes, trace)

    def probe_after_replay(self, prober: Prober) -> dict[str, float]:
        at = self.position
        at.replayed_at = at.step
        # A closing pass has no reading just before it.
        return self._read(prober, "recovery") if at.read_at == at.step else {}

    def _read(self, prober: Prober, reveals: Target | None) -> dict[str, float]:
        """Measures the probes, learns the true value of the reading before, and makes new forecasts."""
        at, experience, reading = self.position, self.experience, prober.measure()
        change = reading.loss - (reading.baseline_loss if at.loss is None else at.loss)
        trace = {"probe_loss": reading.loss, "probe_score": reading.score}
        if reveals and at.loss is not None:
            truth = trace[f"true_{reveals}"] = change if reveals == "forgetting" else -change
            experience.truths[reveals][len(experience.readings) - 1] = truth
        if reveals != "recovery":
            at.loss_change = change
        at.loss, at.read_at = reading.loss, at.step

        values = {
            **{cue.name: cue.value(reading) for cue in self.cues},
            "l2": at.l2,
            "loss_change": at.loss_change,
            "loss_rise": reading.loss - reading.baseline_loss,
            "entropy": reading.entropy,
            "since_replay": (at.step - at.replayed_at) / at.steps,
            "steps_left": 1 - at.step / at.steps,
        }
        experience.readings.append([values[name] for name in self.inputs])
        for target, line in self._lines().items():
            [trace[f"forecast_{target}"]] = line(experience.readings[-1:])
        return trace | {f"input_{name}": value for name, value in values.items()}

    def _is_among_the_best(self, unspent: list[Window]) -> bool:
        """The earlier decisions, forecast again with what is known now, stand in for those to come."""
        readings = self.experience.readings
        *others, now = self._lines()[self.predicts]([readings[at] for at in (*self.experience.decisions, -1)])
        share_above = sum(other >= now for other in others) / len(others)
        return share_above < share_to_spend(unspent, self.position.step, self.interval)

    def _is_trained(self, target: Target) -> bool:
        return len(self.experience.truths[target]) >= MIN_TRUTHS

    def _lines(self) -> dict[Target, Line]:
        readings, truths = self.experience.readings, self.experience.truths
        trained = filter(self._is_trained, TARGETS)
        return {target: fit_line(readings, truths[target], self.shrinkage) for target in trained}

    def summary(self) -> dict[str, Any]:
        predictors = {
            target: {
                "truths": len(self.experience.truths[target]),
                "intercept": line.intercept,
                "slopes": dict(zip(self.inputs, line.slopes, strict=True)),
            }
            for target, line in self._lines().items()
        }
        return {"predicts": self.predicts, "passes_forecast": self.experience.passes_forecast, "predictors": predictors}

    def describe_summary(self) -> list[str]:
        lines = []
        for target, line in self._lines().items():
            slopes = zip(self.inputs, line.slopes, strict=True)
            terms = "".join(f" {'-' if slope < 0 else '+'} {abs(slope):.3f} {name}" for name, slope in slopes)
            truths = len(self.experience.truths[target])
            lines.append(f"From {truths} true values: {target} = {line.intercept:.3f}{terms}")
        return lines

    def warn_of_summary(self) -> list[str]:
        if self.experience.passes_forecast or not self.position.spent:
            return []
        return [
            "The forecast was trained too late to place any pass, so they all fell as method=uniform places them. "
            "Raise method.passes, or use a longer stream."
        ]
