"""Paired t-tests, an equivalence test and Holm's correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.special import stdtr, stdtrit

LEVEL = 0.05
MIN_PAIRS = 3
# Below this, differences are equal but for rounding.
NO_SPREAD = 1e-9
CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class PairedTest:
    """All but `pairs` and `mean` are NaN where the differences cannot carry a test."""

    pairs: int
    mean: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    p_equivalent: float = math.nan
    spread: float = math.nan  # of the differences
    error: float = math.nan  # of their mean


def standard_deviation(values: Sequence[float]) -> float:
    """That of a sample, so NaN for fewer than two values. `statistics.stdev` is many times slower."""
    if len(values) < 2:
        return math.nan
    mean = fmean(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1))


def paired_test(differences: Sequence[float], margin: float, weights: Sequence[float] | None = None) -> PairedTest:
    """A two-sided t-test with its 95% interval, and two one-sided tests that the mean lies within ±margin.

    `weights` add up to 1. Unequal ones widen the interval, and make the test slightly conservative.
    """
    pairs = len(differences)
    if not pairs:
        return PairedTest(0, math.nan)
    weights = weights or [1 / pairs] * pairs
    mean, spread = fmean(differences, weights), standard_deviation(differences)
    if pairs < MIN_PAIRS:
        return PairedTest(pairs, mean)
    if spread < NO_SPREAD:
        spread = margin  # saturated tasks give equal differences, but a few equal small ones may be chance
    error, freedom = spread * math.hypot(*weights), pairs - 1
    reach = float(stdtrit(freedom, 1 - LEVEL / 2)) * error
    return PairedTest(
        pairs,
        mean,
        low=mean - reach,
        high=mean + reach,
        p=float(2 * stdtr(freedom, -abs(mean) / error)),
        p_equivalent=float(stdtr(freedom, (abs(mean) - margin) / error)),
        spread=spread,
        error=error,
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """A NaN is no test: it stays NaN and is not counted."""
    tested = sorted((p, at) for at, p in enumerate(p_values) if not math.isnan(p))
    corrected, highest = [math.nan] * len(p_values), 0.0
    for rank, (p, at) in enumerate(tested):
        highest = corrected[at] = max(highest, min(1.0, (len(tested) - rank) * p))
    return corrected


def verdict(mean: float, p: float, p_equivalent: float) -> str:
    within_margin = p_equivalent < LEVEL
    if p < LEVEL:
        direction = "better" if mean > 0 else "worse"
        return f"{direction}, within the margin" if within_margin else direction
    return "equivalent" if within_margin else CANNOT_TELL
