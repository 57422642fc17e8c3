"""The power of a paired t-test: the smallest difference that it would show, and the pairs that a smaller one needs."""

import math
from bisect import bisect_left
from functools import cache

from scipy.special import nctdtrinc, stdtrit

from cl_sweep.report.statistics import MIN_PAIRS, PairedTest

POWER = 0.8
MAX_PAIRS = 100_000


def detectable_difference(test: PairedTest, level: float) -> float:
    """The true difference that a two-sided test at `level` shows four times in five. NaN if there was no test."""
    return math.nan if math.isnan(test.error) else _errors_needed(test.pairs, level) * test.error


def more_pairs_needed(test: PairedTest, difference: float, level: float) -> float:
    """To make `difference` detectable, if the spread stays as it is. Infinite past MAX_PAIRS."""
    if math.isnan(test.error):
        return math.nan

    def is_enough(pairs: int) -> bool:
        return _errors_needed(pairs, level) * test.error * math.sqrt(test.pairs / pairs) <= difference

    needed = bisect_left(range(MAX_PAIRS + 1), True, lo=MIN_PAIRS, key=is_enough)
    return math.inf if needed > MAX_PAIRS else max(0, needed - test.pairs)


@cache
def _errors_needed(pairs: int, level: float) -> float:
    """The noncentrality at which t passes its critical value, on the right side, with probability POWER."""
    return float(nctdtrinc(pairs - 1, 1 - POWER, stdtrit(pairs - 1, 1 - level / 2)))
