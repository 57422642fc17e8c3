"""Which runs share a table or a row, and which count once."""

import pandas as pd
import pytest
from helpers import refusal, write
from made_up import MadeUp, Tables

HEADER = "stream,method,order,seed,after_task,task,score\n"


@pytest.fixture
def tables(tmp_path, capsys):
    return Tables(tmp_path, capsys)


def two_tasks(method, seed=1, stream="s", first="a", order=1):
    cells = ((first, first, 90), ("b", first, 50 + seed), ("b", "b", 70))
    return "".join(f"{stream},{method},{order},{seed},{stage},{task},{score}\n" for stage, task, score in cells)


@pytest.fixture
def runs(tmp_path):
    return MadeUp(tmp_path / "runs")


def rows_of(group):
    return [(row.stream, row.label, row.all_runs) for row in group.rows]


@pytest.mark.parametrize(
    "key", ["model.fingerprint", "protocol_version", "train.limit", "train.a_later_key", "data.holdout", "eval.limit"]
)
def test_what_is_not_tunable_keeps_methods_apart(runs, key):
    runs.add("baseline", 50)
    runs.add("m", 60, settings={key: 7, "train.lr": 0.01})
    assert [len(group.runs) for group in runs.groups()] == [1, 1]


def test_other_splits_and_precisions_are_named_and_kept_apart(runs):
    runs.add("m", 50)
    runs.add("m", 50, settings={"eval.split": "holdout"})
    runs.add("m", 50, provenance={"precision": "bf16", "device": "CPU"})
    names = [group.name.removeprefix("model, recipe small, ") for group in runs.groups()]
    assert names == ["dev split, bf16", "dev split, fp32", "the holdout of train, fp32"]


def test_runs_of_several_devices_share_a_row_and_are_named_where_a_pair_mixes_them(runs):
    for method, devices in {"a": ["H100", "A100", "A100"], "b": ["H100", "A100", "V100"]}.items():
        for seed, device in enumerate(devices):
            runs.add(method, 50, seed=seed, provenance={"precision": "fp32", "device": device})
    [group] = runs.groups()
    assert group.problems[0].startswith("Several devices within s order 1 seed 2: 1 on A100, 1 on V100.")
    assert rows_of(group) == [("s", "a", 3), ("s", "b", 3)]


def test_other_method_settings_or_data_get_rows_of_their_own(runs):
    edited = [{"name": task, "checksums": {"dev": "edited"}} for task in "abc"]
    runs.add("m", 50, settings={"method.replay.closing": False})
    runs.add("m", 50, settings={"method.replay.closing": True})
    runs.add("m", 50, seed=1, settings={"method.replay.closing": False, "tasks": edited})
    assert rows_of(*runs.groups()) == [
        ("s", "m [replay.closing=false]", 1),
        ("s", "m [replay.closing=true]", 1),
        ("s (version 2)", "m [replay.closing=false]", 1),
    ]


def test_a_renamed_stream_stays_one_stream(runs):
    tasks = [{"name": task, "checksums": {"dev": task}} for task in "abc"]
    for method, stream in (("a", "before"), ("b", "after")):
        runs.add(method, 50, stream=stream, settings={"tasks": tasks})
    [group] = runs.groups()
    assert rows_of(group) == [("before", "a", 1), ("before", "b", 1)] and "Joined: after" in group.problems[0]


def test_a_run_that_two_studies_number_differently_counts_once(runs):
    for orders in (("abc", "cba"), ("cba", "abc")):
        for order, tasks in enumerate(orders, 1):
            runs.add("m", 50 if tasks == "abc" else 60, order, tasks=tasks)
    [group] = runs.groups()
    assert group.runs[["order", "op"]].to_numpy().tolist() == [["1", 50], ["2", 60]]
    assert [line.partition(":")[0] for line in group.problems] == ["Joined"] * 2 + ["Duplicate"] * 2


