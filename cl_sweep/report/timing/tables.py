"""The λ grid, and how well each signal in the traces of method=forecast predicts forgetting."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_sweep.report.clock_study import BASELINE, GATE, has_fixed_cue
from cl_sweep.report.grouping import Group
from cl_sweep.report.render import NO_VALUE, Table, count, number, with_spread
from cl_sweep.report.runs import ROW, Pair, in_blocks, listed, means, records
from cl_sweep.report.tables import PUBLISHED_NOTE, SPREAD_NOTE, of_means, published_rows


class Outcome(NamedTuple):
    target: str  # the kind of true value that each reading up to its end must supply
    measure: str
    sign: int
    skipped: int  # intervals between the signal's reading and the outcome's start


OUTCOMES = {
    "later loss rise": Outcome("forgetting", "probe_loss", 1, skipped=1),
    "later score fall": Outcome("forgetting", "probe_score", -1, skipped=1),
    "next loss rise*": Outcome("forgetting", "probe_loss", 1, skipped=0),
    "loss recovered*": Outcome("recovery", "probe_loss", -1, skipped=0),
}
CUES = ("l2", "kl", "perf", "loss_change", "loss_rise", "entropy")
STEP_COUNT = "step count"
MIN_READINGS = 20


def lambda_grid(group: Group, compared: Sequence[Pair], published: bool) -> Iterator[Table]:
    runs = group.runs
    schedule = runs["schedule"].where(runs["is_combined"], runs["method"])
    has_cue = runs["summary"].map(has_fixed_cue) | (schedule == GATE)
    if not has_cue.any():
        return
    runs = runs[has_cue | (schedule == BASELINE)]
    summaries = pd.DataFrame(map(_cue_columns, runs["summary"]), index=runs.index)
    moved = list(summaries.columns[3:])
    blocks = in_blocks(runs.assign(**summaries), compared)
    rows = means(blocks, ["op", "bwt", "passes", "alpha", *moved], by=["cue", "lambda"])
    notes = [SPREAD_NOTE, "A cue's column is the share of probe steps at which it moved the clock."]
    if published and not (theirs := published_rows(rows["stream"])).empty:
        theirs = theirs.query("source.str.contains('drift-clock')")
        rows = pd.concat([rows, theirs.assign(method=theirs["method"] + " (published)")], ignore_index=True)
        notes.append(PUBLISHED_NOTE)
    cells = {"OP": with_spread(rows, "op"), "BWT": with_spread(rows, "bwt"), "Passes": rows["passes"].map(count)}
    cells["Final α"] = rows["alpha"].map(number)
    cells |= {f"{key.removeprefix('moved_')}, %": rows[key].apply(number, digits=0) for key in moved}
    yield of_means("lambda_grid", "The λ grid", rows, cells, notes)


def _cue_columns(summary: dict[str, Any]) -> dict[str, Any]:
    steps, moved = summary.get("probe_steps"), summary.get("moved_the_clock", {})
    shares = {f"moved_{cue}": 100 * times / steps for cue, times in moved.items() if steps}
    return {key: summary.get(key) for key in ("cue", "lambda", "alpha")} | shares


def foretelling(group: Group) -> Iterator[Table]:
    found, lacking = [], []
    forecasts = group.runs[["predictors" in summary for summary in group.runs["summary"]]]
    for (stream, label), runs in forecasts.groupby(ROW, sort=False):
        cases: dict[Any, dict[str, Any]] = {}
        for run in records(runs):
            try:
                # Orders that begin alike repeat each other's readings, which would be both fitted and predicted.
                cases = dict(_cases(run)) | cases
            except (OSError, ValueError, KeyError, TypeError):
                group.problems.append(f"Not in the table of predictions: {run.source} has no whole trace.")
        for outcome in OUTCOMES:
            signals = _signals(pd.DataFrame(case for case in cases.values() if case["outcome"] == outcome))
            found += [{"stream": stream, "method": label, "outcome": outcome} | signal for signal in signals]
            lacking += [] if signals else [f"{outcome.rstrip('*')} of {label}"]
    if lacking:
        needs = f"An outcome needs {MIN_READINGS} readings that differ, from two seeds or orders."
        group.problems.append(f"Not in the table of predictions: {listed(lacking, '; ', most=4)}. {needs}")
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in records(values := pd.DataFrame(found)):
        gain = f"{number(row.gain, sign='+')} ({row.helped:.0f} of {row.runs})"
        cell = f"{number(row.r2, sign='+')} ({row.readings} readings)" if row.signal == STEP_COUNT else gain
        blank = {"Signal": row.signal} | dict.fromkeys(OUTCOMES, NO_VALUE)
        lines.setdefault((f"{row.method} on {row.stream}", row.signal), blank)[row.outcome] = cell
    note = (
        "The step count's row is the R² of a fit to other seeds or orders. The other rows are the R² that a signal "
        "adds, with the runs that it helps. A * outcome starts at the signal's own reading, which flatters the signal."
    )
    if lines:
        cells, headings = pd.DataFrame(list(lines.values())), [heading for heading, _ in lines]
        yield Table("foretelling", "What predicts forgetting?", values, cells, 1, [note], headings)


def _cases(run: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each reading that has a forecast with each outcome that followed it, keyed by its place in the stream."""
    readings = [event for event in run.folder.read_trace() if "probe_loss" in event]
    passes: Counter[int] = Counter()
    for at, now in enumerate(readings):
        task, left, since = run.tasks.index(now["task"]), now["input_steps_left"], now["input_since_replay"]
        passes[task] += now["event"] == "replay"
        place = (run.seed, *run.tasks[: task + 1], now["step"], passes[task])
        counts = [task, task**2, left, left**2, math.log(now["step"]), since, since**2, since == 0, not passes[task]]
        case = {cue: float(now[f"input_{cue}"]) for cue in CUES} | {"seed": run.seed, "order": run.order}
        for name, outcome in OUTCOMES.items():
            following = readings[at + 1 : at + outcome.skipped + 2]
            is_followed = sum(f"true_{outcome.target}" in later for later in following) > outcome.skipped
            if is_followed and (forecast := now.get(f"forecast_{outcome.target}")) is not None:
                truth = outcome.sign * (
                    following[-1][outcome.measure] - readings[at + outcome.skipped][outcome.measure]
                )
                yield (place, name), case | {"outcome": name, "truth": truth, "forecast": forecast, "counts": counts}


