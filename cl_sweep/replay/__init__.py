"""When to replay: schedules and their cues. Nothing here imports torch.

These names are public. Files use them as `_target_`, which is part of a run's identity: never move one.
"""

from cl_sweep.replay.clock import DriftClock, FixedCue
from cl_sweep.replay.cues import Cue, KlCue, PerfCue
from cl_sweep.replay.even import EvenDrift
from cl_sweep.replay.forecast import Forecast
from cl_sweep.replay.gate import Gate
from cl_sweep.replay.schedule import Decision, Schedule
from cl_sweep.replay.timetables import LastStep, RandomSteps, StepLadder, UniformSteps

__all__ = [
    "Cue",
    "Decision",
    "DriftClock",
    "EvenDrift",
    "FixedCue",
    "Forecast",
    "Gate",
    "KlCue",
    "LastStep",
    "PerfCue",
    "RandomSteps",
    "Schedule",
    "StepLadder",
    "UniformSteps",
]
