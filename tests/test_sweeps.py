"""What a sweep shows of its runs, how it names them, and the grids that it refuses."""

import os
from types import SimpleNamespace

import pytest
from helpers import QUICK, plan, refusal, settings_of, write

from cl_sweep.cli import main
from cl_sweep.compose.composer import Composer
from cl_sweep.compose.overrides import parse_axes
from cl_sweep.errors import UserError
from cl_sweep.store.differences import swept_values
from cl_sweep.store.folder import readable_name
from cl_sweep.sweep import launch, workers
from cl_sweep.sweep.sbatch import Sbatch
from cl_sweep.sweep.workers import local_places


@pytest.mark.parametrize(
    ("grid", "shown"),
    [
        ("method=none,olora,ewc seed=1,2", [""] * 6),
        ("method=none,ewc method.strength=10,1e3", ["", "method.strength=10", "method.strength=1000"]),
        ("method=none,baseline replay.epochs=1,3", ["", "replay.epochs=1", "replay.epochs=3"]),
        ("lora.targets=[q_proj],[q_proj,v_proj]", ["lora.targets=[q_proj]", "lora.targets=[q_proj,v_proj]"]),
        ("method=olora schedule=uniform schedule.passes=1,2", ["schedule.passes=1", "schedule.passes=2"]),
        ("method=forever method.replay.epochs=2,4", ["replay.epochs=2", "replay.epochs=4"]),
        ("method=gate lambda=1,4", ["lambda=1", "lambda=4"]),
        ("recipe=smoke,demo", ["", ""]),
    ],
)
def test_swept_values(grid, shown):
    runs = plan(*grid.split())
    assert list(swept_values([run.folder for run in runs], runs).values()) == shown


def test_the_summary_and_status_tell_the_runs_of_a_grid_apart(study, capsys):
    runs = study.sweep("method=none", "train.lr=1e-3,2e-3")
    summary = capsys.readouterr().out
    assert main(["status", str(study.output_dir)]) == 0
    for output in (summary, capsys.readouterr().out):
        for run in runs:
            values = f"train.lr={run.result['identity']['train']['lr']}"
            assert f"finished  {run.path.name}  {values}  OP " in output


def test_a_new_label_reaches_finished_runs(study, capsys):
    run = study.run("method=baseline")
    before = run.result
    assert (
        study.main("method=baseline", "method.label=Mine", "dry_run=true", "launcher.estimate=false") == 0
        and run.result == before
    )
    assert study.sweep("method=baseline", "method.label=Mine") == []
    assert run.result == before | {"label": "Mine", "relabelled": run.result["relabelled"]}
    assert run.result["relabelled"] > before["provenance"]["date"]
    assert "is now 'Mine', and was 'Replay baseline'" in capsys.readouterr().out
    study.run("method=end", "method.match=baseline")
    assert run.result["label"] == "Mine"


def test_a_folders_name_keeps_the_value_that_tells_it_apart():
    runs = plan("method=gate", "clock.speed=2", "method.alpha=0.5", "memory.rule=reservoir", "ema.decay=0.9,0.99")
    assert "-ema-0.9-tiny-" in runs[0].name and "-ema-0.99-tiny-" in runs[1].name
    names = [readable_name(["情感" * 90 + end, "order1", "m" * 300 + end, "seed42"]) for end in "12"]
    assert all(len(name.encode()) <= 200 and "-order1-" in name for name in names)
    assert "感2-" in names[1] and names[1].endswith("m2-seed42")


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ("seed=range(100) lambda=range(1000)", "100,000 combinations"),
        ("seed=range(1000000000000)", "more than 10,000 values"),
        ("seed=range(100) lambda=range(40) order=all", "12,000 combinations"),
        ("seed=range(100) experiment=baselines stream=long_seq,superni", "15,500 combinations"),
    ],
)
def test_a_grid_that_is_too_large_is_refused_before_it_is_composed(study, capsys, monkeypatch, grid, words):
    monkeypatch.setattr("cl_sweep.compose.grid.compose_point", lambda *_: pytest.fail("it was composed"))
    assert words in refusal(capsys, study.arguments("-m", *grid.split()))


