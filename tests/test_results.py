"""The runs in analysis/results."""

import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT

from cl_sweep.cli import main
from cl_sweep.report.exports import find_stored
from cl_sweep.report.studies import read_studies

RESULTS = ROOT / "analysis" / "results"


def test_every_stored_run_is_in_a_study():
    inputs = [it for inputs, _ in read_studies(RESULTS).values() for it in inputs]
    named = {run.path for it in inputs for run in (find_stored(it) if isinstance(it, Path) else [it])}
    assert named == {run.path for run in find_stored(RESULTS)} and len(named) > 300


def test_table_1_is_whole_and_replay_helps_in_every_order():
    runs = pd.DataFrame(run.read_result() for run in find_stored(RESULTS / "table1"))
    op = runs.pivot(index=["stream", "order"], columns="label", values="op")
    assert len(runs) == 47 and op.dropna(axis="columns").shape == (8, 4)
    assert op.idxmin(axis="columns").eq("No replay").all() and op["Combined gate"].lt(op["Replay baseline"]).all()


def test_the_timing_study_is_whole_and_gives_its_finding(tmp_path):
    assert main(["tables", str(RESULTS / "lab_timing"), "--margin", "1.5", "--out", str(tmp_path)]) == 0
    assert list(pd.read_csv(tmp_path / "table1.csv")["runs"]) == [12] * 10 and not (tmp_path / "problems.txt").exists()
    row = pd.read_csv(tmp_path / "controls.csv").set_index("method").loc["Uniform, matched to Replay baseline"]
    assert (row.difference, row.low, row.high) == pytest.approx((3.99, 2.42, 5.57), abs=0.005)
    # These runs have frozen layers, and their seconds may hold the filling of the cache.
    assert pd.read_csv(tmp_path / "costs.csv")["train_seconds"].isna().all()


def test_stored_traces_give_the_table_of_what_predicts_forgetting(tmp_path):
    assert main(["tables", str(RESULTS / "forecast"), "--out", str(tmp_path)]) == 0
    later = pd.read_csv(tmp_path / "foretelling.csv").query("outcome.str.startswith('later')")
    assert later["gain"].max() == pytest.approx(0.03, abs=0.005)
    assert pd.read_csv(tmp_path / "costs.csv")["train_seconds"].notna().all()


def test_lab_baselines_ran_each_methods_winner_of_the_tuning():
    tuning = [run.read_result() for run in find_stored(RESULTS / "lab_tuning")]
    chosen = [run.read_result() for run in find_stored(RESULTS / "lab_baselines")]
    beyond_the_budget = ("Mixed replay (EMA", 'memory_steps": 3')
    contests = {}
    for result in tuning:
        if not any(words in result["label"] + training_of(result) for words in beyond_the_budget):
            contests.setdefault(result["label"].partition(" 0.")[0], {})[training_of(result)] = round(result["op"], 9)
    assert [len(scores) for scores in contests.values()] == [3] * 26
    for result in chosen:
        scores = contests[result["label"].partition(" 0.")[0]]
        assert scores[training_of(result)] == max(scores.values())


def training_of(result):
    return json.dumps([result["identity"]["method"], result["identity"]["train"]["lr"]], sort_keys=True)


def test_each_newer_method_ran_in_three_orders_at_a_winning_rate_inside_its_grid():
    trials = [run.read_result() for run in find_stored(RESULTS / "newer_tuning")]
    finals = [run.read_result() for run in find_stored(RESULTS / "newer_methods")]
    assert len({(result["label"], result["order"]) for result in finals}) == 12 * 3
    for result in finals:
        scores = {it["identity"]["train"]["lr"]: it["op"] for it in trials if it["label"] == result["label"]}
        assert min(scores) < result["identity"]["train"]["lr"] == max(scores, key=scores.get) < max(scores)


def logged_scores_and_losses(method, tmp_path):
    assert main(["tables", str(RESULTS / "reproduce_olora"), "--out", str(tmp_path)]) == 0
    rows = pd.read_csv(tmp_path / "logged_runs.csv", index_col="measure")
    return [rows[(rows["method"] == method) & rows.index.str.startswith(kind)] for kind in ("score", "loss")]


def test_inclora_repeats_its_published_scores_and_losses(tmp_path):
    scores, losses = logged_scores_and_losses("IncLoRA", tmp_path)
    assert list(scores["ours"]) == [60.4, 61.5, 60.9, 19.2, 19.5, 78.5] and scores["published"].iloc[0] == 60.57
    assert list(scores["ours"]) == pytest.approx(list(scores["published"]), abs=3.1)
    errors = (losses["ours"] / losses["published"] - 1).abs()
    assert len(errors) == 18 and errors.lt(0.06).sum() == 14
    assert errors[errors > 0.11].to_dict() == pytest.approx({"loss on mnli, steps 1 to 10": 0.41}, abs=0.005)
    on_yelp = errors[losses.index.str.startswith("loss on yelp")]
    assert len(on_yelp) == 7 and on_yelp.max() <= 0.15


def test_olora_repeats_its_published_losses_and_all_scores_but_one(tmp_path):
    scores, losses = logged_scores_and_losses("O-LoRA", tmp_path)
    assert list(scores["ours"]) == [60.4, 62.3, 61.4, 60.9, 58.6, 66]
    gaps = scores["ours"] - scores["published"]
    assert gaps[gaps.abs() > 4].to_dict() == pytest.approx({"score on amazon after mnli": 5.15})
    errors = (losses["ours"] / losses["published"] - 1).abs()
    assert len(errors) == 23 and errors.max() < 0.11 and errors.lt(0.06).sum() == 20
