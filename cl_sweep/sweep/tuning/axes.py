"""The numbers that `tune` tries of its own accord."""

import math
from collections.abc import Iterable
from itertools import pairwise


def learning_rates(own: float) -> list[float]:
    """Four of ..., 1e-4, 3e-4, 1e-3, 3e-3, ... The second is the run's own rate, rounded down to one of those."""
    rung = math.floor(2 * math.log10(own) + 0.05)  # 3 is a little less than √10
    return [float(f"{10 ** (step / 2):.0e}") for step in range(rung - 1, rung + 3)]


def step_beyond(edge: float, tried: Iterable[float]) -> float | None:
    """The next value of an axis. None if `edge` is inside it, or 0, where a setting is off."""
    axis = sorted(set(tried), key=lambda value: abs(value - edge))
    if not edge or len(axis) < 2 or min(axis) < edge < max(axis):
        return None
    step = edge - axis[1]
    is_even = len(axis) > 2 and all(math.isclose(a - b, step) for a, b in pairwise(axis))
    value = round(edge + step, 12)
    if edge * axis[1] > 0 and not (is_even and value * edge > 0):  # short of 0, the ratio takes over
        value = edge * edge / axis[1]
        if not (isinstance(edge, int) and value.is_integer()):  # a rank of 32 stays 32
            value = _rounded(value, slack=abs(math.log(value / edge)) / 10)
    return (int(value) if isinstance(edge, int) and value == int(value) else value) or None


def _rounded(value: float, slack: float) -> float:
    """To a power of ten, or else to as few digits as keep its logarithm within `slack`."""
    power = math.copysign(float(f"1e{round(math.log10(abs(value)))}"), value)
    options = [power, *(float(f"{value:.{digits}g}") for digits in range(1, 18))]
    return next(option for option in options if abs(math.log(option / value)) <= slack)