@pytest.mark.parametrize("task", ["情感", "réponse courte", "v1.5", "a,b (c)"])
def test_any_task_can_be_named_in_a_key(tmp_path, task):
    def stream_of(*settings):
        composer = Composer()
        axes = parse_axes([*QUICK, "stream=files", *settings], composer.options)
        return composer.resolve(composer.compose([axis[0] for axis in axes.values()]))["stream"]

    key = f"stream.tasks.{task}.metric"
    assert stream_of(f"{key}=exact_match")["tasks"] == {task: {"metric": "exact_match"}}
    assert stream_of(f"stream.epochs.{task}=3")["epochs"] == {task: 3}
    own = stream_of(f"{key}=rouge_l", f"{key}._target_=my.f", "stream.metric=rouge_l", "stream.metric._target_=my.g")
    assert (own["tasks"], own["metric"]) == ({task: {"metric": {"_target_": "my.f"}}}, {"_target_": "my.g"})


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ("launcher.runs_per_gpu=2", ["3", "5", "3", "5"]),
        ("launcher.runs_per_gpu=2 launcher.devices=[7]", ["7", "7"]),
        ("launcher.runs_per_gpu=3 compute.device=cuda:1", [None] * 3),
        ("launcher.workers=4", ["3", "5"]),
        ("launcher.runs_per_gpu=2 compute.device=cpu", []),
    ],
)
def test_where_the_workers_of_one_machine_go(monkeypatch, settings, gpus):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    places = local_places(settings_of("compute.device=auto", *settings.split()), runs=4)
    assert [place.gpu for place in places] == gpus and len({place.name for place in places}) == len(gpus)


def test_a_launcher_file_from_before_a_key_was_added_still_works(tmp_path):
    keys = "kind: local, wait: false, devices: null, partition: null, account: null, gpus: 1, cpus: 4, memory_gb: 1"
    more = "minutes: 9, setup: [], sbatch: {}, parallel: 2, array_limit: null, warning_seconds: 1"
    write(tmp_path / "launcher" / "old.yaml", f"{{{keys}, {more}}}")
    for typed, expected in (([], 1), (["launcher.runs_per_gpu=3"], 3)):
        assert plan("launcher=old", *typed, config_dirs=[tmp_path])[0].settings.launcher.runs_per_gpu == expected


def test_cpu_workers_share_out_the_cores():
    places = local_places(settings_of("launcher.workers=2", "compute.threads=null"), runs=2)
    assert [place.threads for place in places] == [max(1, len(os.sched_getaffinity(0)) // 2)] * 2


def test_gpus_are_dealt_out_for_the_run_that_needs_most(monkeypatch):
    runs, given = plan("adapter=lora,full", "launcher.gpus=2", "launcher.devices=[0,1]"), []
    monkeypatch.setattr(workers, "run_on_workers", lambda works, places, stop: given.extend(places))
    workers.run_here([workers.Work(run, "") for run in runs], None)
    assert [place.gpu for place in given] == ["0,1"]


@pytest.mark.parametrize("sign", "%:")
def test_an_output_folder_that_a_job_would_misread_is_refused(tmp_path, sign):
    with pytest.raises(UserError, match=f"misread the {sign}"):
        Sbatch(plan(f"output_dir={tmp_path}/12{sign}30"), [])


def test_a_local_sweep_that_waits_follows_a_run_that_another_process_holds(study, monkeypatch):
    [run], followed = plan(f"output_dir={study.output_dir}", "launcher.wait=true"), []
    held = [SimpleNamespace(is_active=True, state="running")]
    monkeypatch.setattr(launch, "statuses", lambda folders: [] if followed else held)
    monkeypatch.setattr(launch, "follow", followed.extend)
    monkeypatch.setattr(launch, "status_lines", lambda found, runs: [])
    assert launch.conclude([run], None) == 0 and followed == [run.folder]
