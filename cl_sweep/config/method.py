"""The settings of a run's method and schedule, and the sections that their files refer to."""

from typing import Annotated, Literal

from pydantic import Field

from cl_sweep.config.fields import Count, Ladder, NonNegative, Part, Positive, Whole, settings


@settings
class MemorySettings:
    fraction: Annotated[Positive, Field(le=1)]
    rule: Literal["balanced", "reservoir", "highest_loss"] | None = None  # None: the method's own


@settings
class EmaSettings:
    decay: Annotated[NonNegative, Field(lt=1)] | None = None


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
class MethodSettings:
    """How a run trains. One that only has a schedule trains plainly, under that schedule's name."""

    name: str
    label: str | None = None
    algorithm: Part | None = None  # a Method's class with its fields
    joint: bool | None = None
    memory: MemorySettings | None = None
    ema: EmaSettings | None = None
    default_grid: str | None = None  # for `tune`, as it would be typed
    relative_step_time: Positive | None = None  # of a step after the first task, over a plain step; for estimates


@settings
class ScheduleSettings:
    """When a run replays. Without `replay`, it never does."""

    name: str | None = None  # only of a schedule that was added to another method
    label: str | None = None
    algorithm: Part | None = None  # a Schedule's class with its fields
    replay: ReplaySettings | None = None
    probe: ProbeSettings | None = None
    passes: Whole | None = None
    match: str | None = None
