import csv
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from helpers import LEARNS, ROOT, Study, needs, refusal, write
from made_up import Tables

from cl_sweep.report.scores_csv import read_score_files

HEADER = "stream,method,order,seed,after_task,task,score\n"
AWKWARD = ["a_b & <c> 50%", "=1+1", "β≤1 $x$", "[x] $y^2$ #1 ~\\z {} |*`", "'=quoted", '_é -- "q"']


def scores(method, order=1, seed=42, rows=((60,), (80, 70), (50, 65, 90)), stream="s"):
    method = '"' + method.replace('"', '""') + '"'
    return "".join(
        f"{stream},{method},{order},{seed},{'abc'[k]},{'abc'[i]},{score}\n"
        for k, row in enumerate(rows)
        for i, score in enumerate(row)
    )


def with_op(method, op, order=1, seed=42):
    return scores(method, order, seed, rows=((90,), (op, op)))


@pytest.fixture
def tables(tmp_path, capsys):
    return Tables(tmp_path, capsys)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("tables"))
    study.sweep(*LEARNS, "train.epochs=2", "method=baseline,fixed,gate,joint,uniform", "method.match=gate")
    return study


def test_the_worked_example_and_one_order_shows_no_spread(tables):
    output = tables.csv(HEADER + scores("m"))
    assert "s m 68.33 -7.50 73.33 – 1 1" in output and "± 0.00" not in output
    # Forgetting: (80 - 50 + 70 - 65) / 2. Average: (60 + 75 + 68.33) / 3.
    assert "s m 73.33 17.50 67.78 – 1" in output


def test_a_task_that_ends_at_its_best_counts_against_forgetting(tables):
    tables.csv(HEADER + scores("m", rows=((60,), (70, 80), (90, 76, 50))))
    assert tables.rows("learning", "forgetting") == [[(70 - 90 + 80 - 76) / 2]]


def test_a_cell_is_the_sample_deviation_over_orders_after_averaging_seeds(tables):
    runs = [with_op("m", 69, 1, 1), with_op("m", 71, 1, 2), with_op("m", 72, 2), with_op("m", 74, 3)]
    assert "s m 72.00 ± 2.00 -18.00 ± 2.00 81.00 – 3 4" in tables.csv(HEADER + "".join(runs))
    assert tables.frame("table1")[["op", "op_std", "orders", "runs"]].to_numpy().tolist() == [[72, 2, 3, 4]]
    assert "| s | m | 72.00 ± 2.00 |" in (tables.out / "table1.md").read_text()
    assert r"s & m & 72.00 $\pm$ 2.00 & $-$18.00" in (tables.out / "table1.tex").read_text()


def test_comparisons_pair_by_order_and_seed(tables):
    text = HEADER + "".join(
        with_op("baseline", 20 * order + seed, order, seed) for order in (1, 2, 3) for seed in (1, 2)
    )
    text += "".join(
        with_op("good", 20 * order + seed + 2 + order / 10, order, seed) for seed in (2, 1) for order in (3, 1, 2)
    )
    output = tables.csv(text + with_op("lonely", 99, 1, 1))
    assert "s good better +2.20 [+2.11, +2.29] <0.001 1.000 6" in output
    assert "s lonely cannot tell +78.00 – – – 1" in output
    assert (
        "Missing on s, for lonely: order 1 seed 2, order 2 seed 1" in output
        and "unit of replication is one order with one seed" in output
    )
    assert "s baseline worse, within the margin -2.20 [-2.45, -1.95] <0.001 0.003 3" in tables.csv(
        text, "--unit", "order", "--margin", "3", "--baseline", "good", "--measure", "bwt"
    )


def test_p_values_are_corrected_over_the_table(tables):
    gains = {"baseline": (0, 0, 0), "x": (2, 3, 4), "y": (-1, 0, 2)}
    tables.csv(
        HEADER + "".join(with_op(name, 50 + gain, order) for name in gains for order, gain in enumerate(gains[name]))
    )
    row = tables.frame("comparisons").iloc[0]
    assert row["p"] < 0.05 < row["p_holm"] == pytest.approx(2 * row["p"]) and row["verdict"] == "cannot tell"


