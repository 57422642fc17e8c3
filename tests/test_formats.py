"""What released versions stored must keep opening. The files in formats/ are never regenerated."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, as_released, hash_of, plan, refusal, write, write_plugin
from interruptions import stopping_at

import cl_sweep
from cl_sweep.cli import main
from cl_sweep.store.folder import FORMAT_VERSION
from cl_sweep.store.migrate import todays_config
from cl_sweep.train.checkpoint import load_state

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


def stopped_runs():
    for index in sorted(FORMATS.glob("*/stopped*.json")):
        for name, expected in json.loads(index.read_text()).items():
            yield pytest.param(index.parent / "stopped" / f"{name}.zip", expected, id=f"{index.parent.name}-{name}")


@pytest.mark.parametrize(("archive", "expected"), list(stopped_runs()))
def test_a_run_that_a_release_stopped_ends_as_it_did_there_undisturbed(study, capsys, archive, expected):
    """It goes on from its own config.yaml, where the archive has that, and otherwise from its command."""
    shutil.unpack_archive(archive, study.output_dir / "default")
    words = as_released(expected["arguments"]) if archive.parts[-3] < "4" else expected["arguments"].split()
    arguments = study.arguments(*words)
    for config in study.output_dir.glob("default/*/config.yaml"):
        arguments = ["--config-path", str(config.parent), f"output_dir={study.output_dir}"]
    assert main([*arguments, "--config-dir", str(FORMATS / "3" / "plugin")]) == 0
    [run] = study.finished()
    result, tokens = run.result, dict(expected["tokens"])
    assert "Resuming at" in capsys.readouterr().out
    for key in ("hash", "scores", "warnings"):
        assert result[key] == expected[key]
    assert [[replay["task"], replay["step"]] for replay in result["replays"]] == expected["replays"]
    if "penalty" in tokens:
        tokens["method"] += tokens.pop("penalty")
    assert {kind: result["cost"][kind]["tokens"] for kind in tokens} == tokens
    if "memory" in result["identity"]["method"]:
        assert result["resources"]["examples_kept"] > 0
    # Another processor rounds differently.
    assert run.losses == pytest.approx(expected["losses"], abs=1e-4, rel=1e-5)


def test_a_released_schedules_file_gives_the_run_that_it_gave():
    expected = released(3, "stopped")["falling"]
    words = as_released(expected["arguments"].replace("--config-dir PLUGIN", ""))
    assert hash_of(*words, config_dirs=[FORMATS / "3" / "plugin"]) == expected["hash"]


@pytest.mark.parametrize(
    "parts",
    [
        "penalty: {_target_: my_parts.Mine}",
        "penalty: {_target_: cl_sweep.replay.EwcPenalty}, batches: {_target_: cl_sweep.replay.MixedBatches}",
        "schedule: {_target_: my_parts.Mine, mixer: {_target_: cl_sweep.replay.Gate}}",
    ],
)
def test_a_stored_config_that_would_become_another_method_is_refused(tmp_path, capsys, parts):
    write(tmp_path / "config.yaml", f"method: {{name: mine, {parts}}}")
    assert "CHANGELOG.md" in refusal(capsys, ["--config-path", tmp_path])


def test_a_field_may_have_the_name_of_a_key_that_is_gone():
    assert todays_config({"method": {"batches": 2}}) == {"method": {"batches": 2}}


def test_a_stored_run_of_a_file_that_named_ewcs_class_is_found(study, tmp_path):
    write(tmp_path / "method" / "myewc.yaml", "name: myewc\n_target_: cl_sweep.methods.ewc.Ewc\nstrength: 1000")
    (study.output_dir / "default" / "myewc-e32044c5d3fe").mkdir(parents=True)
    assert (
        hash_of(*as_released("method=myewc"), f"output_dir={study.output_dir}", config_dirs=[tmp_path])
        == "e32044c5d3fe"
    )


def test_a_schedules_own_attribute_named_version_is_no_part_of_the_hash(tmp_path):
    code = "class Mine(Schedule):\n    version = 3"
    write_plugin(tmp_path, code, "_target_: my_method.Mine\nmemory: ${memory}\nreplay: ${replay}")
    assert "versions" not in plan("method=mine", config_dirs=[tmp_path / "conf"])[0].identity["method"]


def test_load_results_shows_a_default_that_has_changed_since(study):
    old, _ = (study.run("method=agem", "train.limit=4", f"method.projects={value}") for value in ("gradient", "step"))
    write(old.path / "config.yaml", (old.path / "config.yaml").read_text().replace("  projects: gradient\n", ""))
    assert sorted(cl_sweep.load_results(study.output_dir)["method.projects"]) == ["gradient", "step"]


def test_a_checkpoints_layout_changes_only_with_the_format_version(study, tmp_path, monkeypatch):
    stored = FORMATS / str(FORMAT_VERSION)
    shutil.unpack_archive(stored / "stopped" / "ewc.zip", tmp_path / "stored")
    with stopping_at(monkeypatch, stage=2, step=5):
        study.main(*json.loads((stored / "stopped.json").read_text())["ewc"]["arguments"].split())
    then, now = (load_state(max(root.rglob("*.ckpt"))) for root in (tmp_path / "stored", study.output_dir / "default"))
    assert layout(now) == layout(then)