def test_copies_of_a_method_with_two_labels_take_the_newer_one(runs):
    runs.add("m", 50, seed=1, label="Old")
    runs.add("m", 52, seed=2, label="Older").relabel("New")
    [group] = runs.groups()
    assert rows_of(group) == [("s", "New", 2)] and "Joined: Old; New are one method" in group.problems[0]


def test_an_order_is_its_tasks_when_runs_are_paired_and_orders_counted(tables):
    tables.runs.add_seeds("baseline", (50, 52), order=1, tasks="abc")
    tables.runs.add("m", 53, order=3, seed=1, tasks="abc")
    tables.runs.add("m", 55, order=2, seed=2, tasks="abc")
    tables.runs.add("other", 55, order=1, seed=1, tasks="cba")  # its number is not taken from it
    tables.of_runs()
    assert tables.rows("comparisons", "method", "pairs", "difference")[0] == ["m", 2, 3]
    assert set(map(tuple, tables.rows("table1", "stream", "orders"))) == {("s", 1)}


def test_merged_files_that_number_one_order_differently_are_pointed_out(tables, tmp_path):
    paths = [write(tmp_path / f"{order}.csv", HEADER + two_tasks("m", order=order)) for order in (1, 2)]
    assert "it counts twice" in tables(*paths, "--merge")


def test_methods_tuned_to_their_own_settings_share_a_table(tables):
    tables.runs.add_seeds("baseline", (50, 51, 52), settings={"method.memory.fraction": 0.02})
    tables.runs.add_seeds("m", (60, 62, 63), settings={"train.lr": 0.01, "method.memory.fraction": 0.05})
    tables.runs.add_seeds("plain", (40, 42, 43), settings={"lora.r": 16})
    output = tables.of_runs()
    assert output.count("==\n") == 1 and "Stream Method train.lr lora.r memory.fraction OP" in output
    assert "s m 0.01 8 0.05 61.67" in output and "plain 0.001 16 – 41.67" in output and "s m better +10.67" in output
    assert tables.rows("table1", "train.lr") == [[0.001], [0.01], [0.001]]


def test_a_key_that_an_identity_leaves_out_at_its_default_has_its_column_too(tables):
    tables.runs.add("baseline", 50)
    tables.runs.add("m", 60, settings={"lora.layers": 6, "train.epochs": {"b": 1, "a": 5}})
    output = tables.of_runs()
    assert "s baseline 2 null 50.00" in output and 's m {"a": 5, "b": 1} 6 60.00' in output


def test_an_earlier_winner_gets_a_row_of_its_own_and_a_second_baseline_needs_a_choice(tables):
    for method, lr, op in (("baseline", 1, 50), ("m", 2, 55), ("m", 3, 60)):
        tables.runs.add(method, op, settings={"train.lr": lr})
    tables.of_runs()
    assert tables.rows("comparisons", "method", "difference") == [["m [train.lr=2]", 5], ["m [train.lr=3]", 10]]
    tables.runs.add("baseline", 58, settings={"train.lr": 4})
    assert "No comparison for m [train.lr=2]; m [train.lr=3]" in tables.of_runs()
    assert "m [train.lr=3] cannot tell +2.00" in tables.of_runs("--baseline", "baseline [train.lr=4]")


def test_a_method_may_be_tuned_for_each_stream(tables):
    for stream, lr in (("s", 0.01), ("t", 0.1)):
        tables.runs.add("baseline", 50, stream=stream)
        tables.runs.add("m", 60, stream=stream, settings={"train.lr": lr})
    assert "m * 60.00 * -30.00 * 60.00" in tables.of_runs()
    assert tables.rows("table1", "stream", "method", "train.lr")[1::2] == [["s", "m", 0.01], ["t", "m", 0.1]]


def test_a_sweep_over_the_learning_rate_has_tables_for_each_value(tables):
    for lr in (0.1, 0.2):
        tables.runs.add("baseline", 50, settings={"train.lr": lr})
        tables.runs.add("m", 50 + 10 * lr, settings={"train.lr": lr})
    assert "fp32 [train.lr=0.2] ==" in tables.of_runs()
    assert [pd.read_csv(path)["difference"][0] for path in sorted(tables.out.glob("*/comparisons.csv"))] == [1, 2]


