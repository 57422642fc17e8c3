"""Estimates against real runs. The clock is a made-up one that the model's calls advance, so nothing is timed."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import plan

from cl_sweep.model.learner import Learner
from cl_sweep.store.timings import write_timing
from cl_sweep.sweep import estimate, survey
from cl_sweep.train.parts import build_parts
from cl_sweep.train.time_left import TimeLeft
from cl_sweep.train.workload import Rows, TaskSize, _summed_learning_rate, expected_passes

SIZED = ("train.limit=40", "eval.limit=20", "memory.fraction=0.2")


@pytest.fixture
def clock(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0.0, slowness=1.0)

    def taking(name, per_call, per_token):
        original = getattr(Learner, name)

        def call(learner, batch, *arguments, **options):
            shared = {example.prompt[: example.shared] for example in batch}
            tokens = sum(example.length - example.shared for example in batch) + sum(map(len, shared))
            clock.now += clock.slowness * (per_call + per_token * tokens)
            return original(learner, batch, *arguments, **options)

        monkeypatch.setattr(Learner, name, call)

    taking("gradient", 0.1, 0.002)
    taking("generate", 0.05, 0.001)
    taking("probe", 0.05, 0.001)
    made_up = SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now, time=survey.time.time)
    for module in ("timing", "time_left"):
        monkeypatch.setattr(f"cl_sweep.train.{module}.time", made_up)
    monkeypatch.setattr(survey, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setenv("CL_SWEEP_CACHE", str(tmp_path / "cache"))
    return clock


@pytest.fixture
def forecasts(monkeypatch, clock):
    """When a run expected to end, each time that it could say."""
    ends, seconds = [], TimeLeft.seconds

    def noting(time_left):
        if (left := seconds(time_left)) is not None:
            ends.append(clock.now + left)
        return left

    monkeypatch.setattr(TimeLeft, "seconds", noting)
    return ends


def estimate_of(study, *settings):
    run = plan(f"output_dir={study.output_dir}", *settings)[-1]
    return estimate.estimates([run], on_slurm=False)[run.folder]


@pytest.mark.parametrize(
    "settings",
    [
        "method=uniform method.passes=3 replay.closing=true",
        "method=forecast data.holdout=16 method.passes=2 eval.matrix=ends",
        "method=joint eval.matrix=all",
    ],
)
def test_a_dry_run_and_the_run_itself_agree_with_what_it_takes(study, clock, forecasts, settings):
    expected = estimate_of(study, *SIZED, *settings.split())
    assert not study.output_dir.exists()
    clock.now = 0
    run = study.run(*SIZED, *settings.split())
    cost = run.result["cost"]
    assert (expected.steps, expected.replay_steps) == (cost["train"]["steps"], cost["replay"]["steps"])
    assert expected.tokens == pytest.approx(sum(run.tokens.values()), rel=0.03)
    assert expected.seconds == pytest.approx(clock.now, rel=0.08)
    assert expected.disk_bytes == pytest.approx(sum(p.stat().st_size for p in run.path.rglob("*") if p.is_file()), 0.3)
    assert forecasts[0] == pytest.approx(expected.seconds)
    assert forecasts == pytest.approx([clock.now] * len(forecasts), rel=0.08)


@pytest.mark.parametrize("was_timed", [False, True])
def test_a_run_goes_by_its_own_pace_and_warns_with_the_same_figure(study, clock, forecasts, capsys, was_timed):
    settings = (*SIZED, "method=uniform")
    if was_timed:
        estimate_of(study, *settings)
    clock.now, clock.slowness = 0, 1000
    study.run(*settings)
    output = capsys.readouterr().out
    if was_timed:  # on a machine that was then a thousand times as fast
        assert forecasts[-3] == pytest.approx(clock.now, rel=0.1)
    else:
        hours = float(re.search(r"will take hours: about ([\d.]+) h. Try a GPU, or recipe=small", output)[1])
        assert hours == pytest.approx(clock.now / 3600, rel=0.2) and output.index("hours") < output.index("step 20/20")
        assert forecasts == pytest.approx([clock.now] * len(forecasts), rel=0.2)


def test_what_a_dry_run_says_of_a_sweep(study, clock, capsys):
    def dry_run(*settings):
        assert study.main("-m", "dry_run=true", *SIZED, *settings) == 0
        return capsys.readouterr().out

    def seconds(output):
        found = re.findall(r"of disk, (\d+) (s|min)", output)
        return [int(number) * (60 if unit == "min" else 1) for number, unit in found]

    clock.slowness = 0.5
    output = dry_run("method=none,baseline,derpp")
    none, baseline, derpp, total = seconds(output)
    assert "Timing builtin:tiny" in output and "60 steps, " in output and "In all: 180 steps + " in output
    assert none < baseline and derpp > 2 * none and 0.7 < total / (none + baseline + derpp) < 0.95
    assert "3.8 in derpp" in output and "cues add none" in output and "Warning" not in output

    output = dry_run("train.epochs=1000", "seed=range(20)")
    assert "Timing" not in output and re.search(r"Warning: On this CPU, that is \d.\d days", output)

    output = dry_run("launcher=slurm", "launcher.partition=big", "launcher.gpus=0")
    assert "60 steps + " in output and "tokens" in output and "let `doctor`" in output and not seconds(output)
    [run] = plan("launcher.partition=big", "launcher.gpus=0")
    timing = replace(estimate_of(study, *SIZED).timing, is_on_gpu=True, device="H100", idle_bytes=0, total_bytes=10**9)
    write_timing(run, survey.on_a_node(run.settings.launcher), replace(timing, peak_bytes=4 * 10**8))
    on_big = ("launcher=slurm", "launcher.partition=big", "launcher.gpus=0", "seed=1,2,3")
    output = dry_run(*on_big, "launcher.runs_per_gpu=3")
    assert "Timed by `doctor`" in output and "3 runs at once may take 1.2 GB of memory, of 1.0 GB" in output
    assert not seconds(dry_run(*on_big, "launcher.partition=other"))


def test_a_dry_run_without_the_model_or_the_data_downloads_nothing(study, capsys, monkeypatch, tmp_path):
    for name in ("huggingface_hub.snapshot_download", "cl_sweep.data.download.urlopen"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("a download began"))
    assert study.main("dry_run=true", "model.path=nobody/nothing", "method=none") == 0
    assert "In all: 24 steps.\nA full estimate needs the model" in capsys.readouterr().out
    assert study.main("dry_run=true", "stream=standard_cl", "data.mirror=null", f"data.cache_dir={tmp_path}") == 0
    assert "steps" not in (output := capsys.readouterr().out) and "`stage`" in output


def test_what_keeps_a_model_from_being_timed_is_named(study, clock, capsys):
    assert study.main("dry_run=true", "lora.targets=[vproj]") == 0
    assert "no estimate for builtin:tiny. The language model has no layer 'vproj'" in capsys.readouterr().out


def test_the_cache_of_frozen_layers_counts_once_for_a_study(study, clock):
    settings = (*SIZED, "method=none", "lora.layers=1")
    expected = sum(size for _, size in estimate_of(study, *settings).caching.values())
    study.run(*settings)
    assert expected == pytest.approx(sum(p.stat().st_size for p in study.output_dir.glob("*/.frozen_layers/*")), 0.3)


@pytest.mark.parametrize(("recipe", "rows", "a_task"), [("small", 200, 4), ("paper", 1000, 6)])
def test_a_clocks_expected_passes(recipe, rows, a_task):
    [run] = plan("stream=standard_cl", "method=baseline", f"recipe={recipe}")
    stages = estimate._stages(run, [TaskSize(Rows(rows), Rows(1))] * 4)
    assert expected_passes(stages, build_parts(run.settings.method)) == [0, *[a_task] * 3]


@pytest.mark.parametrize("schedule", ["linear", "constant"])
@pytest.mark.parametrize("warmup", [0, 5, 30])
def test_the_summed_learning_rate_is_that_of_training(schedule, warmup):
    train = plan(f"train.lr_schedule={schedule}", f"train.warmup_steps={warmup}")[0].settings.train
    for done in (1, 4, 20):
        rates = [train.lr_at(step, 20) / train.lr for step in range(1, done + 1)]
        assert _summed_learning_rate(train, done, 20) == pytest.approx(sum(rates))
