"""Paired comparisons: each method against a baseline, each control against its reference, and each against the best."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.json

from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import text_score
from cl_sweep.report.clock_study import BASELINE, BASELINE_LABEL
from cl_sweep.report.grouping import Group
from cl_sweep.report.runs import ROW, Pair, folded, listed, records
from cl_sweep.report.statistics import LEVEL, PairedTest, holm, paired_test, split_variance, verdict

TRIAL = ["order", "seed"]
# Arrow reads the predictions, since a sweep has millions of them.
NUMBERS = pyarrow.schema(dict.fromkeys(("score", "loss", "tokens"), "float64"))
ONLY_SCORES = pyarrow.json.ParseOptions(NUMBERS, unexpected_field_behavior="ignore")


@dataclass(frozen=True)
class Question:
    baseline: str | None  # None: the replay baseline, if it is there
    measure: str
    margin: float
    unit: str  # of replication: a "pair" of runs, or all pairs of an "order"


def baseline_rows(group: Group, wanted: str | None) -> list[Any]:
    """The rows that a label, or else a method's name, stands for. Its case counts only where that tells rows apart."""
    label, name = (wanted, wanted) if wanted else (BASELINE_LABEL, BASELINE)
    return (
        [row for row in group.rows if row.label == label]
        or [row for row in group.rows if row.label.startswith(f"{label} [")]  # with the settings of a sweep
        or [row for row in group.rows if row.method == name]
        or [row for row in group.rows if folded(row.label) == folded(label) or folded(row.method) == folded(name)]
    )


def baseline_pairs(group: Group, wanted: str | None) -> list[Pair]:
    baselines = baseline_rows(group, wanted)
    choices = listed(f"'{row.label}'" for row in baselines)
    if len({row.method_settings for row in baselines}) > 1:
        if wanted:
            raise UserError(f"--baseline {wanted} could be any of {choices}. Give one of these.")
        group.problems.append(f"No comparison: choose the baseline with --baseline from {choices}.")
        return []
    # In a sweep over training settings, each row meets the baseline that was trained as it was.
    is_swept, pairs, alone = len({row.label for row in baselines}) > 1, [], []
    for row in group.rows:
        on_stream = [other for other in baselines if other.stream == row.stream]
        fitting = [other for other in on_stream if other.training == row.training or not is_swept]
        pairs += [(row.stream, row.label, other.label) for other in fitting if other.label != row.label]
        alone += [row.label] if on_stream and not fitting else []
    if alone:
        group.problems.append(f"No comparison for {listed(alone, '; ')}: choose a --baseline from {choices}.")
    return pairs


def control_pairs(group: Group) -> list[Pair]:
    """A control's passes are those of the reference that was trained as the control was."""
    labels = {(row.stream, row.training, row.method_settings): row.label for row in group.rows}
    found = [(row, labels.get((row.stream, row.training, row.reference))) for row in group.rows]
    return [(row.stream, row.label, reference) for row, reference in found if reference]


def _units(differences: Any, unit: str) -> tuple[Any, list[float]]:
    """With their weights: each order counts equally however many seeds it has, as in the tables of means."""
    units = differences.groupby("order").mean() if unit == "order" else differences
    orders = list(units.index.get_level_values("order"))
    units_in = Counter(orders)
    return units, [1 / (len(units_in) * units_in[order]) for order in orders]


def _test(differences: pd.Series, unit: str, margin: float) -> PairedTest:
    units, weights = _units(differences, unit)
    return paired_test(list(units), margin, weights)


def compare(runs: pd.DataFrame, pairs: Sequence[Pair], question: Question) -> pd.DataFrame:
    """A row for each pair. Its p values are corrected over them all."""
    scores, tokens = (runs.pivot(index=TRIAL, columns=ROW, values=key) for key in (question.measure, "replay_tokens"))
    asked = {"measure": question.measure, "unit": question.unit, "margin": question.margin}
    rows, tests = [], []
    for stream, label, against in pairs:
        differences = (scores[stream, label] - scores[stream, against]).dropna()
        tests.append(_test(differences, question.unit, question.margin))
        ours, theirs = (tokens[stream, name][differences.index].sum(min_count=1) for name in (label, against))
        change = ours / theirs - 1 if theirs else math.inf if ours else 0.0
        row = {"stream": stream, "method": label, "against": against, "paired_runs": len(differences)}
        rows.append(row | asked | asdict(tests[-1]) | {"replayed_tokens_change": change})
    p, p_equivalent = holm([test.p for test in tests]), holm([test.p_equivalent for test in tests])
    level = LEVEL / max(1, sum(not math.isnan(test.p) for test in tests))  # that the smallest p value has to pass
    for row, test, *corrected in zip(rows, tests, p, p_equivalent, strict=True):
        row["p_holm"], row["p_equivalent_holm"] = corrected
        row |= {"verdict": verdict(test.difference, *corrected), "level": level}
        for suffix, at_level in (("", level), ("_uncorrected", LEVEL)):
            row[f"detectable{suffix}"] = test.detectable(at_level)
            row[f"more_pairs{suffix}"] = test.more_pairs(question.margin, at_level)
    return pd.DataFrame(rows)