def test_a_long_sweep_has_one_table_and_each_row_meets_its_own_baseline(tables):
    for step in range(1, 14):
        tables.runs.add("baseline", 2 * step, settings={"train.lr": step})
        tables.runs.add("m", 3 * step, settings={"train.lr": step})
    assert "OP against baseline with the same training settings" in tables.of_runs()
    assert dict(tables.rows("comparisons", "method", "difference")) == {f"m [train.lr={n}]": n for n in range(1, 14)}
    assert set(tables.frame("table1")["runs"]) == {1}


def test_a_namesake_of_a_swept_method_shows_its_own_training(tables):
    for strength, lr in ((1, 1), (1, 2), (5, 3)):
        tables.runs.add("m", 50, settings={"method.algorithm.strength": strength, "train.lr": lr})
    [group] = tables.runs.groups()
    assert [row.label for row in group.rows] == [
        "m [strength=1, train.lr=1]",
        "m [strength=1, train.lr=2]",
        "m [strength=5, train.lr=3]",
    ]


@pytest.mark.parametrize("options", [(), ("--baseline", "Replay baseline")])
def test_a_swept_baseline_is_found_by_its_label_and_not_taken_for_its_variant(tables, options):
    for lr in (1, 2):
        tables.runs.add("baseline", 10 * lr, settings={"train.lr": lr}, label="Replay baseline")
    tables.runs.add("m", 50, settings={"train.lr": 1})
    tables.runs.add("baseline", 50, settings={"train.lr": 2, "method.speed": 2}, label="Replay baseline (speed 2)")
    tables.of_runs(*options)
    assert tables.rows("comparisons", "method", "difference") == [["Replay baseline (speed 2)", 30], ["m", 40]]


def test_a_control_is_not_compared_with_a_reference_that_was_trained_otherwise(tables):
    tables.runs.add("reference", 50)
    tables.runs.add("control", 50, settings={"method.match": {"name": "reference"}, "train.lr": 1})
    assert "Timing or amount" not in tables.of_runs()


def test_labels_that_differ_only_in_case_can_be_read_back(tables):
    tables.runs.add("a", 50, label="Mine")
    tables.runs.add("b", 60, label="mine")
    tables.of_runs()
    tables.csv(tables.text("scores.csv"))
    assert tables.rows("table1", "method", "op") == [["Mine [name=a]", 50], ["mine [name=b]", 60]]


def test_a_baseline_in_a_scores_file_is_found_in_any_case(tables):
    text = HEADER + two_tasks("REPLAY  BASELINE") + two_tasks("Mine") + two_tasks("kl Lambda=2")
    assert "The λ grid" in tables.csv(text) and len(tables.frame("comparisons")) == 2
    assert "OP against Mine" in tables.csv(text, "--baseline", "MINE")


def test_merged_files_share_their_spellings_and_setting_columns(tables, tmp_path):
    first = "".join(f"Qwen,dev,{row}" for row in two_tasks("Gate", 1, "Long_Seq").splitlines(keepends=True))
    second = "".join(f"DEV,qwen,{row}" for row in two_tasks("gate", 2, "long_seq", "A").splitlines(keepends=True))
    paths = (
        write(tmp_path / "1.csv", f"model,split,{HEADER}{first}"),
        write(tmp_path / "2.csv", f"split,model,{HEADER}{second}"),
    )
    assert "published: drift-clock study" in tables(*paths, "--merge", "--published")
    assert tables.rows("table1", "stream", "method", "runs")[0] == ["Long_Seq", "Gate", 2]


def test_a_name_is_not_respelled_after_one_of_another_kind(tables):
    tables.csv(
        HEADER + two_tasks("first", first="news") + two_tasks("NEWS", first="news") + two_tasks("S", first="news")
    )
    assert set(tables.frame("table1")["method"]) == {"first", "NEWS", "S"}


