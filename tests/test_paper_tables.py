"""The tables that go into a paper: their layouts, ties, power and agreement with each other."""

import json
import shutil

import numpy as np
import pytest
from helpers import write
from made_up import Tables

from cl_sweep.report.comparisons import Question, compare, variances


@pytest.fixture
def tables(tmp_path, capsys):
    return Tables(tmp_path, capsys)


def marks(tables, name, column):
    cells = tables.frame(name).fillna({"mark": ""}).query("column == @column")
    return dict(zip(cells["method"], cells["mark"], strict=True))


def test_one_order_has_a_spread_over_its_seeds(tables):
    tables.runs.add_seeds("m", [48, 50, 52])
    assert "s m 50.00 ± 2.00 -40.00 ± 2.00" in tables.of_runs()


def test_the_best_is_bold_and_only_a_shown_difference_breaks_a_tie(tables):
    for method, ops in {"best": (60, 62, 64), "noisy": (40, 70, 52), "close": (59, 61.1, 62.9)}.items():
        tables.runs.add_seeds(method, ops)
    assert "best * 62.00 ± 2.00 * -28.00 ± 2.00\nclose 61.00 ± 1.95 -29.00 ± 1.95\nnoisy ~ 54.00" in tables.of_runs()
    assert marks(tables, "by_stream", "OP") == {"best": "best", "noisy": "tie", "close": ""}
    assert "| best | **62.00 ± 2.00** |" in tables.text("by_stream.md")
    assert "| noisy | *54.00 ± 15.10* |" in tables.text("by_stream.md")
    assert r"best & \textbf{\boldmath 62.00 $\pm$ 2.00}" in tables.text("by_stream.tex")
    assert r"noisy & \underline{54.00" in tables.text("by_stream.tex")


def test_single_runs_all_tie_equal_means_are_all_best_and_an_advantage_is_not_ranked(tables):
    for method, op in {"a": 70, "b": 70.001, "c": 5}.items():
        tables.runs.add(method, op)
    tables.runs.add("together", [[99, 99, 99]])
    tables.runs.add("told", 98, resources={"told_the_task": 1})
    output = tables.of_runs()
    assert marks(tables, "by_stream", "OP") == {"a": "best", "b": "best", "c": "tie", "together": "", "told": ""}
    assert "together (all tasks at once) 99.00" in output and "told (told the task) 98.00" in output


def test_a_tie_never_contradicts_the_table_of_comparisons(tables):
    """The second stream's row makes the comparisons' correction stricter than the column's."""
    for stream in "st":
        tables.runs.add_seeds("baseline", (50, 50, 50), stream=stream)
        tables.runs.add_seeds("m", (52, 53, 54), stream=stream)
    tables.of_runs()
    assert tables.rows("comparisons", "verdict") == [["cannot tell"]] * 2 and tables.frame("comparisons")["p"][0] < 0.05
    assert marks(tables, "by_stream", "OP") == {"baseline": "tie", "m": "best"}


def test_streams_orders_and_tasks_are_columns(tables):
    for order, final in ((1, [10, 20, 30]), (2, [22, 36, 14])):  # a, b, c, and then b, c, a
        tables.runs.add("m", [[90, None, None], [90, 90, None], final], order)
    tables.runs.add("m", 70, tasks="xy", stream="t")
    output = tables.of_runs()
    assert "s s t t\nMethod OP BWT OP BWT" in output and "m 22.00 ± 2.83 -68.00 ± 9.90 70.00 -20.00" in output
    assert "Method Order 1 Order 2 Mean Order 1 Mean" in output and "m 20.00 24.00 22.00 ± 2.83 70.00 70.00" in output
    assert tables.rows("by_task-s", "column", "mean") == [["a", 12], ["b", 21], ["c", 33], ["OP", 22]]
    assert " & s & s & t & t \\\\\nMethod & OP & BWT & OP & BWT" in tables.text("by_stream.tex")
    assert "| Method | s OP | s BWT | t OP | t BWT |" in tables.text("by_stream.md")


@pytest.mark.parametrize(("seed", "unit"), [(0, "pair"), (2, "order")])
def test_whichever_runs_are_missing_table_1_has_the_two_means_of_each_comparison(tables, seed, unit):
    random = np.random.default_rng(seed)
    for method in ("baseline", "x", "y", "z"):
        for order, run_seed in np.argwhere(random.random((3, 3)) < 0.7).tolist():
            tables.runs.add(method, random.uniform(20, 80), order + 1, run_seed)
    tables.of_runs("--unit", unit)
    table1 = tables.frame("table1")
    table1["method"] = table1["method"].str.split(" ").str[0]
    blocks = table1.pivot_table("op", "block", "method")
    for method, difference in tables.rows("comparisons", "method", "difference"):
        assert np.isclose(blocks[method] - blocks["baseline"], difference).any()


