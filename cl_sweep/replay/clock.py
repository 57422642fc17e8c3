"""The drift clock: tau gains each step's length and the cues' pushes, and a threshold crossed starts a replay."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from cl_sweep.config.fields import NonNegative
from cl_sweep.config.method import ClockSettings, ProbeSettings
from cl_sweep.errors import Diverged
from cl_sweep.replay.cues import Cue, Reading
from cl_sweep.replay.probes import Prober
from cl_sweep.replay.schedule import Decision, Schedule, Stage, Step

# Without it, a sum of equal steps can fall one rounding short of its threshold.
RELATIVE_TOLERANCE = 1e-9


@dataclass
class Moments:
    """Welford's running mean and deviation, under which a constant cue has a standard score of exactly 0."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        step = value - self.mean
        self.mean += step / self.count
        self.squares += step * (value - self.mean)

    def standard_score(self, value: float, std_floor: float) -> float:
        return (value - self.mean) / max(math.sqrt(self.squares / self.count), std_floor)


@dataclass
class Dial:
    """All that starts again with each task, or lasts for the stream with clock.scope=stream."""

    steps: int = 0
    tau: float = 0.0
    day: float | None = None
    rung: int = 0
    l2_since_probe: float = 0.0
    hidden_change: Moments = field(default_factory=Moments)
    cues: dict[str, Moments] = field(default_factory=dict)


@dataclass
class DriftClock(Schedule):
    """The baseline, which runs on the length of the steps alone."""

    clock: ClockSettings

    def __post_init__(self) -> None:
        self.variants = () if self.clock.speed == 1 else (f"speed {self.clock.speed:g}",)
        self.dial = Dial()

    def start_task(self, stage: Stage) -> None:
        if self.clock.scope == "task":
            self.dial = Dial()

    def after_step(self, step: Step, prober: Prober) -> Decision:
        dial = self.dial
        trace: dict[str, float] = {}
        dial.steps += 1
        # Like a cue, speed acts after calibration only; in the day it would cancel.
        dial.tau += step.l2 * (self.clock.speed if dial.steps > self.clock.calibration_steps else 1)
        if dial.steps == self.clock.calibration_steps:
            dial.day = trace["day"] = dial.tau
        elif dial.day:
            trace = self.after_calibrated_step(step, prober, dial.day)

        crossed = 0
        while dial.tau >= self._next_threshold() * (1 - RELATIVE_TOLERANCE):
            dial.rung += 1
            crossed += 1
        if crossed:
            trace["crossed"] = crossed
        if (threshold := self._next_threshold()) < math.inf:
            trace["next_threshold"] = threshold
        return Decision(passes=min(crossed, 1), trace={"tau": dial.tau, **trace})

    def after_calibrated_step(self, step: Step, prober: Prober, day: float) -> dict[str, float]:
        """Where cues push the clock. Returns values for the trace."""
        return {}

    def _next_threshold(self) -> float:
        dial, ladder = self.dial, self.clock.ladder
        if not dial.day:
            return math.inf
        if ladder == "doubling":
            return dial.day * 2.0**dial.rung
        return dial.day * ladder[dial.rung] if dial.rung < len(ladder) else math.inf

    def end_task(self, stage: Stage) -> list[str]:
        if not stage.memory or self.dial.day:
            return []
        if self.dial.day is None:
            return [
                f"{stage.name} ended after {stage.steps} steps, before its day was calibrated, so the clock started no "
                f"replay in it. Lower clock.calibration_steps={self.clock.calibration_steps}, or train for longer."
            ]
        return [
            f"The day has length zero in {stage.name}, as the adapter did not move while it was calibrated, so the "
            "clock started no replay in it. Raise clock.calibration_steps."
        ]


@dataclass(frozen=True)
class ProbeStep:
    """What the cues' weights can learn from. Distances are in units of u, one probe interval at the calibrated pace."""

    scores: dict[str, float]  # s, by cue
    pushes: dict[str, float]  # z / u, by cue
    weight_drift: float  # l2 since the last probe step
    hidden_drift: float  # the change of hidden states, over its mean so far


@dataclass
class CuedClock(DriftClock, ABC):
    """At every probe step, each cue pushes the clock by its standard score."""

    probe: ProbeSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        self.probe_steps = 0
        self.moved = {cue.name: 0 for cue in self.cues}

    @abstractmethod
    def weights(self) -> dict[str, float]:
        """The factor on each cue's z."""

    def learn(self, step: ProbeStep) -> dict[str, float]:
        """Called after the clock has advanced with the present weights. Returns values for the trace."""
        return {}

    def after_calibrated_step(self, step: Step, prober: Prober, day: float) -> dict[str, float]:
        dial, interval, calibration = self.dial, self.probe.interval, self.clock.calibration_steps
        dial.l2_since_probe += step.l2
        if (dial.steps - calibration) % interval:
            return {}
        trace = self._push(prober.measure(), unit=day * interval / calibration) if prober.probes else {}
        dial.l2_since_probe = 0.0
        return trace

    def _push(self, reading: Reading, unit: float) -> dict[str, float]:
        dial, weights = self.dial, self.weights()
        trace: dict[str, float] = {}
        scores, pushes = {}, {}
        self.probe_steps += 1
        for cue in self.cues:
            name, value = cue.name, cue.value(reading)
            if not math.isfinite(value):
                raise Diverged(f"The cue '{name}' is {value}, so the run cannot go on. Try a lower train.lr.")
            moments = dial.cues.setdefault(name, Moments())
            moments.add(value)
            scores[name] = moments.standard_score(value, self.probe.std_floor)
            pushes[name] = min(max(scores[name], 0.0), self.probe.clip)
            z = unit * pushes[name]
            dial.tau += weights[name] * z
            self.moved[name] += weights[name] * z > 0
            trace |= {f"cue_{name}": value, f"s_{name}": scores[name], f"z_{name}": z}

        dial.hidden_change.add(reading.hidden_change)
        hidden_drift = reading.hidden_change / dial.hidden_change.mean if dial.hidden_change.mean else 0.0
        return trace | self.learn(ProbeStep(scores, pushes, dial.l2_since_probe / unit, hidden_drift))

    def summary(self) -> dict[str, Any]:
        return {"probe_steps": self.probe_steps, "moved_the_clock": self.moved}

    def describe_summary(self) -> list[str]:
        return [
            f"The {cue} cue moved the clock at {count} of {self.probe_steps} probe steps."
            for cue, count in self.moved.items()
        ]


@dataclass
class FixedCue(CuedClock):
    cue: Cue
    weight: NonNegative

    def __post_init__(self) -> None:
        self.cues, self.label = (self.cue,), f"{self.cue.label} λ={self.weight:.12g}"
        super().__post_init__()

    def weights(self) -> dict[str, float]:
        return {self.cue.name: self.weight}

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"cue": self.cue.name, "lambda": self.weight}
