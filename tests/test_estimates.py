"""Estimates against real runs. The clock is a made-up one that the model's calls advance, so nothing is timed."""

import re
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import plan

from cl_sweep.files import write_json
from cl_sweep.model.learner import Learner
from cl_sweep.sweep import estimate

SIZED = ("train.limit=40", "eval.limit=20", "memory.fraction=0.2")


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0.0)

    def taking(name, per_token):
        original = getattr(Learner, name)

        def call(learner, batch, *arguments, **options):
            clock.now += per_token * sum(example.length for example in batch)
            return original(learner, batch, *arguments, **options)

        monkeypatch.setattr(Learner, name, call)

    taking("gradient", 0.002)
    taking("generate", 0.001)
    taking("probe", 0.001)
    monkeypatch.setattr(timeit, "repeat", partial(timeit.repeat, timer=lambda: clock.now))
    monkeypatch.setattr(estimate, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setenv("CL_SWEEP_CACHE", str(tmp_path / "cache"))
    return clock


@pytest.fixture
def dry_run(study, capsys):
    def call(*settings):
        capsys.readouterr()
        assert study.main("-m", "dry_run=true", *SIZED, *settings) == 0
        return capsys.readouterr().out

    return call


def seconds_in(output):
    found = re.findall(r"(?:memory|tokens), (\d+) (s|min)", output)
    return [int(number) * (60 if unit == "min" else 1) for number, unit in found]


@pytest.mark.parametrize(
    "settings",
    [
        "method=uniform method.passes=3 replay.closing=true stream.held_out=[animal]",
        "method=forecast data.holdout=16 method.passes=2 eval.matrix=ends",
        "method=joint eval.matrix=all lora.layers=1",
    ],
)
def test_an_estimate_agrees_with_what_the_run_takes(study, clock, settings):
    runs = plan(f"output_dir={study.output_dir}", *SIZED, *settings.split())
    [expected] = estimate.estimates(runs, runs, on_slurm=False).values()
    assert not study.output_dir.exists()
    clock.now = 0
    run = study.run(*SIZED, *settings.split())
    cost = run.result["cost"]
    assert (expected.steps, expected.replay_steps) == (cost["train"]["steps"], cost["replay"]["steps"])
    assert expected.tokens == pytest.approx(sum(run.tokens.values()), rel=0.08)
    assert expected.seconds == pytest.approx(clock.now, rel=0.08)


def test_what_a_dry_run_says_of_a_sweep(dry_run):
    output = dry_run("method=none,baseline,derpp")
    none, baseline, derpp, total = seconds_in(output)
    assert none < baseline and derpp > 2 * none and total == pytest.approx(none + baseline + derpp, rel=0.2)
    assert "In all: 180 steps + " in output and "Warning" not in output
    assert "Warning: On this CPU, that is over a day" in dry_run("train.epochs=3000", "seed=1,2,3")


def test_on_slurm_the_pace_is_doctors_or_a_finished_runs(study, dry_run):
    sweep = ("method=none", "launcher=slurm", "launcher.partition=big", "seed=1,2,3", "launcher.runs_per_gpu=3")
    assert "let `doctor`" in (output := dry_run(*sweep)) and "k tokens" in output and not seconds_in(output)

    timing = {"device": "H100", "train_seconds": 1e-3, "score_seconds": 1e-3, "peak_gb": 0.4, "total_gb": 1}
    write_json(estimate.kept_timing_path(plan(*sweep)[0]), timing)
    assert "on H100" in (output := dry_run(*sweep)) and "may take 1.2 GB of 1.0" in output
    assert not seconds_in(dry_run(*sweep, "launcher.partition=other"))

    study.run(*SIZED, "method=none", "seed=1")
    assert len(seconds_in(output := dry_run(*sweep, "launcher.partition=other"))) == 3 and "on CPU" in output


def test_a_dry_run_without_the_model_or_the_data_downloads_nothing(dry_run, monkeypatch, tmp_path):
    for name in ("huggingface_hub.snapshot_download", "cl_sweep.data.download.urlopen"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("a download began"))
    for settings in (["model.path=nobody/nothing"], ["stream=standard_cl", "data.mirror=null"]):
        assert "steps" not in (output := dry_run(*settings)) and "`stage`" in output


def test_what_keeps_a_model_from_being_timed_is_named(dry_run):
    assert re.search("no estimate for builtin:tiny.*'vproj'", dry_run("lora.targets=[vproj]"))
