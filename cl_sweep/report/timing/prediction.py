"""How well each signal predicts forgetting, from the probe readings in the traces of method=forecast."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cl_sweep.report.collect import bunch, listed
from cl_sweep.report.finished import Run
from cl_sweep.report.groups import Group
from cl_sweep.report.table import NO_VALUE, Table, count, number


@dataclass(frozen=True)
class Outcome:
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
MIN_READINGS = 20
NOTES = [
    "Outcomes are changes on the held-out probes: over the next probe interval, over the later one after that, or "
    "in the pass that follows the reading. A * outcome starts at the signal's own reading, so a chance high that "
    "falls back counts as predicted.",
    "The step count's row is the R² of a least-squares fit, on seeds or orders that it was not fitted to. The other "
    "rows are the R² that a signal adds to that, or to the mean if the mean does better, with the runs whose error "
    "it lowers in brackets. The CSV file also has each signal's own R² and rank correlation.",
]
STEP_COUNT = "step count"


def predictions_table(group: Group) -> Table | None:
    found, headings = [], {}
    lines: list[list[str]] = []
    lacking: dict[str, list[str]] = defaultdict(list)
    for row in group.rows:
        if not {"predicts", "predictors"} <= row.first.schedule.keys():
            continue
        cases = bunch(_cases(row.runs, group.problems), lambda case: case["outcome"])
        outcomes = {outcome: _signals(pd.DataFrame(cases.get(outcome, []))) for outcome in OUTCOMES}
        for outcome, signals in outcomes.items():
            found += [{"stream": row.stream, "method": row.label, "outcome": outcome} | signal for signal in signals]
        if any(outcomes.values()):
            headings[len(lines)] = f"{row.label} on {row.stream}"
            lines += _lines(list(outcomes.values()))
        if names := [outcome.rstrip("*") for outcome, signals in outcomes.items() if not signals]:
            lacking[", ".join(names)].append(f"{row.label} on {row.stream}")
    for names_lacking, rows in lacking.items():
        group.problems.append(
            f"Not in the table of what predicts forgetting, for {listed(rows, '; ', most=2)}: {names_lacking}. "
            f"An outcome needs {MIN_READINGS} readings that differ, from two seeds or orders."
        )
    if not found:
        return None
    header = ["Signal", *OUTCOMES]
    return Table("foretelling", "What predicts forgetting?", header, lines, 1, pd.DataFrame(found), NOTES, headings)


def _lines(outcomes: Sequence[Sequence[dict[str, Any]]]) -> list[list[str]]:
    """A line for each signal, with a cell for each outcome."""

    def cell(signal: dict[str, Any]) -> str:
        if signal["signal"] == STEP_COUNT:
            return number(signal["r2"], sign=True)
        return f"{number(signal['gain'], sign=True)} ({signal['helped']} of {signal['runs']})"

    lines = [
        [name, *(cell(signals[at]) if signals else NO_VALUE for signals in outcomes)]
        for at, name in enumerate((STEP_COUNT, *CUES, "forecast"))
    ]
    return [*lines, ["Readings", *(count(signals[0]["readings"]) if signals else NO_VALUE for signals in outcomes)]]


def _cases(runs: Sequence[Run], problems: list[str]) -> list[dict[str, Any]]:
    cases: dict[Any, dict[str, Any]] = {}
    for run in runs:
        assert run.folder is not None
        try:
            # Orders that begin alike repeat each other's readings, which would be both fitted and predicted.
            cases = dict(_followed(run, run.folder.read_trace())) | cases
        except (OSError, ValueError, KeyError, TypeError):
            problems.append(
                f"Not in the table of what predicts forgetting: {run.folder.trace_path} is missing or damaged."
            )
    return list(cases.values())


def _followed(run: Run, events: Sequence[dict[str, Any]]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each reading that has a forecast with each outcome that followed it, keyed by its place in the stream."""
    readings = [event for event in events if "probe_loss" in event]
    passes: Counter[str] = Counter()
    for at, now in enumerate(readings):
        task = run.tasks.index(now["task"])
        passes[now["task"]] += now["event"] == "replay"
        place = (run.seed, *run.tasks[: task + 1], now["step"], passes[now["task"]])
        left, since = now["input_steps_left"], now["input_since_replay"]
        counts = [
            task,
            task**2,
            left,
            left**2,
            math.log(now["step"]),
            since,
            since**2,
            since == 0,
            not passes[now["task"]],
        ]
        signals = {cue: float(now[f"input_{cue}"]) for cue in CUES}
        for name, outcome in OUTCOMES.items():
            following = readings[at + 1 : at + outcome.skipped + 2]
            is_followed = sum(f"true_{outcome.target}" in later for later in following) > outcome.skipped
            forecast = now.get(f"forecast_{outcome.target}")
            if is_followed and forecast is not None:
                change = following[-1][outcome.measure] - readings[at + outcome.skipped][outcome.measure]
                case = {"outcome": name, "seed": run.seed, "order": run.order, "truth": outcome.sign * change}
                yield (
                    (place, name),
                    case | signals | {"forecast": forecast, "counts": counts},
                )


def _signals(cases: pd.DataFrame) -> list[dict[str, Any]]:
    if len(cases) < MIN_READINGS:
        return []
    folds, truth = cases["seed" if cases["seed"].nunique() > 1 else "order"].to_numpy(), cases["truth"].to_numpy()
    if len(set(folds)) < 2 or not truth.std():
        return []

    def errors(*columns: Any) -> np.ndarray:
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
    sizes = {"runs": len(set(runs)), "readings": len(cases)}
    blank = {"correlation": np.nan, "gain": np.nan, "helped": None}
    rows = [{"signal": STEP_COUNT, "r2": 1 - of_counts / of_mean} | blank | sizes]
    for name in (*CUES, "forecast"):
        signal, varies = cases[name], cases[name].nunique() > 1
        as_made = name == "forecast" and not OUTCOMES[cases["outcome"][0]].skipped
        lowered = (errors(*known) - errors(*known, signal)) * varies
        measures = {
            "r2": 1 - ((signal - truth) ** 2 if as_made else errors(signal)).sum() / of_mean,
            "correlation": signal.corr(cases["truth"], method="spearman") if varies else np.nan,
            "gain": lowered.sum() / of_mean,
            "helped": int((np.bincount(runs, weights=lowered) > 0).sum()),
        }
        rows.append({"signal": name} | measures | sizes)
    return rows