def test_unequal_seeds_get_a_heading_with_the_shared_runs(tables):
    tables.runs.add_seeds("baseline", [50, 52, 60])
    tables.runs.add_seeds("m", [53, 54])
    output = tables.of_runs()
    block = output.split("s, on order 1 with seeds 1, 2:\n")[1].split("s, on order")[0].split("A cell")[0]
    assert "baseline (2 of its 3 runs) 51.00" in block and "m 53.50" in block and "54.00" not in block
    assert "m cannot tell +2.50" in output and output.count("Missing") == 1


def test_cannot_tell_comes_with_what_could_have_been_shown(tables):
    tables.runs.add_seeds("baseline", [50] * 4)
    tables.runs.add_seeds("m", [53, 49, 49, 49])  # the differences have a mean of 0 and a standard deviation of 2
    assert "s m cannot tell +0.00 [-3.18, +3.18] 1.000 0.196 4 4.3 30 " in tables.of_runs()
    tables.runs.add_seeds("other", [70, 71, 72, 73])
    assert "s other better +21.50 [+19.45, +23.55] <0.001 1.000 4 – – " in tables.of_runs()
    row = tables.frame("comparisons").iloc[0]
    assert row["more_pairs"] > row["more_pairs_uncorrected"] == 30 and row["detectable"] > row["detectable_uncorrected"]


def add_with_predictions(tables, method, seed, final):
    """Two tasks with the same scores of examples, all of which were right just after the first task."""
    scores = [[100, 0], [np.mean(final)] * 2]
    folder = tables.runs.add(method, scores, seed=seed, tasks="ab", examples=len(final), zero_shot=[0, 0])
    untrained = [(-1, task, [0] * 4) for task in range(2)]
    for stage, task, values in (*untrained, (0, 0, [100] * 4), (0, 1, [0] * 4), (1, 0, final), (1, 1, final)):
        lines = [json.dumps({"id": at, "output": "", "references": ["a"], "score": v}) for at, v in enumerate(values)]
        write(folder.predictions_path(stage, task, "ab"[task]), "\n".join(lines))
    return folder


@pytest.mark.parametrize(
    ("finals", "measure", "examples", "seeds"),
    [
        # Both seeds get the same examples right. Each task's half has a variance of 50² / 3, over 4 examples.
        (([100, 100, 0, 0], [100, 100, 0, 0]), "op", 2 * 2500 / 3 / 4, 0),
        (([100, 100, 0, 0], [100, 100, 0, 0]), "bwt", 10_000 / 3 / 4, 0),
        # All examples agree, and the seeds' differences of 20 and 40 have a variance of 200.
        (([20] * 4, [40] * 4), "op", 0, 200 / 2),
        (([20] * 4, [40] * 4), "fwt", 0, 0),
    ],
)
def test_a_differences_variance_is_split_from_the_predictions(tables, finals, measure, examples, seeds):
    for seed, final in enumerate(finals):
        add_with_predictions(tables, "baseline", seed, [0] * 4)
        add_with_predictions(tables, "m", seed, final)
    tables.of_runs("--measure", measure)
    assert tables.rows("variance", "variance_examples", "variance_seeds") == [pytest.approx([examples, seeds])]


def test_predictions_that_do_not_give_the_score_are_not_split(tables):
    folders = [add_with_predictions(tables, name, seed, [20] * 4) for name in ("baseline", "m") for seed in (1, 2)]
    assert "No variance for m" in tables.of_runs("--metric", "exact_match")
    [group] = tables.runs.groups()
    tests = compare(group.runs, [("s", "m", "baseline")], Question(None, "op", 1, "pair"))
    for content in ('{"score": 20}\n' * 3, '{"score": 21}\n' * 4, '{"score": "high"}\n' * 4, "{}\n" * 4, "{", ""):
        write(folders[3].predictions_path(1, 0, "a"), content)
        assert not list(variances(group, tests)) and "No variance for m" in group.problems.pop()
    shutil.rmtree(folders[3].path / "predictions")  # as in an export
    [group] = tables.runs.groups()
    assert not list(variances(group, tests)) and not group.problems
