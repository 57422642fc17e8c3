"""Paired t-tests with their power, an equivalence test, Holm's correction, and the parts of a variance."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import nctdtrinc, stdtr, stdtrit

LEVEL, POWER = 0.05, 0.8
MIN_PAIRS, MAX_PAIRS = 3, 100_000
NO_SPREAD = 1e-9  # below this, differences are equal but for rounding
CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class PairedTest:
    """All but `pairs` and `difference` are NaN where there are too few pairs for a test."""

    pairs: int
    difference: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    p_equivalent: float = math.nan
    difference_std: float = math.nan
    standard_error: float = math.nan

    def detectable(self, level: float) -> float:
        """The true difference that a two-sided test at `level` shows with probability POWER."""
        return _errors_needed(self.pairs, level) * self.standard_error if self.pairs >= MIN_PAIRS else math.nan

    def more_pairs(self, difference: float, level: float) -> float:
        """How many more would make `difference` detectable, if the spread stays as it is. Infinite past MAX_PAIRS."""
        if self.pairs < MIN_PAIRS:
            return math.nan

        def is_enough(pairs: int) -> bool:
            return _errors_needed(pairs, level) * self.standard_error * math.sqrt(self.pairs / pairs) <= difference

        needed = bisect_left(range(MAX_PAIRS + 1), True, lo=MIN_PAIRS, key=is_enough)
        return math.inf if needed > MAX_PAIRS else max(0, needed - self.pairs)


def _errors_needed(pairs: int, level: float) -> float:
    """The noncentrality at which t passes its critical value, on the right side, with probability POWER."""
    return float(nctdtrinc(pairs - 1, 1 - POWER, stdtrit(pairs - 1, 1 - level / 2)))


def paired_test(differences: Sequence[float], margin: float, weights: Sequence[float]) -> PairedTest:
    """A two-sided t-test with its 95% interval, and two one-sided tests that the mean lies within ±margin.

    `weights` add up to 1. Unequal ones widen the interval, and make the test slightly conservative.
    """
    pairs, mean = len(differences), fmean(differences, weights) if differences else math.nan
    if pairs < MIN_PAIRS:
        return PairedTest(pairs, mean)
    spread = float(np.std(differences, ddof=1))
    if spread < NO_SPREAD:
        spread = margin  # saturated tasks give equal differences, but a few equal small ones may be chance
    error, freedom = spread * math.hypot(*weights), pairs - 1
    reach = stdtrit(freedom, 1 - LEVEL / 2) * error
    p, p_equivalent = 2 * stdtr(freedom, -abs(mean) / error), stdtr(freedom, (abs(mean) - margin) / error)
    return PairedTest(pairs, mean, mean - reach, mean + reach, p, p_equivalent, spread, error)


def holm(p_values: Sequence[float]) -> list[float]:
    """A NaN is no test: it stays NaN and is not counted."""
    tested = sorted((p, at) for at, p in enumerate(p_values) if not math.isnan(p))
    corrected, highest = [math.nan] * len(p_values), 0.0
    for rank, (p, at) in enumerate(tested):
        highest = corrected[at] = max(highest, min(1.0, (len(tested) - rank) * p))
    return corrected


def verdict(difference: float, p: float, p_equivalent: float) -> str:
    within_margin = p_equivalent < LEVEL
    if p < LEVEL:
        direction = "better" if difference > 0 else "worse"
        return f"{direction}, within the margin" if within_margin else direction
    return "equivalent" if within_margin else CANNOT_TELL


def split_variance(tasks: Sequence[np.ndarray], weights: Sequence[float]) -> tuple[float, float]:
    """The parts of a mean difference's variance that come from the examples and from the seeds.

    Each task has a table of n units by m examples, in which difference = mean + unit + example + residual. The mean's
    variance is var(example) / m + var(residual) / (n m), summed over the tasks, plus var(unit) / n. They are estimated
    as in a two-way analysis of variance with random effects. `weights` are the units'.
    """
    examples = residual = 0.0
    for table in tasks:
        units, size = table.shape
        examples += np.average(table, axis=0, weights=weights).var(ddof=1) / size
        residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
        residual += (residuals**2).sum() / ((units - 1) * (size - 1)) / size
    between_units = np.sum([table.mean(axis=1) for table in tasks], axis=0).var(ddof=1)
    return float(examples), float(max(0, between_units - residual) * np.square(weights).sum())
