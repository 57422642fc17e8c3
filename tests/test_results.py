"""The runs in analysis/results, and the docs that quote them."""

import pandas as pd
import pytest
from helpers import ROOT, Finished, plan

from cl_sweep.cli import main
from cl_sweep.report.studies import read_studies
from cl_sweep.store.folder import find_runs

RESULTS = ROOT / "analysis" / "results"
UNIFORM = "Uniform, matched to Replay baseline"


def table_rows(path, start):
    return {line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith(start)}


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    out = tmp_path_factory.mktemp("rebuilt")
    assert main(["tables", str(RESULTS), "--out", str(out)]) == 0
    return out


def test_every_stored_run_is_read(rebuilt):
    named = set()
    for study, (paths, _) in read_studies(RESULTS).items():
        folders = {run.path for path in paths for run in find_runs(path)}
        tables = [pd.read_csv(scores) for scores in (rebuilt / study).rglob("scores.csv")]
        assert sum(table.groupby(["stream", "method", "order", "seed"]).ngroups for table in tables) == len(folders) > 0
        named |= folders
    assert named == {path.parent for path in RESULTS.glob("*/*/result.json")}


def test_the_docs_show_what_predicts_forgetting(rebuilt):
    later = pd.read_csv(rebuilt / "forecast" / "foretelling.csv").query("outcome.str.startswith('later')")
    best = later.query("signal != 'step count'")["gain"].max()
    assert f"the best gained an R² of {best:.2f}" in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")


def test_the_readme_shows_table_1_as_the_runs_give_it(rebuilt):
    grid = pd.read_csv(rebuilt / "table1" / "lambda_grid.csv").query("stream == 'standard_cl'").set_index("method")
    for method in ("Replay baseline", "KL λ=2", "Combined gate"):
        ours, theirs = grid.loc[method], grid.loc[f"{method} (published)"]
        assert table_rows(ROOT / "README.md", f"| {method} | {ours.op:.1f} | {theirs.op:.1f} | {ours.passes:g} |")


def test_the_lab_studies_are_whole(rebuilt):
    assert list(pd.read_csv(rebuilt / "lab_timing" / "table1.csv")["runs"]) == [12] * 10
    halves = rebuilt.glob("lab_robustness/*/table1.csv")
    assert [list(pd.read_csv(table)["runs"]) for table in halves] == [[6, 6], [6, 6]]
    assert not list(rebuilt.glob("lab_*/**/problems.txt"))


@pytest.mark.parametrize(("study", "has_frozen_layers"), [("lab_timing", True), ("forecast", False)])
def test_seconds_that_may_hold_a_caches_filling_are_not_shown(rebuilt, study, has_frozen_layers):
    costs = (rebuilt / study / "costs.md").read_text(encoding="utf-8")
    assert "Training s" in costs
    assert pd.read_csv(rebuilt / study / "costs.csv")["train_seconds"].isna().all() == has_frozen_layers


def test_the_docs_show_rows_that_the_runs_give(rebuilt):
    rows = {row for table in rebuilt.rglob("*.md") for row in table_rows(table, "| standard_cl |")}
    shown = table_rows(ROOT / "docs" / "results.md", "| standard_cl |")
    assert shown and not shown - rows


@pytest.mark.parametrize(
    ("study", "method", "page", "words"),
    [
        ("lab_timing", UNIFORM, "README.md", "(95% interval {1:.1f} to {2:.1f})"),
        ("lab_timing", UNIFORM, "README.md", "by {0:.1f} points"),
        ("lab_timing", "Even drift, matched to Replay baseline", "README.md", "gains {0:.1f} points"),
        ("lab_robustness/2-*", UNIFORM, "README.md", "found:** {0:.1f} points ({1:+.1f} to {2:+.1f})"),
        ("lab_robustness/2-*", UNIFORM, "docs/results.md", "found:** {0:.1f} points ({1:+.1f} to {2:+.1f})"),
        ("forecast_timing", UNIFORM, "docs/results.md", "{0:+.2f} ({1:+.2f} to {2:+.2f})"),
        ("lab_timing", "KL λ=2", "docs/results.md", "| {0:+.2f} | {1:+.2f} to {2:+.2f} |"),
        ("forecast", "Forecast, matched to Replay baseline", "docs/results.md", "interval of {1:+.2f} to {2:+.2f}"),
    ],
)
def test_the_docs_quote_differences_that_the_runs_give(rebuilt, study, method, page, words):
    [comparisons] = rebuilt.glob(f"{study}/comparisons.csv")
    row = pd.read_csv(comparisons).set_index("method").loc[method]
    assert words.format(row["difference"], row["low"], row["high"]) in (ROOT / page).read_text(encoding="utf-8")


def test_the_docs_rank_every_method_as_the_runs_do(rebuilt):
    scores, comparisons = (pd.read_csv(rebuilt / "lab_baselines" / name) for name in ("table1.csv", "comparisons.csv"))
    ranked = scores.merge(comparisons, on="method", how="left").sort_values("op", ascending=False)
    assert len(ranked) == 26 and set(ranked["runs"]) == {3}
    section = (ROOT / "docs" / "results.md").read_text(encoding="utf-8").partition("## The other methods")[2]
    shown = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| ")]
    for row, (method, _, *figures) in zip(ranked.itertuples(), shown[1:27], strict=True):
        interval, tokens = f"{row.low:+.1f} to {row.high:+.1f}", f"{1 + row.replayed_tokens_change:.2f}"
        measured = [f"{row.op:.1f}", f"{row.bwt:.1f}", f"{row.difference:+.1f}", interval, tokens]
        assert [method, *figures] == [row.method, *("" if "nan" in cell else cell for cell in measured)]


def test_the_docs_show_the_clock_checks_counts():
    results = [Finished(path.parent).result for path in RESULTS.glob("clock_check/*/result.json")]
    rows = table_rows(ROOT / "docs" / "results.md", ("| `standard_cl` |", "| `long_seq` |", "| `superni` |"))
    measured = {
        (f"`{result['stream']}`", str(result["replay_passes"]), f"{alpha:.2f}" if alpha else "")
        for result in results
        for alpha in [result["schedule"].get("alpha")]
    }
    shown = {tuple(cell.strip() for cell in row.split("|")[1:6:2]) for row in rows}
    assert len(shown) == 7 and shown <= measured


def planned_training(experiment):
    """Of each run, all that its tuning could have changed."""
    one_block = "stream=standard_cl", "recipe=lab", "order=1", "seed=1"
    return [training_of(run.identity) for run in plan(experiment, *one_block, config_dirs=[ROOT / "analysis" / "conf"])]


def training_of(identity):
    return identity["method"], identity["train"]["lr"]


def test_lab_baselines_runs_each_methods_winner_of_three():
    stored = [Finished(path.parent).result for path in RESULTS.glob("lab_tuning/*/result.json")]
    grid = planned_training("experiment=lab_tuning")
    by_place = {grid.index(training_of(result["identity"])): result for result in stored}
    assert sorted(by_place) == list(range(len(grid)))
    contests = {}
    for place in range(26 * 3):  # the later runs are beyond the budget
        contests.setdefault(by_place[place]["label"].partition(" 0.")[0], []).append(by_place[place])
    assert {len(results) for results in contests.values()} == {3}
    winners = [max(results, key=lambda result: round(result["op"], 9)) for results in contests.values()]
    chosen = planned_training("experiment=lab_baselines")
    assert len(chosen) == len(winners) and all(training_of(result["identity"]) in chosen for result in winners)
