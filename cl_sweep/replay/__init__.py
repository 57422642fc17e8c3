"""When to replay: schedules and their cues. Nothing here imports torch.

These names are public. Method files use them as `_target_`, which is part of a run's identity: never move one.
"""

from cl_sweep.replay.clock import DriftClock
from cl_sweep.replay.controls import LastStep, RandomSteps, StepLadder, UniformSteps
from cl_sweep.replay.cues import Cue, KlCue, PerfCue
from cl_sweep.replay.even import EvenDrift
from cl_sweep.replay.forecast import Forecast
from cl_sweep.replay.gate import Gate
from cl_sweep.replay.mixers import FixedCue
from cl_sweep.replay.released import BatchSource, EwcPenalty, ForeverPenalty, MixedBatches, Penalty
from cl_sweep.replay.schedule import Decision, Schedule

__all__ = [
    "BatchSource",
    "Cue",
    "Decision",
    "DriftClock",
    "EvenDrift",
    "EwcPenalty",
    "FixedCue",
    "Forecast",
    "ForeverPenalty",
    "Gate",
    "KlCue",
    "LastStep",
    "MixedBatches",
    "Penalty",
    "PerfCue",
    "RandomSteps",
    "Schedule",
    "StepLadder",
    "UniformSteps",
]
