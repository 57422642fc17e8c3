import random

import pytest
from helpers import LEARNS, Study, hash_of, stage
from hypothesis import given
from hypothesis import strategies as st

from cl_sweep.replay import Forecast, UniformSteps
from cl_sweep.replay.cues import Reading
from cl_sweep.replay.forecast import fit_line
from cl_sweep.replay.schedule import Step

FORECAST = ("method=forecast", "data.holdout=8")


class World:
    """Probes whose loss gains rise(step) at each step, and loses gain(step) in a pass. Their entropy shows `sign`."""

    probes = ("one",)

    def __init__(self, rise=lambda step: 0.0, gain=lambda step: 0.0, sign=lambda step: 0.0):
        self.rise, self.gain, self.sign = rise, gain, sign

    def measure(self):
        entropy = self.sign(self.step)
        return Reading(
            kl=0, hidden_change=0, loss=self.loss, baseline_loss=1, entropy=entropy, score=1, baseline_score=1
        )

    def task(self, schedule, steps, budget):
        """The steps that passes followed."""
        self.loss, self.trace, passes = 1.0, [], []
        schedule.start_task(stage(steps, budget=budget))
        for self.step in range(1, steps + 1):
            self.loss += self.rise(self.step)
            decision = schedule.after_step(Step(self.step, 0.0, 0.5), self)
            self.trace += [decision.trace] * bool(decision.trace)
            for _ in range(decision.passes):
                self.loss -= self.gain(self.step)
                self.trace.append(schedule.probe_after_replay(self))
                passes.append(self.step)
        return passes


def forecast(**changes):
    values = {"predicts": "recovery", "inputs": ["entropy"], "shrinkage": 1, "earlier": 1, "later": 1, "interval": 4}
    return Forecast(**values | changes)


def noisy(seed):
    noise = random.Random(seed)
    return World(*[lambda step: noise.gauss(0, 1)] * 3)


@given(
    steps=st.integers(1, 60),
    budgets=st.lists(st.integers(0, 9), min_size=1, max_size=3),
    interval=st.integers(1, 9),
    slack=st.tuples(*[st.sampled_from([0, 0.3, 1, 100])] * 2),
    predicts=st.sampled_from(["recovery", "forgetting"]),
)
def test_the_budget_is_spent_exactly_and_within_the_slack(steps, budgets, interval, slack, predicts):
    schedule, world = forecast(predicts=predicts, interval=interval, earlier=slack[0], later=slack[1]), noisy(steps)
    for budget in budgets:
        passes, gap = world.task(schedule, steps, budget), steps / (budget + 1)
        assert len(passes) == budget
        for j, step in enumerate(passes, 1):
            assert max(j - slack[0], 0.5) * gap - 0.5 <= step <= max(1, min(j + slack[1], budget + 0.5) * gap + 0.5)


@given(steps=st.integers(1, 60), budget=st.integers(0, 9))
def test_without_slack_it_is_uniform(steps, budget):
    schedule, world = forecast(earlier=0, later=0), noisy(0)
    uniform = World().task(UniformSteps(), steps, budget)
    assert [world.task(schedule, steps, budget) for _ in range(2)] == [uniform] * 2


@pytest.mark.parametrize("direction", [1, -1])
def test_it_learns_when_a_pass_helps_whichever_way_the_sign_points(direction):
    def gain(step):
        return float(step % 3 == 0)

    schedule, world = forecast(interval=1, earlier=0.5, later=0.5), World(gain=gain, sign=lambda s: direction * gain(s))
    assert world.task(schedule, 40, 3) == [10, 20, 30]  # nothing is known yet
    assert [gain(step) for step in world.task(schedule, 40, 3)] == [1, 1, 1]
    assert direction * schedule.summary()["predictors"]["recovery"]["slopes"]["entropy"] > 0.3


def test_it_learns_to_replay_just_before_loss_is_lost():
    schedule = forecast(predicts="forgetting", interval=1, earlier=0.5, later=0.5)
    world = World(rise=lambda step: float(step % 7 == 1), sign=lambda step: float(step % 7 == 0))
    world.task(schedule, 40, 3)
    assert [step % 7 for step in world.task(schedule, 40, 3)] == [0, 0, 0]


def test_true_values_keep_passes_and_short_intervals_out_of_forgetting():
    world = World(rise=lambda step: 0.25, gain=lambda step: 3.0)
    assert world.task(forecast(), 20, 1) == [10]
    # The readings follow steps 4, 8 and 10, the pass, and steps 14 and 18.
    assert [(line.get("true_forgetting"), line.get("true_recovery")) for line in world.trace] == [
        (None, None),
        (1, None),
        (None, None),
        (None, 3),
        (1, None),
        (1, None),
    ]
    assert [line["input_l2"] for line in world.trace] == [2, 2, 1, 1, 2, 2]
    assert [line["input_loss_rise"] for line in world.trace] == [1, 2, 2.5, -0.5, 0.5, 1.5]
    assert [line["input_since_replay"] for line in world.trace] == [0.2, 0.4, 0.5, 0, 0.2, 0.4]


def test_the_predictor_is_least_squares_shrunk_toward_the_mean():
    rows = [[0, 7], [1, 7], [2, 7], [3, 7]]
    truths = dict(enumerate([1, 3, 5, 7]))
    assert fit_line(rows, truths, 1e-12)([[10, 0]]) == pytest.approx([21])
    # As many rows without an effect as with one halve the slope.
    halved = fit_line(rows, truths, 4)
    assert (halved.intercept, *halved.slopes) == pytest.approx((2.5, 1, 0))


def test_its_identity_is_its_settings():
    changes = ("seed=42", "method.predicts=recovery", "method.inputs=kl", "method.later=0", "probe.interval=3")
    assert len({hash_of(*FORECAST, change) for change in changes}) == len(changes)
    assert hash_of(*FORECAST, "lambda=4", "clock.speed=2") == hash_of(*FORECAST)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("forecast"))
    options = (*LEARNS, "data.holdout=8", "probe.interval=1", "method.match=baseline")
    found = {run.result["method"]: run for run in study.sweep(*options, "method=uniform,forecast")}
    return found | {
        "held": study.run(*options, "method=forecast", "method.earlier=0", "method.later=0"),
        "recovery": study.run(*options, "method=forecast", "method.predicts=recovery"),
    }


def test_a_run_spends_its_references_passes_and_counts_its_probes(runs):
    result, reference = runs["forecast"].result, runs["baseline"].result
    assert [replay["task"] for replay in result["replays"]] == [replay["task"] for replay in reference["replays"]]
    assert result["cost"]["replay"]["tokens"] == reference["cost"]["replay"]["tokens"]
    assert result["cost"]["probe"]["tokens"] > 0 == reference["cost"]["probe"]["tokens"]
    assert result["schedule"]["predictors"]["recovery"]["truths"] == result["replay_passes"]
    assert "true values: forgetting = " in (runs["forecast"].path / "run.log").read_text()


def test_its_probes_change_no_weight(runs):
    assert runs["held"].adapter == runs["uniform"].adapter


def test_a_run_whose_forecast_came_too_late_says_so(runs, study):
    late = study.run(*FORECAST, "method.predicts=recovery", "method.passes=1").result
    assert late["schedule"]["passes_forecast"] == 0 and "as method=uniform" in late["warnings"][0]
    timely = runs["recovery"].result
    assert timely["schedule"]["passes_forecast"] == timely["replay_passes"] - 3 > 0 and not timely["warnings"]