def rank(runs: pd.DataFrame, means: pd.DataFrame, margin: float, tested: Sequence[Any]) -> pd.Series:
    """Marks the "best" of the `means` in each column of a table, and each "tie" that cannot be told apart from it.

    Where one of the `tested` comparisons has the same runs, its p value holds here too.
    """
    column = ["stream", "block", "place"]
    of_column, marks = runs.groupby(column)[[*TRIAL, "label", "value"]], pd.Series("", means.index)
    known = {(it.stream, it.measure, it.paired_runs, *sorted([it.method, it.against])): it.p_holm for it in tested}
    for key, ranked in means[(means["advantage"] == "") & means["value"].notna()].groupby(column):
        best, *others = sorted(records(ranked), key=lambda row: -row.value)
        values = of_column.get_group(key).pivot(index=TRIAL, columns="label", values="value")
        differences = [values[row.label] - values[best.label] for row in others]
        for row, p in zip(others, holm([_test(own, best.unit, margin).p for own in differences]), strict=True):
            is_lower = known.get((row.stream, row.measure, row.runs, *sorted([row.label, best.label])), p) < LEVEL
            marks[best.Index] = "best"
            marks[row.Index] = "best" if f"{row.value:z.2f}" == f"{best.value:z.2f}" else "" if is_lower else "tie"
    return marks


def variances(group: Group, tests: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """For each comparison that has two units, and the predictions of all its runs."""
    for test in records(tests) if group.runs["has_predictions"].any() else ():
        runs = group.runs[group.runs["stream"] == test.stream].dropna(subset=test.measure).set_index(TRIAL)
        ours, theirs = runs[runs["label"] == test.method].align(runs[runs["label"] == test.against], "inner", axis=0)
        if test.pairs < 2 or not (ours["has_predictions"].all() and theirs["has_predictions"].all()):
            continue
        tables = []
        try:
            for task in ours["tasks"].iloc[0]:
                shares = np.array([[_shares(run, task, test.measure) for run in records(it)] for it in (ours, theirs)])
                units, weights = _units(pd.DataFrame(shares[0] - shares[1], ours.index), test.unit)
                tables.append(units.to_numpy())
        except (OSError, ValueError):
            group.problems.append(f"No variance for {test.method}: predictions are damaged, or by another metric.")
            continue
        if all(table.shape[1] > 1 for table in tables):
            row = {key: getattr(test, key) for key in ("stream", "method", "against", "measure", "difference", "pairs")}
            yield row | dict(zip(["variance_examples", "variance_seeds"], split_variance(tables, weights), strict=True))


def _shares(run: Any, task: str, measure: str) -> np.ndarray:
    """What each example of a task adds to the run's measure, so that the tasks' means add up to it."""
    at, last = run.tasks.index(task), len(run.stages) - 1

    def scores(stage: int) -> np.ndarray:
        found = pyarrow.json.read_json(run.folder.predictions_path(stage, at, task), parse_options=ONLY_SCORES)
        each, loss, tokens = (found[name].to_numpy() for name in NUMBERS.names)
        if not np.isnan(loss).any():  # 100 / perplexity is no mean of rows, so each gets its part to first order
            each = text_score(loss, tokens) * (1 - (loss - np.average(loss, weights=tokens)) * tokens / tokens.mean())
        if not math.isclose(each.mean(), run.scores[stage + 1, at], abs_tol=1e-6):
            raise ValueError("the predictions do not give the score")
        return each

    if measure == "op":
        return scores(last) / len(run.tasks)
    if measure == "bwt":
        return (scores(last) - scores(at)) / last
    # The untrained model's scores are the same for both methods, and drop out. The first task has no part in FWT.
    return scores(at - 1) / last if at else 0 * scores(last)