def test_every_warning_is_shown_once_with_the_number_of_its_runs(tables):
    tables.runs.add_seeds("m", (50, 51), warnings=["Labels leak.", "Inputs were cut."])
    tables.runs.add("m", 50, seed=1, warnings=["Labels leak.", "Inputs were cut."])  # a copy
    lonely = tables.runs.add("other", 50, warnings=["It never replayed.", "Labels leak."])
    warnings = [line for line in tables.of_runs().splitlines() if line.startswith("Warning")]
    assert warnings == [
        "Warning from 3 runs: Labels leak.",
        "Warning from 2 runs of 3 (m): Inputs were cut.",
        f"Warning from 1 run of 3 ({lonely.path.name}): It never replayed.",
    ]
    assert set(warnings) <= set(tables.text("problems.txt").splitlines())


@pytest.mark.parametrize("has_outputs", [False, True])
def test_with_no_runs_yet_the_stored_studies_are_pointed_to(tmp_path, monkeypatch, capsys, has_outputs):
    monkeypatch.chdir(tmp_path)
    if has_outputs:
        (tmp_path / "outputs").mkdir()
    assert "analysis/results" in refusal(capsys, ["tables"])


def test_a_trial_on_a_few_tasks_does_not_take_the_streams_name(runs):
    runs.add("baseline", 90, tasks="ab")
    runs.add_seeds("baseline", [60, 61])
    assert rows_of(runs.groups()[0]) == [("s", "baseline", 2), ("s (version 2)", "baseline", 1)]


def test_joint_training_in_a_scores_file_may_list_its_tasks_in_any_sequence(tables):
    joint = "s,joint,1,1,all,b,80\ns,joint,1,1,all,a,40\n"
    assert "Kept apart" not in tables.csv(HEADER + joint + two_tasks("ours"))
    cells = tables.frame("by_task-s").query("method == 'joint'")
    assert dict(zip(cells["column"], cells["mean"], strict=True)) == {"a": 40, "b": 80, "OP": 60}


def test_a_shorter_stream_of_another_model_is_no_run_that_stopped_early(tables):
    short, long = "s,ours,1,1,a,a,90,big\n", two_tasks("ours").replace("\n", ",small\n")
    assert "Left out" not in tables.csv(HEADER.replace("\n", ",model\n") + short + long)


def test_only_the_metric_of_a_trained_task_keeps_runs_apart(runs):
    def add(method, task, code):
        data = {name: {"metric": "my.f" if name == task else "rouge_l", "labels": []} for name in "abcg"}
        runs.add(method, 50, settings={"metrics": {"my.f": code}}, data=data, held_out_scores={"g": [5, 4, 3, 2]})

    runs.add("baseline", 50)
    add("one", "g", "1")
    add("other", "g", "2")
    add("apart", "a", "1")
    apart, together = sorted(runs.groups(), key=lambda group: len(group.runs))
    assert list(apart.runs["label"]) == ["apart"] and together.runs["held_out_checksums"].nunique() == 3


def test_every_table_of_means_sets_methods_side_by_side_on_the_runs_that_they_share(tables):
    for method, order, op in (("baseline", 1, 80), ("baseline", 2, 20), ("ours", 1, 70)):
        cost = {kind: {"tokens": op, "seconds": 1} for kind in ("train", "replay", "probe")}
        resources = {"examples_kept": op, "trainable_weights": 1}
        tables.runs.add(method, op, order=order, cost=cost, resources=resources)
    tables.of_runs()
    for name, column, expected in (
        ("learning", "forgetting", [10, 20]),
        ("costs", "train_tokens", [80, 70]),
        ("resources", "examples_kept", [80, 70]),
    ):
        assert list(tables.frame(name).query("runs == 1")[column]) == expected


def test_a_held_out_perplexity_is_shown_whichever_copy_of_a_run_has_it(tables):
    tables.runs.add("baseline", 50, zero_shot=[5, 5, 5], settings={"eval.matrix": "all"})
    tables.runs.add("baseline", 50, held_out_scores={"g": [5, 4, 4, 2.5]}, perplexity={"g": [20, 25, 25, 40]})
    tables.of_runs()
    assert tables.rows("perplexity", "perplexity on g") == [[40]]