def test_tasks_that_were_never_learned_are_marked(tables):
    output = tables.csv(HEADER + scores("dull", rows=((0,), (0, 50))) + with_op("fine", 50))
    assert (
        "s dull 25.00 0.00 25.00†" in output
        and "s fine 50.00 -40.00 70.00 –" in output
        and "BWT flatters: a." in output
    )


def test_real_runs_give_every_table_and_figure_and_scores_that_can_be_read_back(tables, real, tmp_path):
    output = tables(real.output_dir, "--report")
    results = {run.result["label"]: run.result for run in real.finished()}
    for row in tables.frame("table1").to_dict("records"):
        assert (row["op"], row["passes"]) == (
            pytest.approx(results[row["method"]]["op"]),
            results[row["method"]]["replay_passes"],
        )
    grid = tables.frame("lambda_grid")
    assert list(grid["method"]) == ["Replay baseline", "KL λ=2", "Combined gate"]
    assert grid["alpha"][2] == pytest.approx(results["Combined gate"]["schedule"]["alpha"])
    assert tables.frame("controls")[["against", "replayed_tokens_change"]].to_numpy().tolist() == [["Combined gate", 0]]
    assert tables.frame("costs")["probe_tokens"][2] == results["Combined gate"]["cost"]["probe"]["tokens"]
    assert "== tiny, recipe smoke, dev split, fp32 ==" in output
    kinds = ("differences", "methods", "curves", "clock", "gate", "scores", "forgetting", "lambda", "cost")
    assert {path.name for path in (tables.out / "figures").iterdir()} == {
        f"1-demo-{kind}.{suffix}" for kind in kinds for suffix in ("png", "pdf")
    }
    assert (tables.out / "report.html").read_text().count('src="data:image/png') == len(kinds)

    tables(real.output_dir)
    assert not (tables.out / "report.html").exists() and not list(tables.out.rglob("*.png"))
    columns = ["method", "op", "bwt", "learned"]
    before = tables.frame("table1")[columns]
    tables(shutil.copy(tables.out / "scores.csv", tmp_path))
    pd.testing.assert_frame_equal(tables.frame("table1")[columns], before)


def test_unequal_replay_is_flagged(tables):
    for method, tokens in {"baseline": 1000, "a": 1050, "b": 1051, "c": 900}.items():
        tables.runs.add(method, 50, cost={kind: {"tokens": tokens, "seconds": 1} for kind in ("replay", "probe")})
    output = tables.of_runs()
    assert all(f" {shown}\n" in output for shown in ("+5.0%", "+5.1% !", "-10.0% !"))


def test_damaged_failed_and_duplicate_runs_are_named_and_stop_nothing(tables):
    good, twin, cut, empty = (tables.runs.add("m", 50) for _ in range(4))
    cut.result_path.write_text('{"format_version": 1, "str')
    empty.result_path.write_text("[]")
    faults = {twin: "Duplicate", cut: "damaged", empty: "damaged"}
    faults[tables.runs.add("m", 50, format_version=99)] = "Upgrade"
    faults[tables.runs.add("m", [[None] * 3] * 3)] = "no score"
    for damage in (
        {"stages": ["a"]},
        {"zero_shot": "high"},
        {"zero_shot": [1, 2, 300]},
        {"held_out_scores": {"x": [1]}},
    ):
        faults[tables.runs.add("m", 50, **damage)] = "damaged"
    failed = write(tables.runs.root / "failed-0123456789ab" / "config.yaml", "").parent
    write(failed / "state.json", '{"state": "failed", "detail": "The loss is not finite."}')
    lines = tables(tables.runs.root, good.path).splitlines()
    assert list(tables.frame("table1")["runs"]) == [1]
    for path, words in [*((run.path, words) for run, words in faults.items()), (failed.name, "not finite")]:
        assert sum(str(path) in line and words in line for line in lines) == 1


