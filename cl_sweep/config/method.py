"""The settings of a method file: its memory, its replay passes and its parts."""

from dataclasses import fields
from typing import Annotated, Literal

from pydantic import Field

from cl_sweep.config.fields import Count, Ladder, NonNegative, Part, Positive, Whole, settings


@settings
class MemorySettings:
    fraction: Annotated[Positive, Field(le=1)]
    rule: Literal["balanced", "reservoir", "highest_loss"] | None = None  # None: the method's own


@settings
class EmaSettings:
    decay: Annotated[NonNegative, Field(lt=1)] | None


@settings
class ReplaySettings:
    epochs: Count
    lr_scale: Positive
    closing: bool
    restart_warmup: Whole | None = None  # of a new optimiser and learning-rate schedule after each pass


@settings
class ClockSettings:
    scope: Literal["task", "stream"]
    calibration_steps: Count
    ladder: Ladder
    speed: Positive


@settings
class ProbeSettings:
    interval: Count
    count: Count
    kl_count: Count
    source: Literal["train", "memory", "heldout"]
    std_floor: Positive
    clip: Positive


@settings
class AddedSchedule:
    """The names of the schedule that `schedule=` has added to a method."""

    name: str
    label: str | None = None


@settings
class MethodSettings:
    """A resolved method file. What it does not interpolate cannot change its runs."""

    name: str
    label: str | None = None
    joint: bool | None = None
    passes: Whole | None = None
    match: str | None = None
    memory: MemorySettings | None = None
    replay: ReplaySettings | None = None
    probe: ProbeSettings | None = None
    schedule: Part | None = None
    penalty: Part | None = None
    batches: Part | None = None
    default_grid: str | None = None  # for `tune`, as it would be typed
    relative_step_time: Positive | None = None  # of a step after the first task, over a plain step; for estimates
    # These are no keys of a file.
    algorithm: Part | None = None  # the file's own `_target_`, with the keys that are that class's fields
    added_schedule: AddedSchedule | None = None
    ema: EmaSettings | None = None


FILE_KEYS = {field.name for field in fields(MethodSettings)} - {"algorithm", "added_schedule", "ema"}
TRAINING_KEYS = ("_target_", "penalty", "batches", "joint")  # a file with none of them only times replay passes
TIMING_KEYS = ("schedule", "replay", "probe", "passes", "match")
ADVICE_KEYS = ("default_grid", "relative_step_time")  # they change no run
