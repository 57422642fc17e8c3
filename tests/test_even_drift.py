"""The clock with a budget and even rungs."""

from dataclasses import replace

from helpers import stage, train_settings
from hypothesis import given
from hypothesis import strategies as st

from cl_sweep.replay import EvenDrift
from cl_sweep.replay.schedule import Step


def passes_in(clock, lengths, budget=4, memory=1, **train):
    clock.start_task(replace(stage(len(lengths), memory, budget), train=train_settings(**train)))
    decisions = [clock.after_step(Step(at, 0.0, l2), None) for at, l2 in enumerate(lengths, 1)]
    return [at for at, decision in enumerate(decisions, 1) for _ in range(decision.passes)]


def after_a_first_task(lengths, drift="l2", last="before_end", **train):
    clock = EvenDrift(drift, last)
    assert passes_in(clock, lengths, memory=0, **train) == []
    return clock


def test_equal_steps_give_the_uniform_timetable_whatever_the_last_tasks_length():
    assert passes_in(after_a_first_task([0.1] * 30), [0.1] * 100) == [20, 40, 60, 80]


def test_the_last_rung_may_lie_at_the_end_and_its_pass_still_leaves_half_a_gap():
    assert passes_in(after_a_first_task([0.1] * 100, last="at_end"), [0.1] * 100) == [25, 50, 75, 90]


def test_a_faster_drift_spends_the_budget_sooner():
    assert passes_in(after_a_first_task([1] * 100), [2] * 100) == [10, 20, 30, 40]


def test_a_slow_or_unknown_drift_spends_it_one_gap_late():
    assert passes_in(after_a_first_task([1] * 100), [0.01] * 100) == [40, 60, 80, 90]
    assert passes_in(after_a_first_task([0] * 100), [1] * 100) == [40, 60, 80, 90]


def test_over_the_learning_rate_its_decay_no_longer_pulls_the_passes_forward():
    falling = list(range(100, 0, -1))
    assert passes_in(after_a_first_task(falling), falling) == [11, 23, 37, 56]
    assert passes_in(after_a_first_task(falling, "l2_over_lr"), falling) == [20, 40, 60, 80]


lengths = st.lists(st.floats(0, 10), min_size=1, max_size=40)


@given(lengths, lengths, st.integers(0, 9), st.sampled_from(["l2", "l2_over_lr"]), st.booleans())
def test_the_budget_is_always_spent_exactly(first, second, budget, drift, at_end):
    clock = after_a_first_task(first, drift, "at_end" if at_end else "before_end", warmup_steps=3)
    assert len(passes_in(clock, second, budget, warmup_steps=3)) == budget