def _signals(cases: pd.DataFrame) -> list[dict[str, Any]]:
    if len(cases) < MIN_READINGS:
        return []
    folds, truth = cases["seed" if cases["seed"].nunique() > 1 else "order"].to_numpy(), cases["truth"].to_numpy()
    if len(set(folds)) < 2 or not truth.std():
        return []

    def errors(*columns: Any) -> np.ndarray:
        """The squared errors of a line through these columns, for each fold by a fit to the others."""
        inputs, squared = np.column_stack([np.ones(len(truth)), *columns]), np.empty(len(truth))
        for fold in set(folds):
            left_out = folds == fold
            slopes = np.linalg.lstsq(inputs[~left_out], truth[~left_out], rcond=None)[0]
            squared[left_out] = (inputs[left_out] @ slopes - truth[left_out]) ** 2
        return squared

    counts = np.array(list(cases["counts"]), dtype=float)
    of_mean, of_counts = errors().sum(), errors(counts).sum()
    known = [counts] if of_counts < of_mean else []
    runs = cases.groupby(["order", "seed"]).ngroup().to_numpy()
    rows = [{"signal": STEP_COUNT, "r2": 1 - of_counts / of_mean}]
    for name in (*CUES, "forecast"):
        signal, varies = cases[name], cases[name].nunique() > 1
        as_made = name == "forecast" and not OUTCOMES[cases["outcome"][0]].skipped
        lowered = (errors(*known) - errors(*known, signal)) * varies
        r2 = 1 - ((signal - truth) ** 2 if as_made else errors(signal)).sum() / of_mean
        correlation = signal.corr(cases["truth"], method="spearman") if varies else np.nan
        gain, helped = lowered.sum() / of_mean, (np.bincount(runs, weights=lowered) > 0).sum()
        rows.append({"signal": name, "r2": r2, "correlation": correlation, "gain": gain, "helped": helped})
    return [row | {"runs": len(set(runs)), "readings": len(cases)} for row in rows]
