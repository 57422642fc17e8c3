import math

import numpy as np
import pytest
from scipy import stats

from cl_sweep.report import statistics
from cl_sweep.report.statistics import holm, split_variance, verdict


def paired_test(differences, margin, weights=None):
    return statistics.paired_test(differences, margin, weights or [1 / len(differences) for _ in differences])


@pytest.mark.parametrize("pairs", [3, 4, 9, 40])
def test_against_scipy(pairs):
    random = np.random.default_rng(pairs)
    ours, theirs = random.normal(70.4, 1, pairs), random.normal(70, 1, pairs)
    test, expected = paired_test(list(ours - theirs), margin=1.5), stats.ttest_rel(ours, theirs)
    assert (test.p, test.low, test.high) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    one_sided = [
        stats.ttest_1samp(ours - theirs, bound, alternative=side).pvalue
        for bound, side in ((-1.5, "greater"), (1.5, "less"))
    ]
    assert test.p_equivalent == pytest.approx(max(one_sided))


def test_holm_worked_on_paper():
    assert holm([0.04, 0.01, math.nan, 0.03, 0.6]) == pytest.approx([0.09, 0.04, math.nan, 0.09, 0.6], nan_ok=True)
    assert holm([0.6, 0.7]) == [1, 1]


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([], "cannot tell"),
        ([30, 30.1], "cannot tell"),
        ([2, 2, 2], "cannot tell"),
        ([-4, 5, 1], "cannot tell"),
        ([5, 5.5, 6], "better"),
        ([-5, -5.5, -6], "worse"),
        ([-0.1, 0, 0.1], "equivalent"),
        ([0.3, 0.31, 0.32], "better, within the margin"),
    ],
)
def test_verdicts(differences, expected):
    test = paired_test(differences, margin=1)
    assert verdict(test.difference, test.p, test.p_equivalent) == expected


def test_unequal_weights_keep_the_intervals_promise():
    weights = [1 / 3, 1 / 3, *[1 / 15] * 5]  # two orders with one seed, and one with five
    rows = np.random.default_rng(0).normal(0.7, 1.3, (4000, 7))
    tests = [paired_test(list(row), 1, weights) for row in rows]
    assert tests[0].difference == pytest.approx((rows[0, 0] + rows[0, 1] + rows[0, 2:].mean()) / 3)
    assert 0.945 < np.mean([test.low < 0.7 < test.high for test in tests]) < 0.98


def with_spread_1(pairs):
    values = np.arange(pairs)
    return paired_test(list(values / values.std(ddof=1)), 1)


@pytest.mark.parametrize(("pairs", "level"), [(3, 0.05), (3, 0.05 / 25), (9, 0.05), (30, 0.005)])
def test_the_detectable_difference_is_shown_four_times_in_five(pairs, level):
    difference = with_spread_1(pairs).detectable(level)
    studies = np.random.default_rng(1).normal(difference, 1, (20_000, pairs))
    assert np.mean(stats.ttest_1samp(studies, 0, axis=1).pvalue < level) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(("effect", "pairs"), [(0.2, 199), (0.5, 34), (0.8, 15), (1, 10)])
def test_the_pairs_needed_are_the_textbooks(effect, pairs):
    assert with_spread_1(4).more_pairs(effect, 0.05) == pairs - 4
    assert with_spread_1(pairs).detectable(0.05) < effect < with_spread_1(pairs - 1).detectable(0.05)


def test_power_at_its_limits():
    assert with_spread_1(40).more_pairs(1, 0.05) == 0
    assert with_spread_1(4).more_pairs(1e-3, 0.05) == math.inf
    untested = paired_test([1, 2], 1)
    assert math.isnan(untested.more_pairs(1, 0.05)) and math.isnan(untested.detectable(0.05))


def test_the_two_parts_of_the_variance_are_those_that_made_the_data():
    random, seeds, sizes = np.random.default_rng(2), 6, (30, 60)
    splits, means = [], []
    for _ in range(2000):
        of_seed = random.normal(0, 1, (seeds, 1))
        tasks = [of_seed + random.normal(0, 3, size) + random.normal(0, 4, (seeds, size)) for size in sizes]
        splits.append(split_variance(tasks, [1 / seeds] * seeds))
        means.append(sum(task.mean() for task in tasks))
    examples, of_seeds = sum((9 + 16 / seeds) / size for size in sizes), 2**2 / seeds
    assert np.mean(splits, axis=0)[0] == pytest.approx(examples, rel=0.03)
    assert np.mean(splits, axis=0)[1] == pytest.approx(of_seeds, rel=0.05)
    assert np.var(means) == pytest.approx(examples + of_seeds, rel=0.1)