def test_a_score_that_the_commonest_label_would_get_is_not_learned(tables):
    facts = {"metric": "exact_match", "labels": ["x", "y"], "majority": 62, "scored": 400}
    tables.runs.add("m", [[66, None, None], [0, 68, None], [0, 0, 90]], data=dict.fromkeys("abc", facts))
    assert "BWT flatters: a.\n" in tables.of_runs()


def test_score_files_are_merged_only_on_request_and_never_across_models(tables, tmp_path):
    paths = [write(tmp_path / f"{seed}.csv", HEADER + scores("m", seed=seed)) for seed in (1, 2)]
    assert tables(*paths).count("Table 1") == 2
    assert tables(*paths, "--merge").count("Table 1") == 1
    rows = [f"{model},{row}" for model in "xy" for row in scores("m", seed=model).splitlines(keepends=True)]
    assert "== scores.csv, y ==" in tables.csv(f"Model,{HEADER}{''.join(rows)}")


def test_doubtful_scores_and_names_are_pointed_out(tables):
    square = scores("Метод", rows=((60, 5), (50, 70)))
    output = tables.csv(HEADER + square + scores("fractions", order=2, rows=((0.6,), (0.5, 0.7))))
    assert all(words in output for words in ("not as fractions", "alphabetical order", "the same sequence"))


def test_published_figures_come_on_request_and_are_labelled(tables):
    text = HEADER + scores("m", stream="long_seq")
    assert "69.89" not in tables.csv(text)
    assert "long_seq Replay baseline (published: drift-clock study) 69.89 ± 1.14 -4.29 ± 1.38 – 92" in tables.csv(
        text, "--published"
    )
    assert set(tables.frame("table1")["stream"]) == {"long_seq"}


def test_awkward_names_stay_text_in_html_and_spreadsheets(tables, tmp_path):
    tables.csv(HEADER + "".join(scores(name, rows=[[50]], stream="<i>$x_") for name in AWKWARD[:3]), "--report")
    page, texts, tags = HTMLParser(), [], set()
    page.handle_data, page.handle_starttag = texts.append, lambda tag, _: tags.add(tag)
    page.feed((tables.out / "report.html").read_text())
    assert {*AWKWARD[:3], "<i>$x_"} <= set(texts) and not tags & {"i", "c", "script", "link"}
    assert r"| a_b \& \<c\> 50% |" in (tables.out / "table1.md").read_text()
    for path in tables.out.glob("*.csv"):
        cells = {cell for row in csv.reader(path.read_text("utf-8-sig").splitlines()) for cell in row}
        assert "'=1+1" in cells and "=1+1" not in cells
    assert "=1+1" in tables(shutil.copy(tables.out / "scores.csv", tmp_path / "again.csv")).split()


def test_the_latex_compiles(tables, real, tmp_path):
    needs(shutil.which("pdflatex"), "pdflatex")
    text = HEADER + "".join(
        scores(name, order, stream=AWKWARD[2].replace(",", "")) for name in ["baseline", *AWKWARD] for order in (1, 2)
    )
    # A second stream and unequal seeds bring names into column titles and headings.
    text += scores("baseline", stream="a_&", seed="#1") + scores("baseline", stream="a_&") + scores("m", stream="a_&")
    tables(real.output_dir, write(tmp_path / "scores.csv", text), "--published")
    documents = list(tables.out.glob("*/tables.tex"))
    assert len(documents) == 2
    for document in documents:
        done = subprocess.run(
            ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", document.name],
            cwd=document.parent,
            capture_output=True,
        )
        assert done.returncode == 0, done.stdout.decode(errors="replace")[-2000:]
    assert r"a\_b \& \textless{}c\textgreater{} 50\%" in "".join(document.read_text() for document in documents)


