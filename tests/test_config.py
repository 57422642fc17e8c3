"""Composition, validation and a run's identity."""

import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
import yaml
from helpers import QUICK, ROOT, hash_of, options_in, plan, refusal, settings_of, write

from cl_sweep.cli import main
from cl_sweep.compose.composer import Composer
from cl_sweep.compose.grid import expand
from cl_sweep.model.tiny import tiny_folder
from cl_sweep.store import migrate

LISTED = ("dry_run=true", "launcher.estimate=false")


def test_the_defaults_are_the_papers():
    settings = expand(Composer(), [], multirun=False).points[0].settings
    assert (settings.seed, settings.model.path, settings.tasks[0]) == (42, "Qwen/Qwen3-0.6B", "dbpedia")
    assert asdict(settings.lora) == {
        "r": 8,
        "alpha": 32,
        "dropout": 0.05,
        "targets": ("q_proj", "v_proj"),
        "layers": None,
    }
    assert list(asdict(settings.train).values()) == [1000, 10, 8, 3e-4, 50, 0, 1, "linear", 0.999, False, 1, "own"]
    assert settings.data.max_input_tokens == 448
    assert list(asdict(settings.eval).values()) == ["test", None, 128, "full", True, "best", None]
    assert (settings.memory.fraction, *asdict(settings.replay).values()) == (0.02, 2, 1, False, None)
    assert list(asdict(settings.clock).values()) == ["task", 24, "doubling", 1]
    assert list(asdict(settings.probe).values()) == [8, 8, 6, "train", 1e-3, 3]
    assert (plan()[0].label, settings.wandb.mode) == ("KL λ=2", "disabled")


def test_forevers_settings():
    settings = settings_of("method=forever")
    assert settings.schedule.algorithm["clock"]["ladder"] == [1, 2, 4, 7, 15, 30, 60, 90, 120]
    assert (settings.schedule.replay.closing, settings.method.algorithm["strength"]) == (True, 1e-3)


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [
        (["cue=kl,perf", "lambda=2,4"], ["KL λ=2", "KL λ=4", "Perf λ=2", "Perf λ=4"]),
        (["lambda=0.5"], ["KL λ=0.5"]),
        (["lambda=0,1e-3,2.0,2"], ["KL λ=0", "KL λ=0.001", "KL λ=2"]),
        (["lambda=range(1,3)"], ["KL λ=1", "KL λ=2"]),
        (
            ["method=baseline,gate", "method.alpha=0.5", "clock.speed=2"],
            ["Replay baseline (speed 2)", "Combined gate (speed 2, α=0.5)"],
        ),
        (["method=end", "method.match=fixed", "lambda=4"], ["KL λ=4", "At the end, matched to KL λ=4"]),
    ],
)
def test_values_work_as_typed(arguments, labels):
    assert [run.label for run in plan(*arguments)] == labels


@pytest.mark.parametrize(
    "experiment", sorted(options_in("experiment") - {"baselines", "table1", "controls", "reproduce_olora"})
)
def test_every_other_experiment_composes(experiment):
    grid = expand(
        Composer(), [f"experiment={experiment}", *QUICK, "order=1", "seed=1", "data.holdout=8"], multirun=False
    )
    assert grid.is_sweep and len(grid.points) > 1


@pytest.mark.parametrize(("experiment", "count"), [("table1", 24), ("controls", 21)])
def test_an_experiments_runs(experiment, count, capsys, tmp_path):
    assert main([f"experiment={experiment}", "model=tiny", "launcher=local", *LISTED, f"output_dir={tmp_path}"]) == 0
    assert f"{count} runs would start" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_what_is_typed_replaces_an_experiments_axis():
    runs = plan("experiment=table1", "stream=superni", "seed=1,2")
    assert len(runs) == 12
    assert {(run.settings.stream.name, run.settings.order) for run in runs} == {("superni", 1), ("superni", 2)}


@pytest.mark.parametrize("experiment", [(), ("experiment=table1",)])
def test_a_typed_sweep_is_the_one_that_runs(experiment):
    runs = plan(*experiment, 'sweep=["method=none order=3","method=gate seed=1,2"]')
    found = [(run.settings.method.name, run.settings.order, run.settings.seed) for run in runs]
    assert found == [("none", 3, 42), ("gate", 1, 1), ("gate", 1, 2)]


