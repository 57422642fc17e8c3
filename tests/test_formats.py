"""What released versions stored must keep opening. The files in formats/ are never regenerated."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, as_released, clock_settings, hash_of, plan, runner_for, write, write_plugin
from interruptions import stopping_at

from cl_sweep.cli import main
from cl_sweep.replay import EwcPenalty, ForeverPenalty
from cl_sweep.store.folder import FORMAT_VERSION
from cl_sweep.train.checkpoint import load_state
from cl_sweep.train.format1 import restore_format_1

FORMATS = ROOT / "tests" / "formats"
STORED_RUN = as_released("method=gate eval.limit=1")


def layout(value):
    """Keys and types, with no weights, and nothing that only describes the machine."""
    if isinstance(value, dict):
        return {str(key): layout(item) for key, item in value.items() if key not in ("param_groups", "environments")}
    if isinstance(value, list | tuple):
        return [layout(item) for item in value[:1]]
    return f"tensor of {value.dim()} dimensions" if isinstance(value, torch.Tensor) else type(value).__name__


def released(version, kind):
    """A release adds a file of its own, so that the earlier ones stay untouched."""
    files = (FORMATS / str(version)).glob(f"{kind}*.json")
    return {key: value for path in files for key, value in json.loads(path.read_text()).items()}


def test_released_settings_keep_their_hashes():
    """If this fails after adding a key, enter the key in LATER_KEYS."""
    for arguments, expected in (released(1, "hashes") | released(2, "hashes") | released(3, "hashes")).items():
        assert hash_of(*as_released(arguments.replace("EXAMPLES", str(ROOT / "docs" / "examples")))) == expected, (
            arguments
        )


def test_a_stored_run_is_skipped_listed_rescored_and_drawn(study, capsys):
    [stored] = (FORMATS / "1").glob("demo-*")
    shutil.copytree(stored, study.output_dir / "default" / stored.name)
    assert study.sweep(*STORED_RUN) == []
    assert (
        main(["status", str(study.output_dir)]) == main(["tables", str(study.output_dir), "--rescore", "--report"]) == 0
    )
    output = capsys.readouterr().out
    assert "1 run: 1 finished" in output and "Combined gate" in output and "Left out" not in output
    assert (study.output_dir / "tables" / "figures" / "1-demo-gate.png").is_file()


def test_a_stored_config_is_a_primary_config_though_keys_of_it_are_gone(study, capsys):
    [run] = plan(f"output_dir={study.output_dir}")
    run.resolved["compute"] |= {"compile": False, "cuda_graphs": False, "fused_optimizer": False}
    run.write_config()
    assert main(["--config-path", str(run.folder.path), "dry_run=true", "launcher.estimate=false"]) == 0
    assert run.name in capsys.readouterr().out


def stopped_runs():
    for index in sorted(FORMATS.glob("*/stopped.json")):
        for name, expected in json.loads(index.read_text()).items():
            yield pytest.param(index.parent / "stopped" / f"{name}.zip", expected, id=f"{index.parent.name}-{name}")


@pytest.mark.parametrize(("archive", "expected"), list(stopped_runs()))
@pytest.mark.parametrize("resumed", [True, False], ids=["resumed", "afresh"])
def test_a_run_that_a_release_stopped_ends_as_it_did_there_undisturbed(study, capsys, archive, expected, resumed):
    if resumed:
        shutil.unpack_archive(archive, study.output_dir / "default")
    words = as_released(expected["arguments"]) if archive.parts[-3] < "4" else expected["arguments"].split()
    run = study.run(*(word.replace("PLUGIN", str(FORMATS / "1" / "plugin")) for word in words))
    result = run.result
    assert ("Resuming at" in capsys.readouterr().out) == resumed
    for key in ("hash", "scores", "warnings"):
        assert result[key] == expected[key]
    assert [[replay["task"], replay["step"]] for replay in result["replays"]] == expected["replays"]
    assert {kind: result["cost"][kind]["tokens"] for kind in expected["tokens"]} == expected["tokens"]
    if "memory" in result["identity"]["method"]:
        assert result["resources"]["examples_kept"] > 0
    # Another processor rounds differently.
    assert run.losses == pytest.approx(expected["losses"], abs=1e-4, rel=1e-5)


def test_a_checkpoints_layout_changes_only_with_the_format_version(study, tmp_path, monkeypatch):
    stored = FORMATS / str(FORMAT_VERSION)
    shutil.unpack_archive(stored / "stopped" / "ewc.zip", tmp_path / "stored")
    with stopping_at(monkeypatch, stage=2, step=5):
        study.main(*json.loads((stored / "stopped.json").read_text())["ewc"]["arguments"].split())
    then, now = (load_state(max(root.rglob("*.ckpt"))) for root in (tmp_path / "stored", study.output_dir / "default"))
    assert layout(now) == layout(then)


@pytest.mark.parametrize(
    ("released", "same"),
    [
        ("method=gate method.schedule.mixer.weight=4", "method=gate lambda=4"),
        ("method=forever method.replay.epochs=3", "method=forever replay.epochs=3"),
        ("method=forecast method.probe.interval=3", "method=forecast probe.interval=3"),
    ],
)
def test_the_keys_of_a_released_methods_parts_still_work(released, same):
    first, second, default = (hash_of("data.holdout=8", *text.split()) for text in (released, same, same.split()[0]))
    assert first == second != default
    first, second = (plan("data.holdout=8", *text.split())[0].resolved for text in (released, same))
    assert first == second  # which is what config.yaml holds


def test_a_format_1_penalty_that_builds_on_its_saved_state_resumes(study, tmp_path):
    """Its start_task cannot run on a fresh instance."""
    code = """
        class Mine(Penalty):
            def start_task(self, stage, learner):
                self.learner = learner
                self.sum = self.sum + 1 if stage.previous_examples else 0
                self.untouched = self.untouched if stage.previous_examples else True

            def load_state_dict(self, state):
                self.sum = state["norm"]
    """
    write_plugin(tmp_path, code, "penalty: {_target_: my_method.Mine}")
    shutil.unpack_archive(FORMATS / "1" / "stopped" / "stateful.zip", tmp_path / "stored")
    state = load_state(max((tmp_path / "stored").rglob("*.ckpt")))["runner"]
    runner = runner_for(study, "method=mine", "lora.r=1", config_dirs=[tmp_path / "conf"])
    restore_format_1(runner, state)
    assert vars(runner.method.penalty_part) == {"learner": runner.model, "sum": state["parts"]["penalty"]["norm"]}


@pytest.mark.parametrize("penalty", [EwcPenalty(1, 1), ForeverPenalty(1, clock_settings())], ids=["ewc", "forever"])
def test_a_released_penalty_takes_its_loaded_state_to_the_weights_device(penalty):
    one = torch.ones(2)
    ewc, forever = {"fisher": one, "centre": one, "floor": 0.0}, {"previous": one, "steps": 0, "mu0": 0.0, "mu": 0.0}
    penalty.load_state_dict(ewc if isinstance(penalty, EwcPenalty) else forever)
    assert penalty.loss(one.to("meta"), replaying=True).is_meta


def test_a_users_own_schedule_folder_leaves_the_released_methods_alone(tmp_path):
    write(tmp_path / "schedule" / "uniform.yaml", "_target_: cl_sweep.replay.UniformSteps")
    assert hash_of("method=uniform", config_dirs=[tmp_path]) == hash_of("method=uniform")
