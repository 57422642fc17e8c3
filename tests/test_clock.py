import math
import random
from statistics import fmean, pstdev

import pytest
import torch
from helpers import clock_settings, probe_settings, stage
from hypothesis import given
from hypothesis import strategies as st

from cl_sweep.replay import DriftClock, FixedCue, Gate, KlCue, PerfCue
from cl_sweep.replay.clock import ProbeStep
from cl_sweep.replay.cues import Reading
from cl_sweep.replay.schedule import Step


class ScriptedProber:
    probes = ("one",)

    def __init__(self, kl=(), score=(), hidden=()):
        self.scripts = [iter(values) for values in (kl, score, hidden)]

    def measure(self):
        kl, score, hidden = (next(script, 0.0) for script in self.scripts)
        return Reading(kl=kl, hidden_change=hidden, loss=0, baseline_loss=0, entropy=0, score=score, baseline_score=0.5)


def drive(clock, lengths, prober=None):
    clock.start_task(stage())
    return [clock.after_step(Step(at, 0.0, l2), prober or ScriptedProber()) for at, l2 in enumerate(lengths, 1)]


def replay_steps(decisions):
    return [at for at, decision in enumerate(decisions, 1) if decision.passes]


def fixed(cue, weight, **changes):
    return FixedCue(clock_settings(**changes), probe_settings(), cue, weight)


def gated(**changes):
    return Gate(clock_settings(), probe_settings(), 2, **changes)


@given(st.floats(1e-8, 1e3))
def test_constant_steps_replay_at_24_48_96(length):
    assert replay_steps(drive(DriftClock(clock_settings()), [length] * 800)) == [24, 48, 96, 192, 384, 768]


def test_a_list_is_a_ladder_that_ends():
    clock = DriftClock(clock_settings(ladder=[1, 2, 4, 7]))
    assert replay_steps(drive(clock, [0.1] * 500)) == [24, 48, 96, 168]


def test_several_thresholds_at_once_are_one_pass():
    last = drive(DriftClock(clock_settings()), [1] * 24 + [200])[-1]
    assert (last.passes, last.trace["crossed"], last.trace["tau"]) == (1, 3, 224)


def test_each_task_has_its_own_clock():
    clock = DriftClock(clock_settings())
    drive(clock, [1] * 100)
    assert replay_steps(drive(clock, [0.01] * 100)) == [24, 48, 96]


def test_stream_scope_spends_the_first_tasks_thresholds():
    clock = DriftClock(clock_settings(scope="stream"))
    drive(clock, [1] * 100)
    assert replay_steps(drive(clock, [1] * 300)) == [92, 284]


@pytest.mark.parametrize(("lengths", "words"), [([1] * 23, "before its day"), ([0] * 24 + [1] * 50, "length zero")])
def test_no_day_means_no_replay_and_a_warning(lengths, words):
    clock = fixed(KlCue(), 2)
    assert replay_steps(drive(clock, lengths, ScriptedProber(kl=range(99)))) == []
    [warning] = clock.end_task(stage())
    assert words in warning
    assert clock.end_task(stage(memory=0)) == []


def test_speed_leaves_the_day_and_hurries_the_rest():
    assert replay_steps(drive(DriftClock(clock_settings(speed=2)), [1] * 120)) == [24, 36, 60, 108]


def test_probes_come_every_8_steps_after_a_day_without_cues():
    decisions = drive(fixed(KlCue(), 100), [1] * 50, ScriptedProber(kl=[5, 9, 20]))
    assert [at for at, decision in enumerate(decisions, 1) if "cue_kl" in decision.trace] == [32, 40, 48]
    assert decisions[23].trace["day"] == 24


def test_one_deviation_at_lambda_2_pushes_twice_as_hard_as_the_weights():
    decisions = drive(fixed(KlCue(), 2), [0.5] * 40, ScriptedProber(kl=[1, 3]))
    assert decisions[31].trace["tau"] == 16
    assert decisions[39].trace["tau"] == 20 + 2 * (8 * 0.5)


@given(st.lists(st.floats(0, 50), min_size=1, max_size=30), st.floats(0, 8))
def test_tau_follows_the_formula_and_never_runs_backwards(cues, weight):
    decisions = drive(fixed(KlCue(), weight), [0.25] * (24 + 8 * len(cues)), ScriptedProber(kl=cues))
    scores = [(cue - fmean(cues[:at])) / max(pstdev(cues[:at]), 1e-3) for at, cue in enumerate(cues, 1)]
    pushed = sum(weight * 2.0 * min(max(score, 0), 3) for score in scores)
    taus = [decision.trace["tau"] for decision in decisions]
    assert taus[-1] == pytest.approx(0.25 * len(decisions) + pushed, abs=1e-6)
    assert taus == sorted(taus)


@given(st.lists(st.floats(1e-3, 10), min_size=24, max_size=200), st.integers(-10, 10))
def test_replays_do_not_depend_on_the_unit_of_length(lengths, power):
    def steps(scale):
        prober = ScriptedProber(kl=[math.sin(at) + at / 9 for at in range(30)])
        return replay_steps(drive(fixed(KlCue(), 2), [scale * length for length in lengths], prober))

    assert steps(1) == steps(2.0**power)