def test_settings_that_a_method_ignores_make_one_run_and_the_user_is_told(study, capsys):
    assert study.main("-m", "method=baseline", "lambda=2,4", "cue=kl,perf", *LISTED) == 0
    assert "The 4 combinations are 1 distinct run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("lamda=2", "Did you mean 'lambda'"),
        ("+lamda=2", "Did you mean 'lambda'"),
        ("++train.epoch=2", "Did you mean 'train.epochs'"),
        ("epochs=2", "Did you mean 'train.epochs'"),
        ("+method.foo=1", "Unknown key 'method.foo'"),
        ("+method.schedule.foo=1", "Unknown key 'method.schedule.foo'"),
        ("method.target=hidden", "for method=fixed"),
        ("method=gaet", "Did you mean 'gate'"),
        ("experiment=table2", "Did you mean 'table1'"),
        ("lambda=-1", "greater than or equal to 0"),
        ("lambda=nan", "finite"),
        ("lambda=two", "valid number"),
        ("method=gate lambda=0", "above 0"),
        ("order=0", "order=0 is not valid"),
        ("stream=superni order=3", "Choose from 1, 2"),
        ("order=all", "--multirun"),
        ("lambda=2,4", "--multirun"),
        ("-m seed=range(3,3)", "no values"),
        ("train.epochs=0", "train.epochs=0 is not valid"),
        ("train.epochs=1.5", "train.epochs=1.5 is not valid"),
        ("train.epochs=true", "should be a number"),
        ("train.lr=inf", "finite"),
        ("train.lr=", "has no value"),
        ("train.lr=${nowhere}", "nowhere"),
        ("~train.lr", "'train.lr' is missing"),
        ("train=3", "train"),
        ("eval.split=train", "'dev', 'test' or 'holdout'"),
        ("eval.split=holdout", "data.holdout"),
        ("eval.split=holdout data.holdout=4 method=forecast", "no row for the probes"),
        ("method=forecast", "data.holdout"),
        ("method=forecast data.holdout=4 method.inputs=[KL]", "'kl'"),
        ("launcher.workers=0", "launcher.workers"),
        ("method=none clock.ladder=[2,1]", "rising list"),
        ("clock.ladder=[1,2", "Cannot read"),
        ("probe.source=heldout", "data.holdout"),
        ("data.holdout=1000", "takes all 1000 rows"),
        ("study=../up", "one folder"),
        ("method=uniform method.match=none", "makes no replay passes"),
        ("method=uniform method.match=gaet", "Did you mean 'gate'"),
        ("method=uniform method.passes=null", "method.passes"),
        ("method=gate method.alpha=2", "less than or equal to 1"),
        ("model.path=/no/such/folder", "is not a folder"),
        ("lora.targets=[q_proj,vproj]", "q_proj, k_proj, v_proj"),
        ("model.chat_template=true", "no chat template"),
        ("compute.device=cuda:99", "GPUs"),
        ("stream=long_seq data.mirror=/no/such/mirror data.cache_dir={tmp}", "data.mirror"),
        ("stream.path=x", "stream=files"),
        ("launcher.gpus=h100", "h100:1"),
        ("launcher.minutes=1", "no time to work"),
        ("launcher.sbatch.array=1-3", "launcher.parallel"),
        ("gate", "key=value"),
        ("--multirn", "Unrecognized"),
        ("--config-dir /no/such/folder", "not a folder"),
    ],
)
def test_bad_input_ends_in_a_line_or_two_before_any_weights_load(study, capsys, monkeypatch, tmp_path, argument, words):
    monkeypatch.setattr("cl_sweep.model.build.load_backbone", lambda *_: pytest.fail("weights were loaded"))
    assert words in refusal(capsys, study.arguments(*argument.replace("{tmp}", str(tmp_path)).split()))


def test_a_model_that_the_hub_refuses(study, capsys, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    assert "Cannot get the model nobody/nothing: 404" in refusal(capsys, study.arguments("model.path=nobody/nothing"))


def test_one_bad_run_stops_a_sweep_before_it_starts(study, capsys):
    refusal(capsys, study.arguments("-m", "method=baseline,gate", "lambda=2,0"))
    assert not study.output_dir.exists()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("mine", "name: [", "not valid YAML"),
        ("mine", "name: m\nschedul: {_target_: cl_sweep.replay.LastStep}", "Did you mean 'schedule'"),
        ("mine", "name: m\nmemory: ${memory}\nreplay: ${replay}\nschedule: {_target_: my_nothing.X}", "Cannot import"),
        ("mine", "name: m\npenalty: {_target_: cl_sweep.replay.KlCue}", "'penalty' is unknown"),
        ("mine", "defaults: [uniform, _self_]\n_target_: cl_sweep.methods.lwf.Lwf", "type schedule=NAME"),
        ("mine", "defaults: [olora, uniform, _self_]", "type schedule=NAME"),
        ("mine", "name: m\npasses: 3", "no schedule to spend it"),
        ("mine", "defaults: [end, _self_]\nschedule: {_target_: cl_sweep.replay.LastStep}", "and a `schedule` too"),
    ],
)
def test_faults_in_a_users_method_file(study, capsys, tmp_path, name, content, words):
    write(tmp_path / "conf" / "method" / f"{name}.yaml", content)
    assert words in refusal(capsys, study.arguments("--config-dir", tmp_path / "conf", f"method={name}"))


@pytest.mark.parametrize(("line", "words"), [("method=mix method.shar=0.5", "'method.share'"), ("study=it's", "quote")])
def test_faults_in_a_users_experiment(study, capsys, tmp_path, line, words):
    write(tmp_path / "experiment" / "mine.yaml", f"# @package _global_\nsweep:\n  - {line}\n")
    assert words in refusal(capsys, study.arguments("--config-dir", tmp_path, "experiment=mine"))


