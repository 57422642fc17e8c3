"""What released versions stored must keep opening. The files in formats/ are never regenerated."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, as_released, hash_of, refusal, write
from interruptions import stopping_at

from cl_sweep.cli import main
from cl_sweep.store.folder import FORMAT_VERSION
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


def test_a_stored_run_with_a_penalty_of_the_users_own_is_refused_by_name(tmp_path, capsys):
    write(tmp_path / "config.yaml", "method: {name: mine, penalty: {_target_: my_parts.Mine}}")
    assert "CHANGELOG.md" in refusal(capsys, ["--config-path", tmp_path])


def test_a_checkpoints_layout_changes_only_with_the_format_version(study, tmp_path, monkeypatch):
    stored = FORMATS / str(FORMAT_VERSION)
    shutil.unpack_archive(stored / "stopped" / "ewc.zip", tmp_path / "stored")
    with stopping_at(monkeypatch, stage=2, step=5):
        study.main(*json.loads((stored / "stopped.json").read_text())["ewc"]["arguments"].split())
    then, now = (load_state(max(root.rglob("*.ckpt"))) for root in (tmp_path / "stored", study.output_dir / "default"))
    assert layout(now) == layout(then)