@given(st.lists(st.floats(1e-3, 10), min_size=24, max_size=200))
def test_every_threshold_below_tau_is_crossed_once(lengths):
    decisions = drive(DriftClock(clock_settings()), lengths)
    days = decisions[-1].trace["tau"] / decisions[23].trace["day"]
    assert (
        sum(decision.trace.get("crossed", 0) for decision in decisions) == math.floor(math.log2(days * (1 + 1e-9))) + 1
    )


def test_a_rare_cue_is_clipped_and_noise_is_floored():
    clipped = drive(fixed(KlCue(), 1), [1] * (24 + 8 * 26), ScriptedProber(kl=[0] * 25 + [1]))[-1].trace
    assert (clipped["s_kl"], clipped["z_kl"]) == (pytest.approx(5), 3 * 8)
    noise = drive(fixed(KlCue(), 1), [1] * 40, ScriptedProber(kl=[0, 2e-7]))[-1].trace
    assert noise["s_kl"] == pytest.approx(1e-4)


@pytest.mark.parametrize(("scope", "moves"), [("task", 2), ("stream", 1)])
def test_one_large_kl_silences_the_cue_only_in_stream_scope(scope, moves):
    clock = fixed(KlCue(), 2, scope=scope)
    drive(clock, [1] * 40, ScriptedProber(kl=[0, 1000]))
    drive(clock, [1] * 40, ScriptedProber(kl=[0.1, 0.2]))
    assert clock.summary()["moved_the_clock"] == {"kl": moves}


def test_perf_is_the_drop_and_never_a_gain():
    decisions = drive(fixed(PerfCue(), 1), [1] * 40, ScriptedProber(score=[0.75, 0.125]))
    assert (decisions[31].trace["cue_perf"], decisions[39].trace["cue_perf"]) == (0, 0.375)


@pytest.mark.parametrize("compares", ["z", "s"])
def test_the_gate_matches_autograd_and_torchs_adam(compares):
    draw, gate = random.Random(0), gated(compares=compares)
    raw = torch.tensor([0, *[math.log(math.expm1(2))] * 2], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([raw], lr=0.05)
    for at in range(60):
        scores = [1.5, 1.5] if at % 5 == 0 else [draw.uniform(-2, 4), draw.uniform(-2, 4)]
        pushes, drift = [min(max(score, 0), 3) for score in scores], draw.uniform(0, 2)
        gate.learn(ProbeStep(*(dict(zip(("kl", "perf"), pair, strict=True)) for pair in (scores, pushes)), drift, 9))
        loss = ((torch.nn.functional.softplus(raw[1:]) * raw.new_tensor(pushes) - drift) ** 2).sum()
        kl, perf = pushes if compares == "z" else scores
        if kl != perf or compares == "z":
            loss += torch.nn.functional.binary_cross_entropy(raw[0].sigmoid(), raw.new_tensor(kl > perf))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    expected = [raw[0].sigmoid().item(), *torch.nn.functional.softplus(raw[1:]).tolist()]
    assert list(gate.learned().values()) == pytest.approx(expected, abs=1e-9)


def test_the_clock_advances_before_the_gate_learns_and_a_rounding_tie_is_a_tie():
    trace = drive(gated(compares="s"), [1] * 40, ScriptedProber(kl=[0.1, 0.7], score=[0.5, 0.125]))[-1].trace
    assert trace["tau"] == pytest.approx(40 + 0.5 * 2 * 8 + 0.5 * 2 * 8)
    assert trace["alpha"] == 0.5
    assert trace["lambda_kl"] < 2


def test_the_gates_state_lasts_for_the_stream():
    clock = gated()
    learned = drive(clock, [1] * 56, ScriptedProber(kl=[1, 2, 3, 4]))[-1].trace["alpha"]
    clock.start_task(stage())
    assert clock.summary()["alpha"] == learned > 0.5


def test_a_fixed_alpha_stays():
    trace = drive(gated(alpha=0.25), [1] * 40, ScriptedProber(kl=[1, 2]))[-1].trace
    assert (trace["alpha"], trace["tau"]) == (0.25, pytest.approx(40 + 0.25 * 2 * 8))


def test_the_gates_targets(monkeypatch):
    gate, seen = gated(target="hidden"), []
    monkeypatch.setattr(gate, "learn", lambda step: seen.append(step) or {})
    drive(gate, [1] * 24 + [0.5] * 8 + [2] * 8, ScriptedProber(hidden=[1, 3]))
    assert [(step.weight_drift, step.hidden_drift) for step in seen] == [(0.5, 1), (2, 1.5)]


@pytest.mark.parametrize(("target", "rises"), [("weights", True), ("hidden", False)])
def test_the_target_chooses_what_lambda_follows(target, rises):
    gate = gated(target=target)
    gate.learn(ProbeStep({"kl": 1, "perf": 0}, {"kl": 1, "perf": 0}, weight_drift=3, hidden_drift=1))
    assert (gate.learned()["lambda_kl"] > 2) == rises
