import json
import shutil

import pytest
from helpers import LEARNS, Study, refusal, settings_of, write
from made_up import MadeUp

from cl_sweep.cli import main
from cl_sweep.model.tiny import tiny_folder


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """Runs in which all that must not be published has the word 'secret' in it."""
    root = tmp_path_factory.mktemp("export")
    for task in "ab":
        rows = "".join(f"secret {task} {row},secret{row % 2},secret {row}\n" for row in range(20))
        write(root / "secret data" / task / "train.csv", f"secret_column,label,context\n{rows}")
    write(root / "secret data" / "a" / "my secret rows.csv", f"secret_column,label,context\n{rows}")
    model = shutil.copytree(tiny_folder(settings_of().data.cache), root / "secret models" / "mine")
    study = Study(root / "secret outputs")
    stream = ("stream=files", f"stream.path={root / 'secret data'}", "stream.name=own", "stream.input=secret_column")
    study.sweep(*LEARNS, *stream, f"model.path={model}", "method=baseline,gate")
    return study.output_dir


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_an_export_has_no_text_weights_or_paths_and_gives_the_same_tables(private, tmp_path):
    assert main(["export", str(private), str(tmp_path / "public")]) == 0
    exported = files(tmp_path / "public")
    assert sorted(name.rpartition("/")[2] for name in exported) == ["result.json"] * 2 + ["trace.jsonl"] * 2
    assert not [name for name, content in exported.items() if b"secret" in content + name.encode()]
    for name, source in (("theirs", private), ("ours", tmp_path / "public")):
        assert main(["tables", str(source), "--out", str(tmp_path / name)]) == 0
    ours, theirs = files(tmp_path / "ours"), files(tmp_path / "theirs")
    warnings, private_warnings = ours.pop("problems.txt"), theirs.pop("problems.txt")
    assert ours == theirs and warnings.count(b"\n") == private_warnings.count(b"\n")
    assert b"column context" in private_warnings and b"context" not in warnings
    assert b"my secret rows.csv" in private_warnings
    assert main(["export", str(private), str(tmp_path / "public")]) == 0
    assert files(tmp_path / "public") == exported


def test_one_run_without_its_trace_and_a_failed_run_is_named(private, tmp_path, capsys):
    first, second = sorted(shutil.copytree(private, tmp_path / "runs").glob("default/own-*"))
    assert main(["export", str(first), str(tmp_path / "one"), "--no-traces"]) == 0
    assert list(files(tmp_path / "one")) == [f"{first.name}/result.json"]
    (second / "result.json").unlink()
    write(second / "state.json", json.dumps({"format_version": 1, "state": "failed", "detail": "the cause"}))
    assert main(["export", str(tmp_path / "runs"), str(tmp_path / "two")]) == 0
    output = capsys.readouterr().out
    assert f"Left out, failed: {second.name}" in output and "1 run exported" in output


def test_an_export_overwrites_no_run_and_no_other_result(private, tmp_path, capsys):
    backup = shutil.copytree(private, tmp_path / "backup")
    assert "a run's own folder" in refusal(capsys, ["export", private, backup])
    assert files(backup) == files(private)
    assert "count twice" in refusal(capsys, ["export", private, private / "public"])
    assert "no finished run" in refusal(capsys, ["export", tmp_path / "nowhere", tmp_path / "public"])

    assert main(["export", str(private), str(tmp_path / "public")]) == 0
    path = next((tmp_path / "public").rglob("result.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"op": 1}))
    assert "another result" in refusal(capsys, ["export", private, tmp_path / "public"])


def test_a_path_in_a_plugins_settings_is_pointed_out(private, tmp_path, capsys):
    result = json.loads(next(private.rglob("result.json")).read_text())
    result["identity"]["method"]["schedule"]["table"] = "/home/me/steps.json"
    write(tmp_path / "runs" / "one" / "result.json", json.dumps(result))
    assert main(["export", str(tmp_path / "runs"), str(tmp_path / "public")]) == 0
    assert "the copies hold /home/me/steps.json" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("warning", "exported"),
    [
        ("a does not read the columns my secret, secret2. Name them.", "a does not read the columns {}. Name them."),
        (
            "It has 2 files that no task reads: my secret/a.csv, secret. Move them.",
            "It has 2 files that no task reads: {}. Move them.",
        ),
        ("a has another 'secret key' in my secret.json than in its first", "a has another {} in {} than in its first"),
        ("a's row \"the secret's text\" is odd.", "a's row {} is odd."),
        ("Could not open /home/me/secret data/table. It goes on.", "Could not open {}. It goes on."),
        ("Ignored ~/secret and C:\\secret", "Ignored {}"),
        ("Ignored secret/rows, and secret.tsv.", "Ignored {}, and {}."),
        ("Ask the secret question. is long, and secret label is rare.", "{} is long, and {} is rare."),
        ("a has no label in 2 of its 100 rows. Set clock.speed=0.5, or train for longer.", None),
    ],
)
def test_warnings_are_exported_without_text_or_paths(tmp_path, warning, exported):
    facts = {"metric": "exact_match", "instruction": "Ask the secret question.", "labels": ["secret label", "no"]}
    data = {"a": facts | {"majority": 50, "scored": 100}}
    settings = {"data.template": "A secret template: {input}"}
    run = MadeUp(tmp_path / "runs").add("m", 50, tasks="a", warnings=[warning], data=data, settings=settings)
    write(run.trace_path, json.dumps({"event": "warning", "task": "a", "message": warning}) + "\n")
    for _ in range(2):
        assert main(["export", str(tmp_path / "runs"), str(tmp_path / "public")]) == 0
    result, trace = (json.loads(content) for _, content in sorted(files(tmp_path / "public").items()))
    assert result["warnings"] == [trace["message"]] == [(exported or warning).replace("{}", "(withheld)")]
    assert "secret" not in json.dumps(result)