CLEAN = HEADER + scores("007", rows=((60.5,), (80, 70)))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("s,007,1,42,b,a", "S\u00a0,007,1,42,B,\uff41"),
        CLEAN.replace("after_task", " After Task ").replace("score", "SCORE,notes") + "\n,,,,,,\n",
        CLEAN.replace(",42,", ",42.0,"),
        CLEAN + "s,007,1,42,a,b,NA\n" + CLEAN.splitlines()[1],
    ],
)
def test_a_scores_file_as_people_save_it(tmp_path, text):
    [run], problems = read_score_files([write(tmp_path / "scores.csv", text)], "utf-8")
    assert (run.stream, run.label, run.seed, run.tasks, problems) == ("s", "007", "42", ("a", "b"), [])
    np.testing.assert_equal(run.scores[1:], [[60.5, np.nan], [80, 70]])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("seed,", "run,"), "the column 'seed' once"),
        (CLEAN.replace("score", "score,Score"), "the column 'score' once"),
        (CLEAN.replace(",", ";"), "commas between its cells"),
        ("Results\n" + CLEAN, "in its first row"),
        ("", "in its first row"),
        (HEADER, "no scores"),
        (CLEAN.replace("80", "high"), "row 3: the score is not"),
        (CLEAN.replace("80", "800"), "row 3: the score is not"),
        (CLEAN.replace("60.5", "60,5"), "line 2, saw 8"),
        (CLEAN.replace("b,a", ",a"), "row 3: 'after_task' is empty"),
        (CLEAN + "s,007,1,42,a,a,1\n", "row 5: a second, different score"),
        (CLEAN.replace("007", "é").encode("cp1252"), "--encoding cp1252"),
    ],
)
def test_a_faulty_scores_file_is_refused(tmp_path, capsys, content, words):
    message = refusal(capsys, ["tables", path := write(tmp_path / "scores.csv", content)])
    assert str(path) in message and words in message


def test_incomplete_or_shuffled_runs_in_a_scores_file_are_left_out(tables):
    backwards = "".join(reversed(scores("backwards").splitlines(keepends=True)))
    output = tables.csv(
        HEADER + scores("whole") + with_op("stopped", 50) + backwards + scores("gap").replace("50\n", "\n")
    )
    assert list(tables.frame("table1")["method"]) == ["whole"]
    assert all(words in output for words in ("it lacks c", "not in training order", "a has no score after c"))


def test_no_file_of_the_user_is_overwritten(tmp_path, capsys):
    path = write(tmp_path / "scores.csv", CLEAN)
    assert "would be overwritten" in refusal(capsys, ["tables", path, "--out", tmp_path])
    assert path.read_text() == CLEAN


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "does not exist"),
        (["."], "no finished run"),
        (["s.csv", "--baseline", "x"], "Choose from '007'"),
        (["s.csv", "--margin", "0"], "above 0"),
        (["s.csv", "--rescore"], "no predictions"),
        (["seed=1"], "folders and CSV"),
    ],
)
def test_bad_arguments(tmp_path, capsys, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "s.csv", CLEAN)
    assert words in refusal(capsys, ["tables", *arguments])


def test_make_tables_reads_outputs_by_default_in_an_ascii_locale_and_without_a_reader(real, tmp_path, monkeypatch):
    shutil.copytree(real.output_dir, tmp_path / "outputs")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, ROOT / "analysis" / "make_tables.py"]
    ended = subprocess.run(words, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert "KL λ=2" in (tmp_path / "outputs" / "tables" / "table1.md").read_text(encoding="utf-8")


def test_a_scores_file_needs_only_the_cells_of_op_bwt_and_forward_transfer(tables):
    cells = [("(untrained)", task, 10) for task in "abcd"]
    cells += [(pair[0], task, 50) for pair in ("ab", "bc", "cd") for task in pair] + [("d", it, 50) for it in "abcd"]
    tables.csv(HEADER + "".join("s,ours,1,42,{},{},{}\n".format(*cell) for cell in cells))
    assert tables.rows("by_stream", "column", "mean") == [["OP", 50], ["BWT", 0], ["FWT", 40]]


def test_per_task_lora_from_a_scores_file_is_not_ranked(tables):
    output = tables.csv(HEADER + scores("Per-task LoRA") + scores("ours"))
    assert "Per-task LoRA (told the task)" in output
