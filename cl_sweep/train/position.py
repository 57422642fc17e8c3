"""Where a run stands, and what it has found so far. A checkpoint holds both, field for field."""

from dataclasses import dataclass, field
from typing import Any, Literal

Phase = Literal["zero_shot", "start", "train", "replay", "end", "score"]


@dataclass
class Cursor:
    stage: int = 0
    phase: Phase = "start"
    step: int = 0  # training steps done in this stage
    passes: int = 0  # replay passes done in this stage
    passes_due: int = 0
    pass_losses: list[float] = field(default_factory=list)  # one for each step done of this pass
    scored: int = 0  # tasks evaluated after this stage
    outputs: dict[int, Any] = field(default_factory=dict)  # by row, for the task being evaluated; raw text's losses


@dataclass
class Record:
    scores: list[list[float | None]]  # the held-out tasks are the last columns
    invalid: list[list[float | None]]
    replays: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    examples_kept: int = 0  # the most at any task's start or end
    bytes_kept: int = 0
    is_told_the_task: bool = False  # whether the evaluated weights ever depended on the task
    has_updated: bool = False
    first_stage_reused: bool = False
    first_format: int = 0  # of the checkpoint, if the run began under an earlier format
    zero_shot: dict[int, float] = field(default_factory=dict)  # by column
    # None in a run that began before they were booked.
    first_task_seconds: float | None = None  # of those of training; another run's, if it was shared
    cache_seconds: float | None = None  # computing frozen blocks, which is in no other account
