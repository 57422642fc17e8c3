"""The table of what predicts forgetting, on traces in which we know the answer."""

import json

import numpy as np
import pytest
from helpers import write
from made_up import MadeUp

from cl_sweep.report.timing.tables import CUES, foretelling

TASKS = ["animal", "place", "mood"]


@pytest.fixture
def problems():
    return []


@pytest.fixture
def table(tmp_path, problems):
    runs = MadeUp(tmp_path)

    def of(traces, outcome):
        """`traces` are by order and seed."""
        for (order, seed), lines in traces.items():
            tasks = [*TASKS, *("xy" if order == 1 else "yx")]
            run = runs.add("forecast", 50, order, seed, tasks, schedule={"predictors": {}})
            write(run.trace_path, "".join(json.dumps(line) + "\n" for line in lines))
        [group] = runs.groups()
        found = [it.values[it.values["outcome"] == outcome] for it in foretelling(group)]
        problems[:] = group.problems
        return found[0].set_index("signal") if found else None

    return of


def trace(seed, loss, steps=150, target="forgetting"):
    """Readings whose signals are noise. `loss` gives the next probe loss from the readings so far."""
    noise, lines = np.random.default_rng(seed), []
    for task in TASKS[1:]:
        for step in range(1, steps + 1):
            value = loss(lines, noise) if step > 2 else 0.0
            line = {"event": "step", "task": task, "step": step, "probe_loss": value, "probe_score": -value}
            line |= {f"input_{cue}": noise.normal() for cue in CUES} | {f"forecast_{target}": noise.normal()}
            line |= {"input_steps_left": 1 - step / steps, "input_since_replay": step / steps, "input_loss_rise": value}
            lines.append(line | ({f"true_{target}": 0} if step > 2 else {}))
    return lines


def seeds(loss, **options):
    return {(1, seed): trace(seed, loss, **options) for seed in range(3)}


@pytest.mark.parametrize("outcome", ["later loss rise", "later score fall"])
def test_the_signal_is_found_and_no_other_is_credited(table, outcome):
    found = table(seeds(lambda lines, noise: lines[-1]["probe_loss"] + lines[-2]["input_kl"] + noise.normal()), outcome)
    assert (found["r2"]["kl"], found["gain"]["kl"]) == pytest.approx((0.5, 0.5), abs=0.05)
    assert found["correlation"]["kl"] > 0.6 and found["helped"]["kl"] == 3
    assert found["gain"].drop(["step count", "kl"]).max() < 0.02


def test_jitter_predicts_nothing_later(table):
    traces = seeds(lambda lines, noise: noise.normal())
    assert table(traces, "later loss rise")["gain"].max() < 0.01
    assert table({}, "next loss rise*")["gain"]["loss_rise"] == pytest.approx(0.5, abs=0.05)


def test_what_the_place_in_the_stream_tells_is_the_step_counts(table):
    def loss(lines, noise):
        last = lines[-1]
        return last["probe_loss"] + (last["task"] == "mood") + np.log(last["step"]) + 0.1 * noise.normal()

    found = table(seeds(loss), "next loss rise*")
    assert found["r2"]["step count"] > 0.98 and found["r2"]["loss_rise"] > 0.5 and found["gain"].max() < 0.005


def test_a_line_is_judged_on_runs_that_it_was_not_fitted_to(table):
    traces = {
        (1, seed): trace(seed, lambda lines, _, slope=slope: lines[-1]["probe_loss"] + slope * lines[-1]["input_kl"])
        for seed, slope in enumerate((1, 0))
    }
    assert table(traces, "next loss rise*")["r2"]["kl"] == pytest.approx(-1, abs=0.2)  # fitted to both: +0.5


def test_a_forecast_is_judged_as_it_was_made(table):
    traces = seeds(lambda lines, _: lines[-1]["probe_loss"] - lines[-1]["forecast_recovery"] / 2, target="recovery")
    found = table(traces, "loss recovered*")
    assert found["correlation"]["forecast"] == pytest.approx(1)
    assert found["r2"]["forecast"] == pytest.approx(0, abs=0.02)  # twice the truth is as far off as 0 is


def test_orders_that_begin_alike_count_once_and_what_is_lacking_is_named(table, problems, tmp_path):
    def loss(lines, noise):
        return noise.normal()

    assert table({(1, 0): trace(0, loss), (2, 0): trace(1, loss)}, "next loss rise*") is None
    assert "next loss rise of forecast; loss recovered of forecast. An outcome" in "".join(problems)
    assert set(table({(1, 1): trace(2, loss)}, "next loss rise*")["readings"]) == {2 * 2 * 148}
    (tmp_path / "0003" / "trace.jsonl").unlink()
    table({}, "")
    assert "0003 has no whole trace" in "".join(problems)
