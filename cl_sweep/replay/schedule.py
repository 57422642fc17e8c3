"""What a schedule is: it decides after each training step how many replay passes are due."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cl_sweep.data.encoding import Example
from cl_sweep.methods.interface.task import Step, Task
from cl_sweep.replay.cues import Cue
from cl_sweep.replay.probes import Prober


@dataclass(frozen=True)
class Stage(Task):
    """A task, or all tasks in joint training, with what a schedule needs to know as it begins."""

    memory: Sequence[Example] = field(repr=False)
    probes: Sequence[Example] = field(repr=False)
    budget: int | None  # replay passes to spend, from `passes` or `match`
    scored_tasks: Sequence[int]  # the columns of the tasks that are evaluated after it


@dataclass(frozen=True)
class Decision:
    passes: int = 0
    trace: dict[str, float] = field(default_factory=dict)


class Schedule:
    """Like a method, it is a dataclass of its settings, and its attributes are saved. This one never replays."""

    label: str | None = None
    variants: Sequence[str] = ()  # ablations, which the label shows
    cues: Sequence[Cue] = ()
    needs_budget = False

    def start_task(self, stage: Stage) -> None:
        pass

    def after_step(self, step: Step, prober: Prober) -> Decision:
        return Decision()

    def after_replay(self) -> None:
        pass

    def probe_after_replay(self, prober: Prober) -> dict[str, float]:
        """A chance to measure what a pass did. The values join its line of the trace."""
        return {}

    def end_task(self, stage: Stage) -> list[str]:
        """Warnings about the task that has just ended."""
        return []

    def summary(self) -> dict[str, Any]:
        return {}

    def describe_summary(self) -> list[str]:
        """The summary in words, for the end of the log."""
        return []

    def warn_of_summary(self) -> list[str]:
        """Warnings about the whole run."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """For attributes that cannot be saved as they are: numbers, text, tensors, lists and dicts in their place."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
