"""How well each signal foretells forgetting, from the probe readings in the traces of method=forecast."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from cl_sweep.analysis.groups import Group
from cl_sweep.analysis.run import Run
from cl_sweep.analysis.table import NO_VALUE, Table, count, number

CUES = ("l2", "kl", "perf", "loss_change", "loss_rise", "entropy")
STEP_COUNTS = ["input_steps_left", "input_since_replay"]
# The true value that a reading must be followed by, the measure, and the sign of its change.
OUTCOMES = {
    "loss rise": ("forgetting", "probe_loss", 1),
    "score fall": ("forgetting", "probe_score", -1),
    "loss recovered": ("recovery", "probe_loss", -1),
}
MIN_READINGS = 20
NOTES = [
    "Loss rise and score fall are those of the held-out probes over the next probe interval, with no pass in it. "
    "Loss recovered is what the pass just after the reading won back.",
    "R² is that of a least-squares line on runs that it was not fitted to: each seed is left out in turn, or each "
    "order if there is one seed. At 0 or below, the mean does as well. The step count is the steps left and the "
    "steps since the last pass, with their squares. The forecast is the one that the run made at the time.",
    "Gain is the R² that a signal adds to the step count, and Runs helped counts the runs whose error it lowers.",
]


def foretelling(group: Group) -> Table | None:
    found = []
    for (stream, label), runs in group.rows().items():
        cases = _cases([run for run in runs if {"predicts", "predictors"} <= run.schedule.keys()], group.problems)
        for outcome, frame in cases.groupby("outcome", sort=False) if len(cases) else ():
            found += [{"stream": stream, "method": label, "outcome": outcome} | row for row in _signals(frame)]
    if not found:
        return None
    rows = [
        [
            row["stream"],
            row["method"],
            row["outcome"],
            row["signal"],
            number(row["correlation"], sign=True),
            number(row["r2"]),
            number(row["gain"], sign=True),
            f"{row['helped']} of {row['runs']}" if row["helped"] is not None else NO_VALUE,
            count(row["readings"]),
        ]
        for row in found
    ]
    header = ["Stream", "Method", "Outcome", "Signal", "Rank correlation", "R²", "Gain", "Runs helped", "Readings"]
    return Table("foretelling", "What foretells forgetting?", header, rows, 4, pd.DataFrame(found), NOTES)


def _cases(runs: Sequence[Run], problems: list[str]) -> pd.DataFrame:
    """A row for each reading with a forecast, and each outcome that followed it."""
    cases = []
    for run in runs:
        if run.folder is None:
            continue
        try:
            cases += [case | {"seed": run.seed, "order": run.order} for case in _followed(run.folder.read_trace())]
        except (OSError, ValueError, KeyError, TypeError):
            problems.append(f"Not in the foretelling table: {run.folder.trace_path} is missing or damaged.")
    frame = pd.DataFrame(cases)
    # Orders that begin alike share readings, which would be both fitted and foretold.
    return frame.drop_duplicates([key for key in frame if key != "order"]) if cases else frame


def _followed(events: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    readings = [event for event in events if "probe_loss" in event]
    return [
        {key: float(now[key]) for key in (*STEP_COUNTS, *(f"input_{cue}" for cue in CUES))}
        | {"outcome": outcome, "forecast": now[f"forecast_{target}"], "truth": sign * (later[measure] - now[measure])}
        for outcome, (target, measure, sign) in OUTCOMES.items()
        for now, later in pairwise(readings)
        if f"true_{target}" in later and f"forecast_{target}" in now
    ]


def _signals(frame: pd.DataFrame) -> list[dict[str, Any]]:
    folds = frame["seed" if frame["seed"].nunique() > 1 else "order"].to_numpy()
    truth = frame["truth"].to_numpy()
    if len(frame) < MIN_READINGS or len(set(folds)) < 2 or not truth.std():
        return []

    def errors(*columns: np.ndarray) -> np.ndarray:
        inputs, squared = np.column_stack([np.ones(len(truth)), *columns]), np.empty(len(truth))
        for fold in set(folds):
            left_out = folds == fold
            slopes = np.linalg.lstsq(inputs[~left_out], truth[~left_out], rcond=None)[0]
            squared[left_out] = (inputs[left_out] @ slopes - truth[left_out]) ** 2
        return squared

    steps = np.column_stack([frame[STEP_COUNTS], frame[STEP_COUNTS] ** 2])
    of_mean, of_steps = errors().sum(), errors(steps)
    runs = frame.groupby(["order", "seed"]).ngroup().to_numpy()
    sizes = {"runs": len(set(runs)), "readings": len(frame)}
    blank = {"correlation": np.nan, "gain": np.nan, "helped": None}
    rows = [{"signal": "step count", "r2": 1 - of_steps.sum() / of_mean} | blank | sizes]
    for name in (*CUES, "forecast"):
        signal = frame[f"input_{name}" if name in CUES else name]
        lowered = of_steps - errors(steps, signal.to_numpy()) if signal.nunique() > 1 else np.zeros(len(truth))
        measures = {
            "r2": 1 - errors(signal.to_numpy()).sum() / of_mean,
            "correlation": signal.corr(frame["truth"], method="spearman") if signal.nunique() > 1 else np.nan,
            "gain": lowered.sum() / of_mean,
            "helped": int((np.bincount(runs, weights=lowered) > 0).sum()),
        }
        rows.append({"signal": name} | measures | sizes)
    return rows
