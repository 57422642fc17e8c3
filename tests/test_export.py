import json
import shutil
from zipfile import ZipFile

import pytest
from helpers import LEARNS, Study, refusal, settings_of, write
from made_up import MadeUp, Tables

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


def exported(folder):
    """Its results and its traces, by the run's name."""
    results = [json.loads(line) for line in (folder / "results.jsonl").read_bytes().splitlines()]
    with ZipFile(folder / "traces.zip") as archive:
        traces = {name.removesuffix(".jsonl"): archive.read(name) for name in archive.namelist()}
    return {result["name"]: result for result in results}, traces


def export(*arguments):
    assert main(["export", *map(str, arguments)]) == 0


def test_an_export_has_no_text_weights_or_paths_and_gives_the_same_tables(private, tmp_path):
    export(private, tmp_path / "public")
    written = files(tmp_path / "public")
    assert sorted(written) == ["default/results.jsonl", "default/traces.zip"]
    results, traces = exported(tmp_path / "public" / "default")
    assert len(results) == len(traces) == 2 and "secret" not in repr([results, traces])
    for name, source in (("theirs", private), ("ours", tmp_path / "public")):
        assert main(["tables", str(source), "--out", str(tmp_path / name)]) == 0
    ours, theirs = files(tmp_path / "ours"), files(tmp_path / "theirs")
    warnings, private_warnings = ours.pop("problems.txt"), theirs.pop("problems.txt")
    assert ours == theirs and warnings.count(b"\n") == private_warnings.count(b"\n")
    assert b"column context" in private_warnings and b"context" not in warnings
    assert b"my secret rows.csv" in private_warnings
    export(private, tmp_path / "public")
    assert files(tmp_path / "public") == written


def test_one_run_without_its_trace_and_a_failed_run_is_named(private, tmp_path, capsys):
    first, second = sorted(shutil.copytree(private, tmp_path / "runs").glob("default/own-*"))
    export(first, tmp_path / "one", "--no-traces")
    assert list(files(tmp_path / "one")) == ["results.jsonl"]
    (second / "result.json").unlink()
    write(second / "state.json", json.dumps({"format_version": 1, "state": "failed", "detail": "the cause"}))
    export(tmp_path / "runs", tmp_path / "two")
    output = capsys.readouterr().out
    assert f"Left out, failed: {second.name}" in output and "1 run exported" in output


def test_an_export_overwrites_no_run_and_no_other_result(private, tmp_path, capsys):
    backup = shutil.copytree(private, tmp_path / "backup")
    assert "a run's own folder" in refusal(capsys, ["export", private, backup])
    assert files(backup) == files(private)
    assert "count twice" in refusal(capsys, ["export", private, private / "public"])
    assert "no finished run" in refusal(capsys, ["export", tmp_path / "nowhere", tmp_path / "public"])

    export(private, tmp_path / "public")
    path = next(backup.rglob("result.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"op": 1}))
    before = files(tmp_path / "public")
    assert "another result" in refusal(capsys, ["export", backup, tmp_path / "public"])
    assert files(tmp_path / "public") == before


def with_trace(runs, seed):
    run = runs.add("m", 50, seed=seed)
    write(run.trace_path, json.dumps({"event": "step", "step": seed}) + "\n")
    return run


def test_runs_are_added_to_an_export_and_nothing_in_it_is_lost(tmp_path):
    runs, public = MadeUp(tmp_path / "runs"), tmp_path / "public"
    first, second = with_trace(runs, 1), with_trace(runs, 2)
    export(runs.root, public)
    _, traces = exported(public)
    shutil.rmtree(first.path)
    second.trace_path.unlink()
    second.relabel("New")
    with_trace(runs, 3)
    export(runs.root, public, "--no-traces")
    assert exported(public)[1] == traces
    export(runs.root, public)
    results, more_traces = exported(public)
    assert [result["label"] for result in results.values()] == ["m", "New", "m"]
    assert list(more_traces) == list(results) and traces.items() < more_traces.items()
    export(public, tmp_path / "again")
    assert files(tmp_path / "again") == files(public)


def test_an_export_of_folders_takes_more_runs_and_none_counts_twice(tmp_path, capsys):
    tables = Tables(tmp_path, capsys)
    with_trace(tables.runs, 1)
    public = shutil.copytree(tables.runs.root, tmp_path / "public")
    with_trace(tables.runs, 2)
    export(tables.runs.root, public)
    assert "Duplicate" not in tables(public) and tables.rows("table1", "runs") == [[2]]


def test_what_is_damaged_or_foreign_in_a_target_is_named_and_never_overwritten(tmp_path, capsys):
    tables, public = Tables(tmp_path, capsys), tmp_path / "public"
    with_trace(tables.runs, 1)
    write(public / "traces.zip", "mine")
    assert "no part of an export" in refusal(capsys, ["export", tables.runs.root, public])
    (public / "traces.zip").unlink()
    export(tables.runs.root, public)
    line = (public / "results.jsonl").read_text()
    write(public / "results.jsonl", line + line.replace('"label": "m"', '"label": "x"') + line[:50])
    assert tables(public / "results.jsonl").count("is damaged") == 2 and tables.rows("table1", "method") == [["m"]]
    before = files(public)
    assert "line 2 is damaged" in refusal(capsys, ["export", tables.runs.root, public])
    assert files(public) == before


def test_a_path_in_a_plugins_settings_is_pointed_out(tmp_path, capsys):
    MadeUp(tmp_path / "runs").add("m", 50, settings={"method.table": "/home/me/steps.json"})
    export(tmp_path / "runs", tmp_path / "public")
    assert "the copies hold /home/me/steps.json" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("warning", "public"),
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
def test_warnings_are_exported_without_text_or_paths(tmp_path, warning, public):
    facts = {"metric": "exact_match", "instruction": "Ask the secret question.", "labels": ["secret label", "no"]}
    data = {"a": facts | {"majority": 50, "scored": 100}}
    settings = {"data.template": "A secret template: {input}"}
    run = MadeUp(tmp_path / "runs").add("m", 50, tasks="a", warnings=[warning], data=data, settings=settings)
    write(run.trace_path, json.dumps({"event": "warning", "task": "a", "message": warning}) + "\n")
    for _ in range(2):
        export(tmp_path / "runs", tmp_path / "public")
    [result], [trace] = (by_name.values() for by_name in exported(tmp_path / "public"))
    assert result["warnings"] == [json.loads(trace)["message"]] == [(public or warning).replace("{}", "(withheld)")]
    assert "secret" not in json.dumps(result)


def test_an_export_can_be_named_by_its_file(private, tmp_path):
    export(private / "default", tmp_path / "first")
    export(tmp_path / "first" / "results.jsonl", tmp_path / "second")
    assert files(tmp_path / "second") == files(tmp_path / "first")


def test_a_run_that_has_gained_a_warning_is_exported_again(tmp_path):
    run = MadeUp(tmp_path / "runs").add("baseline", 50)
    for warnings in ([], ["A file is not read."]):
        run.add_warnings(warnings)
        assert main(["export", str(tmp_path / "runs"), str(tmp_path / "public")]) == 0
    assert "A file is not read." in (tmp_path / "public" / "results.jsonl").read_text()
