"""The numbers that `tune` tries of its own accord."""

import math
from itertools import pairwise


def learning_rates(own: float) -> list[float]:
    """Four of ..., 1e-4, 3e-4, 1e-3, 3e-3, ... The second is the run's own rate, rounded down to one of those."""
    rung = math.floor(2 * math.log10(own) + 0.05)  # 3 is a little less than √10
    return [float(f"{10 ** (step / 2):.0e}") for step in range(rung - 1, rung + 3)]


def step_beyond(edge: float, tried: list[float]) -> float | None:
    """The next value of an axis. None if `edge` is inside it, or 0, where a setting is off."""
    axis = sorted(set(tried), key=lambda value: abs(value - edge))
    if not edge or len(axis) < 2 or min(axis) < edge < max(axis):
        return None
    step, value = edge - axis[1], round(2 * edge - axis[1], 12)
    is_even = len(axis) > 2 and all(math.isclose(a - b, step) for a, b in pairwise(axis))
    if edge * axis[1] > 0 and not (is_even and value * edge > 0):  # short of 0, the ratio takes over
        value = exact = edge * edge / axis[1]
        if not (isinstance(edge, int) and exact.is_integer()):  # a rank of 32 stays 32
            # A power of ten, or else the fewest digits, within a tenth of the step.
            power = math.copysign(float(f"1e{round(math.log10(abs(exact)))}"), exact)
            options = [power, *(float(f"{exact:.{digits}g}") for digits in range(1, 18))]
            value = next(it for it in options if abs(math.log(it / exact)) <= abs(math.log(exact / edge)) / 10)
    return (int(value) if isinstance(edge, int) and value == int(value) else value) or None
