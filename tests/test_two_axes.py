"""`schedule=` adds replay passes to any method."""

from collections import Counter

import pytest
from helpers import ROOT, advance_to, hash_of, options_in, plan, refusal, runner_for

from cl_sweep.cli import main

SCHEDULES = sorted(options_in("schedule"))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_alone_is_the_method_of_its_name(name):
    ways = [[f"method={name}"], ["method=none", f"schedule={name}"]]
    assert len({(run.name, run.label) for way in ways for run in plan(*way, "data.holdout=8")}) == 1


def test_a_method_of_any_kind_takes_a_schedule():
    runs = plan("method=none,joint,olora,mix,forever", "schedule=none,gate")
    names = Counter(run.settings.method.name for run in runs)
    assert names == {"none": 1, "gate": 1, "joint": 1, "olora": 2, "mix": 2, "forever": 2}
    assert len({run.label for run in runs}) == len(runs)


def test_no_schedule_leaves_a_method_as_it_is():
    assert (
        hash_of("method=olora", "schedule=none") == hash_of("method=olora", "schedule=null") == hash_of("method=olora")
    )
    assert hash_of("method=gate", "schedule=null") == hash_of("method=gate")


@pytest.mark.parametrize(
    ("typed", "same"),
    [
        ("method=none schedule=gate schedule.lr=0.5 lambda=4", "method=gate method.lr=0.5 lambda=4"),
        ("method=none schedule=end schedule.match=gate", "method=end method.match=gate"),
        ("method=olora schedule=end method.passes=2", "method=olora schedule=end schedule.passes=2"),
    ],
)
def test_a_schedules_keys(typed, same):
    assert hash_of(*typed.split()) == hash_of(*same.split()) != hash_of(*typed.split()[:2])


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("schedule=gaet", "Did you mean 'gate'"),
        ("schedule=olora", "There is no schedule=olora"),
        ("method=olora schedule.lr=1", "Unknown key 'schedule.lr'"),
        ("method=olora schedule=gate method.lr=1", "Did you mean 'schedule.lr'"),
        ("method=olora schedule=gate method.passes=1", "spends no budget"),
        ("method=gate schedule=uniform method.lr=1", "would have no effect"),
        ("method=olora schedule=uniform schedule.passes=null", "schedule.passes=6"),
        ("method=olora schedule=uniform schedule.match=none", "makes no replay passes"),
    ],
)
def test_a_key_without_an_effect_is_refused(study, capsys, argument, words):
    assert words in refusal(capsys, study.arguments(*argument.split()))


def test_a_control_is_matched_to_the_same_method_under_another_schedule(study, capsys):
    gate, uniform = study.sweep("method=olora", "method.strength=0.1", "schedule=uniform", "schedule.match=gate")
    assert uniform.result["label"] == "O-LoRA + Uniform, matched to O-LoRA + Combined gate"
    assert (gate.result["method"], gate.result["added_schedule"]) == ("olora", "gate")
    assert gate.result["identity"]["method"]["algorithm"]["strength"] == 0.1
    assert gate.tokens["replay"] == uniform.tokens["replay"] > 0
    assert main(["tables", str(study.output_dir), "--report"]) == 0
    assert {"controls.csv", "lambda_grid.csv"} <= {path.name for path in (study.output_dir / "tables").iterdir()}


def test_a_methods_penalty_holds_in_the_passes_too(study):
    runner = advance_to(runner_for(study, "method=olora", "schedule=baseline", "lora.dropout=0"), 1, "replay")
    expected = runner.learner.losses(runner.memory).item() + runner.method.penalty(runner.model, True).item()
    events = []
    runner.listeners.append(events.append)
    runner.advance()
    assert events[0]["losses"] == [pytest.approx(expected, rel=1e-5)]


def test_a_schedule_that_places_no_pass_says_so_even_if_the_method_replays(study):
    run = study.run("method=agem", "schedule=uniform", "schedule.passes=0")
    assert run.result["warnings"] == ["schedule=uniform placed no pass, so this result says nothing about it."]


def test_a_users_schedule_times_a_built_in_method(study):
    run = study.run(
        "-cd", ROOT / "docs" / "examples" / "plugin", "method=agem", "schedule=falling", "schedule.factor=1.01"
    )
    assert run.result["label"] == "A-GEM + When the loss falls" and run.result["replay_passes"] > 0
