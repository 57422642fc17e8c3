"""cl_sweep.run and cl_sweep.load_results."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from helpers import ROOT, write, write_plugin

import cl_sweep
from cl_sweep.cli import main

COLUMNS = ["stream", "method", "order", "seed", "op", "bwt", "folder", "label"]


def test_a_sweep_from_another_thread_gives_the_rows_that_are_loaded_later(study, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in Jupyter
    study.run("method=none", "study=other")
    arguments = study.arguments("method=joint,ewc", "method.strength=10,100")
    with ThreadPoolExecutor(1) as thread:
        runs = thread.submit(cl_sweep.run, arguments).result()
    output = capsys.readouterr().out
    assert "3 runs: 3 finished" in output and "\x1b" not in output
    assert list(runs.columns) == [*COLUMNS, "method.strength"]
    assert runs[["stream", "method", "order", "seed"]].to_numpy().tolist()[:2] == [
        ["demo", "joint", 1, 42],
        ["demo", "ewc", 1, 42],
    ]
    assert list(runs["method.strength"][1:]) == [10, 100] and runs["bwt"].isna().tolist() == [True, False, False]
    loaded = cl_sweep.load_results(study.output_dir / "default")
    pd.testing.assert_frame_equal(*(frame.sort_values("folder", ignore_index=True) for frame in (runs, loaded)))


def test_an_edited_plugin_runs_as_edited_and_a_failed_run_raises_and_loses_no_other(study, tmp_path):
    code = "class Mine(Method):\n    def penalty(self, model, replaying): return {} * model.weights.abs().sum()"
    _, folder, method = write_plugin(tmp_path, code.format(0))
    study.run("-cd", folder, method, "train.lr=1e-3")  # leaves the first version among this process's modules
    write_plugin(tmp_path, code.format(0.5))
    with pytest.raises(cl_sweep.UserError, match=r"failed .* not finite in step"):
        cl_sweep.run(*study.arguments(method, "train.lr=1e37,1e-3"), config_dir=folder)
    with pytest.warns(UserWarning, match="Left out, failed"):
        assert len(cl_sweep.load_results(study.output_dir)) == 2
    assert len({run.adapter for run in study.finished()}) == 2


def test_bad_input_raises(study):
    with pytest.raises(cl_sweep.UserError, match="Did you mean 'gate'"):
        cl_sweep.run(*study.arguments("method=gaet"))


def test_an_interrupt_saves_the_run_and_reaches_the_caller(study, monkeypatch, capsys):
    write_text, interrupts = sys.stdout.write, [KeyboardInterrupt]

    def interrupted(text):
        if "step 1/" in text and interrupts:
            raise interrupts.pop()
        return write_text(text)

    monkeypatch.setattr(sys.stdout, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cl_sweep.run(*study.arguments("train.epochs=2000"))
    assert "Stopped by SIGTERM and saved" in capsys.readouterr().out
    assert list(study.output_dir.glob("default/*/checkpoint-*.ckpt"))


def test_there_is_a_column_for_each_key_in_which_runs_differ_and_for_no_copy_of_it(study, tmp_path):
    study.sweep("cue=kl,perf", "lambda=1,4", "train.epochs=1")
    study.sweep("method=olora", "schedule=null,baseline", "train.epochs=2")
    runs = cl_sweep.load_results(study.output_dir)
    assert set(runs.columns) - set(COLUMNS) == {"cue", "lambda", "train.epochs", "schedule"}
    assert runs.set_index("label").loc["Perf λ=4", ["cue", "lambda", "train.epochs"]].tolist() == ["perf", 4, 1]
    assert sorted(runs["schedule"]) == ["baseline", *["fixed"] * 4, "none"]
    assert main(["export", str(study.output_dir), str(tmp_path / "public")]) == 0
    exported = cl_sweep.load_results(tmp_path / "public")
    pd.testing.assert_frame_equal(exported[["label", "op", "train.epochs"]], runs[["label", "op", "train.epochs"]])


def test_the_stored_study_loads_with_the_scores_of_the_docs():
    runs = cl_sweep.load_results(ROOT / "analysis" / "results" / "lab_timing")
    assert runs.query("method == 'none'")["op"].mean() == pytest.approx(36.51, abs=0.005)


def test_what_is_not_a_whole_run_is_named(study, tmp_path):
    with pytest.raises(cl_sweep.UserError, match="no runs in"):
        cl_sweep.load_results(tmp_path / "nowhere")
    study.sweep("method=none", "study=a,b")
    write(study.output_dir / "c" / "result.json", "{")
    with pytest.warns(UserWarning) as caught:
        assert len(cl_sweep.load_results(study.output_dir)) == 2
    assert sorted(str(warning.message).split(":")[0] for warning in caught) == ["Duplicate", "Left out"]