def test_a_plugin_is_named_by_its_source_and_the_modules_it_imports(tmp_path):
    write(tmp_path / "method" / "mine.yaml", "name: mine\n_target_: my_part.Mine")
    write(
        tmp_path / "my_part.py", "import json, my_helper\nfrom cl_sweep.methods import Method\nclass Mine(Method): ..."
    )
    hashes = []
    for name, content in [("my_helper", "A = 1"), ("my_plots", "B = 1"), ("my_helper", "A = 2")]:
        write(tmp_path / f"{name}.py", content)
        hashes.append(hash_of("method=mine", config_dirs=[tmp_path]))
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_users_option_goes_before_a_built_in_one_of_its_name(tmp_path):
    write(tmp_path / "my conf (é)" / "method" / "gate.yaml", "name: gate\nlabel: Mine")
    runs = plan("method=gate,none", config_dirs=[tmp_path / "my conf (é)"])
    assert [run.label for run in runs] == ["Mine", "No replay"]


def test_text_keys_are_taken_as_typed(tmp_path):
    settings = settings_of(f"output_dir={tmp_path}/my runs (é), a=b", "study=1.10", "launcher.partition=a,b")
    assert settings.study_dir == tmp_path / "my runs (é), a=b" / "1.10"
    assert settings.launcher.partition == "a,b"


def test_cfg_job_shows_the_config(capsys):
    assert main(["--cfg", "job", "--resolve", "lambda=0.5"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["method"]["weight"] == 0.5


@pytest.mark.parametrize(
    "override",
    [
        "lambda=2.0",
        "lora.alpha=32.0",
        "lora.targets=[v_proj,q_proj]",
        "launcher=slurm",
        "wandb.mode=offline",
        "study=x",
        "output_dir=elsewhere",
        "data.mirror=/x",
        "compute.path=plain",
        "checkpoint.seconds=1",
        "method.label=Mine",
    ],
)
def test_the_hash_leaves_out(override):
    assert hash_of(override) == hash_of()


def test_the_hash_covers():
    changes = [
        "seed=42",
        "seed=1",
        "order=2",
        "lambda=4",
        "cue=perf",
        "method=gate",
        "train.lr=1e-3",
        "lora.r=4",
        "eval.split=test",
        "eval.matrix=ends",
        "data.holdout=1",
        "data.max_input_tokens=9",
        "model.precision=fp32",
        "memory.fraction=0.5",
        "replay.closing=true",
        "clock.scope=stream",
        "probe.count=2",
        "stream=long_seq",
    ]
    assert len({hash_of(change) for change in changes}) == len(changes)
    assert hash_of("method=none", "clock.speed=2") == hash_of("method=none")


def test_the_references_identity_is_part_of_a_controls():
    matched = ("method=uniform", "method.match=gate")
    assert len({hash_of(*matched), hash_of(*matched, "lambda=4"), hash_of(*matched, "method.target=hidden")}) == 3
    assert hash_of(*matched, "method.passes=1") == hash_of(*matched)


def test_a_model_is_named_by_its_content_and_not_its_path(tmp_path):
    copy = shutil.copytree(tiny_folder(settings_of().data.cache), tmp_path / "copy")
    assert hash_of(f"model.path={copy}") == hash_of()
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert hash_of(f"model.path={copy}") != hash_of()


def test_a_later_key_at_its_old_value_orphans_no_run(monkeypatch):
    monkeypatch.setitem(migrate.LATER_KEYS, ("clock", "speed"), 1)
    assert "speed" not in plan()[0].identity["method"]["schedule"]["clock"]
    assert plan("clock.speed=2")[0].identity["method"]["schedule"]["clock"]["speed"] == 2


def test_help_validation_status_and_tables_import_no_torch(study):
    study.run()
    commands = [
        ["--cfg", "job"],
        [*QUICK, "-m", "method=gate,ewc,forever", *LISTED],
        ["lamda=2"],
        ["status", str(study.output_dir)],
        ["tables", str(study.output_dir), "--report"],
        ["--help"],
    ]
    program = (
        "import atexit, sys; from cl_sweep.cli import main; atexit.register(lambda: print('torch' in sys.modules)); "
        f"import {', '.join(f'cl_sweep.methods.{path.stem}' for path in ROOT.glob('cl_sweep/methods/[a-z]*.py'))}; "
        f"[print('exit', main(arguments)) for arguments in {commands!r}]"
    )
    lines = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert [line for line in lines if line.startswith("exit ")] == [
        "exit 0",
        "exit 0",
        "exit 2",
        "exit 0",
        "exit 0",
    ]
    assert any("baseline, clora, derpp, end" in line for line in lines)
    assert lines[-1] == "False"


def test_a_share_of_all_blocks_is_not_read_as_one_block(study, capsys):
    assert "null for all blocks" in refusal(capsys, study.arguments("lora.layers=1.0"))


def test_a_matched_controls_folder_says_how_to_repeat_it(study, capsys):
    control = plan(f"output_dir={study.output_dir}", "method=uniform", "method.match=gate")[-1]
    control.write_config()
    assert "Repeat its command" in refusal(capsys, ["--config-path", control.folder.path])
