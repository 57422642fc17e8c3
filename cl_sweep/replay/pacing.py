"""When each pass of a budget may fall: around its place in the uniform timetable, and so that none is left over."""

import math
from dataclasses import dataclass

from cl_sweep.replay.controls import round_half_up


@dataclass(frozen=True)
class Window:
    opens: int
    uniform: int
    closes: int


def windows(steps: int, passes: int, earlier: float, later: float) -> list[Window]:
    """`earlier` and `later` count gaps between uniform passes. Half a gap stays free at each end of the task."""

    def step_at(gaps: float) -> int:
        return max(1, round_half_up(min(max(gaps, 0.5), passes + 0.5) * steps / (passes + 1)))

    return [Window(step_at(j - earlier), step_at(j), step_at(j + later)) for j in range(1, passes + 1)]


def share_to_spend(unspent: list[Window], step: int, interval: int) -> float:
    """Of the decisions still to come, this one included, the share that must be passes to meet every deadline."""
    return max(due / (math.ceil((window.closes - step) / interval) + 1) for due, window in enumerate(unspent, 1))
