"""What users of Hydra type, and put in their files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import QUICK, hash_of, plan, refusal, settings_of, write

import cl_sweep
from cl_sweep.cli import main
from cl_sweep.compose.composer import Composer
from cl_sweep.compose.grid import expand

GLOBAL = "# @package _global_\n"


def grid(*arguments, config_dirs=(), multirun=False):
    return [point.settings for point in expand(Composer(config_dirs), list(arguments), multirun).points]


def shown(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ([], [(1, "KL"), (1, "Perf"), (2, "KL"), (2, "Perf")]),
        (["seed=7"], [(7, "KL"), (7, "Perf")]),
    ],
)
def test_sweeper_params_in_an_experiment_make_its_grid(tmp_path, typed, expected):
    write(
        tmp_path / "experiment" / "mine.yaml",
        GLOBAL + "hydra:\n  sweeper:\n    params:\n      seed: 1,2\n      cue: kl,perf\n      train.lr: 0.01\n",
    )
    runs = plan("experiment=mine", *typed, config_dirs=[tmp_path])
    assert [(run.settings.seed, run.label.split()[0]) for run in runs] == expected
    assert {run.settings.train.lr for run in runs} == {0.01}
    assert len(grid("experiment=mine", *typed, config_dirs=[tmp_path])) == len(expected)  # without --multirun too


def test_a_users_own_group_sets_keys_or_is_referred_to(tmp_path, capsys):
    write(tmp_path / "optim" / "fast.yaml", GLOBAL + "train: {lr: 0.5}")
    write(tmp_path / "optim" / "slow.yaml", GLOBAL + "train: {lr: 0.25}")
    write(tmp_path / "optim" / "sgd.yaml", "lr: 0.125")
    swept = grid("+optim=fast,slow", config_dirs=[tmp_path], multirun=True)
    assert [settings.train.lr for settings in swept] == [0.5, 0.25]
    assert hash_of("+optim=sgd", "train.lr=${optim.lr}", config_dirs=[tmp_path]) == hash_of("train.lr=0.125")
    assert "'optim' changes nothing" in shown(
        capsys, "-cd", tmp_path, *QUICK, "+optim=sgd", "dry_run=true", "launcher.estimate=false"
    )
    assert "Did you mean 'fast'" in refusal(capsys, ["-cd", tmp_path, "+optim=fsat"])
    assert "+optim=fast" in refusal(capsys, ["-cd", tmp_path, "optim=fast"])


def test_glob_takes_a_groups_options(capsys):
    assert [run.label for run in plan("cue=glob(*)")] == ["KL λ=2", "Perf λ=2"]
    names = [run.settings.method.name for run in plan("method=glob(in*lora,exclude=inf*)")]
    assert names == ["inclora"]
    assert "matches no option" in refusal(capsys, ["-m", "method=glob(zz*)"])


def test_a_primary_config_of_ones_own(tmp_path, capsys):
    write(tmp_path / "mine.yaml", "defaults: [cl_sweep, {override method: olora}, _self_]\nseed: 5\n")
    config = yaml.safe_load(shown(capsys, "-cd", tmp_path, "--config-name", "mine", "--cfg", "job", "train.lr=1"))
    assert (config["seed"], config["method"]["name"], config["train"]["lr"]) == (5, "olora", 1)
    assert "Did you mean 'mine'" in refusal(capsys, ["-cd", tmp_path, "-cn", "mien"])
    write(tmp_path / "bare.yaml", "seed: 5\n")
    assert "defaults: [cl_sweep, _self_]" in refusal(capsys, ["-cd", tmp_path, "-cn", "bare"])


@pytest.mark.parametrize("settings", ["method=gate", "method=olora schedule=uniform"])
def test_a_runs_config_is_a_primary_config_that_gives_the_same_run(study, capsys, settings):
    [run] = plan(f"output_dir={study.output_dir}", *settings.split())
    run.write_config()
    assert run.name in shown(capsys, "--config-path", run.folder.path, "dry_run=true", "launcher.estimate=false")
    assert "seed7" in shown(capsys, "-cp", run.folder.path, "seed=7", "dry_run=true", "launcher.estimate=false")
    for without_effect in (
        "lambda=4",
        "+cue=perf",
        "+method=ewc",
        "clock.speed=2",
        "method.lr=1",
        "memory.fraction=0.5",
    ):
        assert "composed already" in refusal(capsys, ["-cp", run.folder.path, without_effect])


def test_cfg_with_a_package_and_for_hydra(capsys):
    assert shown(capsys, "--cfg", "job", "--package", "lora", "lora.r=4").startswith(
        "# @package lora\nlayers: null\nr: 4\n"
    )
    assert shown(capsys, "-c", "job", "-p", "train.epochs") == "10\n"
    arguments = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=a")
    hydra = yaml.safe_load(shown(capsys, "--cfg", "hydra", *arguments))
    assert list(hydra) == ["hydra"] and hydra["hydra"]["launcher"]["partition"] == "a"
    assert {"hydra", "train"} <= yaml.safe_load(shown(capsys, "--cfg", "all")).keys()
    assert "no package 'lroa'" in refusal(capsys, ["--cfg", "job", "-p", "lroa"])


@pytest.mark.parametrize(
    ("what", "words"),
    [("defaults-tree", "method: olora"), ("defaults", "method/olora"), ("searchpath", "/conf"), ("all", "seed: 3")],
)
def test_info(capsys, what, words):
    assert words in shown(capsys, "method=olora", "lambda=4", "seed=3", "--info", what)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cl-sweep method=ol", ["method=olora"]),
        ("cl-sweep lambda=4 method=olora method.str", ["method.strength="]),
        ("cl-sweep doc", ["doctor"]),
        ("cl-sweep doctor -cd {tmp} launcher=my", ["launcher=my_site"]),
        ("cl-sweep method=nothing tr", []),
    ],
)
def test_completion(capsys, monkeypatch, tmp_path, line, expected):
    write(tmp_path / "launcher" / "my_site.yaml", "defaults: [slurm]")
    monkeypatch.setenv("COMP_LINE", line.format(tmp=tmp_path))
    assert shown(capsys, "-sc", "query=bash").split() == expected


def test_completion_in_bash_itself():
    script = """
        eval "$(cl-sweep -sc install=bash)"
        COMP_LINE="cl-sweep cue=pe" COMP_POINT=15 COMP_CWORD=1
        $(complete -p cl-sweep | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.stdout.split() == ["cue=perf"], done.stderr


def test_the_stock_launchers_keys_become_ours(tmp_path):
    keys = {
        "timeout_min": 30,
        "partition": "a",
        "mem_gb": 8,
        "qos": "high",
        "array_parallelism": 3,
        "gres": "gpu:v100:1",
    }
    typed = [f"hydra.launcher.{key}={value}" for key, value in keys.items()]
    [settings] = grid("hydra/launcher=submitit_slurm", *typed, "+hydra.launcher.additional_parameters.mail-type=END")
    launcher = settings.launcher
    assert (launcher.kind, launcher.minutes, launcher.partition, launcher.memory_gb) == ("slurm", 30, "a", 8)
    assert (launcher.parallel, launcher.sbatch) == (3, {"qos": "high", "gres": "gpu:v100:1", "mail-type": "END"})

    in_file = {
        "defaults": [{"override /hydra/launcher": "submitit_slurm"}],
        "hydra": {"launcher": keys | {"additional_parameters": {"mail-type": "END"}}},
    }
    write(tmp_path / "experiment" / "site.yaml", GLOBAL + yaml.safe_dump(in_file))
    assert grid("experiment=site", config_dirs=[tmp_path])[0].launcher == launcher
    assert grid("experiment=site", "launcher.minutes=9", config_dirs=[tmp_path])[0].launcher.minutes == 9
    assert grid("experiment=site", "launcher=local", config_dirs=[tmp_path])[0].launcher.kind == "local"
    assert grid("experiment=site", "launcher=slurm", config_dirs=[tmp_path])[0].launcher == launcher
    cleared = ("hydra.launcher.gpus_per_node=null", "~hydra.launcher.partition", "hydra.launcher.mem_gb=null")
    launcher = grid("experiment=site", *cleared, config_dirs=[tmp_path])[0].launcher
    assert (launcher.gpus, launcher.partition, launcher.memory_gb, launcher.minutes) == (0, None, None, 30)
    assert grid("hydra/launcher=submitit_local")[0].launcher.kind == "local"


def test_hydras_folders_are_the_output_dir(tmp_path):
    both = (f"hydra.run.dir={tmp_path}/one", f"hydra.sweep.dir={tmp_path}/many")
    assert grid(*both)[0].output_dir == tmp_path / "one"
    assert grid(*both, multirun=True)[0].output_dir == tmp_path / "many"
    dated = grid("seed=1,2", "hydra.sweep.dir=runs/${now:%Y-%m-%d_%H-%M-%S.%f}", multirun=True)
    assert len({settings.output_dir for settings in dated}) == 1


@pytest.mark.parametrize(
    ("content", "folder"),
    [
        ("hydra: {run: {dir: there}}", "there"),
        ("output_dir: ${hydra:run.dir}\nhydra: {run: {dir: there}}", "there"),
        ("output_dir: mine\nhydra: {run: {dir: .}, output_subdir: null}", "mine"),
        ("hydra: {run: {dir: '${output_dir}'}}", "outputs"),
        ("hydra: {run: {dir: '${output_dir}/hydra'}}", "outputs"),
    ],
)
def test_a_file_that_sets_output_dir_keeps_its_runs_there(tmp_path, content, folder):
    write(tmp_path / "experiment" / "mine.yaml", GLOBAL + content)
    found = expand(Composer([tmp_path]), ["experiment=mine"], multirun=False)
    assert found.points[0].settings.output_dir.name == folder


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("hydra.job.chdir=true", "output_dir"),
        ("hydra.sweep.subdir=x", "study=NAME"),
        ("hydra.launcher.nodes=2", "launcher.parallel"),
        ("hydra.launcher.timeout=2", "launcher.sbatch.NAME"),
        ("hydra.sweeper.max_batch_size=2", "launcher.parallel"),
        ("hydra/launcher=joblib", "launcher.workers"),
        ("hydra/sweeper=optuna", "hydra.sweeper.params"),
        ("hydra.verbose=true", "run.log"),
        ("+hydra.job.env_set.A=1", "launcher.setup"),
        ("hydra.searchpath=[x]", "--config-dir"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_key_to_use(study, capsys, tmp_path, setting, words):
    assert words in refusal(capsys, study.arguments(setting))
    key, _, value = setting.lstrip("+").partition("=")
    if "/" not in key and "searchpath" not in key and "launcher" not in key:
        node = yaml.safe_load(value)
        for name in reversed(key.split(".")):
            node = {name: node}
        write(tmp_path / "experiment" / "mine.yaml", GLOBAL + yaml.safe_dump(node))
        assert words in refusal(capsys, study.arguments("-cd", tmp_path, "experiment=mine"))


@pytest.mark.parametrize("typed", ["[new idea,1.10]", "new idea, 1.10", "['new idea',\"1.10\"]"])
def test_tags_are_text_and_no_part_of_the_hash(typed):
    assert settings_of(f"tags={typed}").tags == ("new idea", "1.10")
    assert hash_of(f"tags={typed}") == hash_of()


def test_a_run_keeps_the_tags_of_every_command_that_asks_for_it(study):
    run = study.run("tags=[a,b]")
    before = run.result
    assert before["tags"] == ["a", "b"] and study.sweep("tags=[c,a]") == study.sweep() == []
    assert json.loads((run.path / "result.json").read_text()) == before | {"tags": ["a", "b", "c"]}
    assert list(cl_sweep.load_results(study.output_dir)["tags"][0]) == ["a", "b", "c"]
