"""Tables from runs that also evaluate the untrained model, tasks yet to come, and held-out tasks."""

import pytest
from helpers import refusal
from made_up import Tables

import cl_sweep

WHOLE = {"scores": [[60, 35, 99], [80, 70, 38], [50, 65, 90]], "zero_shot": [20, 30, 40]}
LOWER = [[60, None, None], [80, 70, None], [50, 65, 90]]


@pytest.fixture
def tables(tmp_path, capsys):
    return Tables(tmp_path, capsys)


def held_out(checksum="1", **scores):
    identity = [{"name": task, "checksums": {"dev": checksum}} for task in scores]
    return {"held_out_scores": scores, "settings": {"held_out": identity}}


def test_the_worked_example_names_each_definition(tables):
    tables.runs.add("m", **WHOLE)
    output = tables.of_runs()
    assert "Untrained FWT, zero-shot FWT, raw Runs" in output and "s m 30.00 1.50 36.50 1" in output
    assert "s m 68.33 -7.50 73.33" in output and "s m 73.33 17.50 67.78" in output  # as without the upper half
    # Another order of the reference serves: b, c, a.
    tables.runs.add("per_task", [[72, None, None], [72, 85, None], [72, 85, 60]], order=2)
    output = tables.of_runs()
    assert "FWT, raw FWT, against per-task Runs" in output and "s m 30.00 1.50 36.50 1.00 1" in output


def test_per_task_transfer_needs_no_more_of_the_matrix_and_only_uses_the_same_seed(tables):
    tables.runs.add("m", LOWER)
    assert "Forward transfer" not in tables.of_runs()
    tables.runs.add("m", 10, seed=7)
    tables.runs.add("per_task", [[60, None, None], [60, 72, None], [60, 72, 85]])
    output = tables.of_runs()
    assert "s m (1 of its 2 runs) 1.00 1" in output and "s m – 2" in output and "FWT, zero-shot" not in output
    tables.runs.add("per_task", 50, settings={"method.rank": 2})
    assert "No forward transfer against per-task for m" in tables.of_runs()


def test_of_several_per_task_rows_each_method_meets_the_one_that_was_trained_as_it_was(tables):
    for name, learned, lr in [("per_task", 60, 1), ("per_task", 70, 2), ("a", 75, 1), ("b", 75, 2), ("c", 75, 3)]:
        tables.runs.add(
            name, [[learned if task <= at else None for task in range(3)] for at in range(3)], settings={"train.lr": lr}
        )
    assert "No forward transfer against per-task for c on s" in tables.of_runs()
    assert tables.rows("transfer", "method", "fwt_per_task")[:2] == [["a", 15], ["b", 5]]


def test_forward_transfer_can_be_compared_and_loaded(tables, capsys):
    tables.runs.add("baseline", LOWER, seed=9)
    assert "eval.matrix=all" in refusal(capsys, ["tables", tables.runs.root, "--measure", "fwt"])
    assert "fwt" not in cl_sweep.load_results(tables.runs.root)
    tables.runs.add("baseline", **WHOLE, settings={"eval.matrix": "all"})
    tables.runs.add("m", [[60, 45, 0], *WHOLE["scores"][1:]], zero_shot=WHOLE["zero_shot"])
    output = tables.of_runs("--measure", "fwt")
    assert "FWT against baseline" in output and tables.rows("comparisons", "difference") == [[5]]
    assert "s baseline (1 of its 2 runs) 30.00 1.50 36.50 1" in output
    assert list(cl_sweep.load_results(tables.runs.root)["fwt"].fillna(0)) == [0, 1.5, 6.5]


def test_the_change_on_held_out_tasks_is_that_of_the_trace_paper(tables):
    before, after = (46.56, 26.08, 40.23, 23.47, 70.55, 76.22), (46.43, 3.49, 30.11, 33.23, 77.89, 76.50)
    scores = {task: [first, 0, 0, last] for task, first, last in zip("uvwxyz", before, after, strict=True)}
    tables.runs.add("m", 50, **held_out(**scores))
    assert " 44.61 -2.58 -0.13 -22.59 -10.12 9.76 7.34 0.28 1" in tables.of_runs()


def test_held_out_tasks_split_no_table_and_other_sets_are_not_averaged(tables):
    tables.runs.add("m", 50, seed=1, **held_out(x=[50, 0, 0, 40]))
    tables.runs.add("m", 50, seed=2, **held_out(x=[50, 0, 0, 30]))
    tables.runs.add("m", 50, seed=3, **held_out("edited", x=[50, 0, 0, 55]))
    tables.runs.add("m", 50, seed=4, **held_out(x=[50, 0, 0, 50], y=[10, 0, 0, 12]))
    tables.runs.add("m", 50, seed=5)
    assert "held out: x [x.dev=edited]" in tables.of_runs()
    assert tables.rows("table1", "runs") == [[5]]
    assert tables.rows("held_out", "change", "runs") == [[-15, 2], [5, 1], [1, 1]]


def test_copies_of_a_run_with_other_held_out_tasks_count_once_and_keep_their_scores(tables):
    tables.runs.add("m", **WHOLE)
    tables.runs.add("m", LOWER, **held_out(x=[50, 0, 0, 40]))
    tables.runs.add("m", LOWER, **held_out(y=[50, 0, 0, 55]))
    assert "Duplicate" not in tables.of_runs()
    assert tables.rows("table1", "runs") == [[1]] and tables.rows("transfer", "untrained") == [[30]]
    assert tables.rows("held_out", "held_out", "change") == [["x", -10], ["y", 5]]


def test_all_of_it_goes_out_and_comes_in_as_scores(tables):
    tables.runs.add("m", **WHOLE, **held_out(x=[50, 45, 42, 40]))
    tables.runs.add("joint", [[70, 80, 90]], zero_shot=[20, 30, 40], **held_out(x=[50, 49]))
    told = {"resources": {"told_the_task": True}}
    tables.runs.add("Per-task LoRA", LOWER, settings={"method.name": "per_task"}, label="Per-task LoRA", **told)
    tables.of_runs()
    names = ("scores.csv", "held_out.csv", "by_stream.csv", "by_task-s.csv")
    before, transfer = list(map(tables.text, names)), tables.rows("transfer", "method", "untrained")
    assert "s,m,1,42,(untrained),x (held out),50" in before[0] and transfer == [["joint", 30], ["m", 30]]
    assert "Left out" not in tables.csv(before[0])
    assert list(map(tables.text, names)) == before
    assert tables.rows("transfer", "fwt", "fwt_raw", "fwt_per_task")[-1] == [1.5, 36.5, 0]
