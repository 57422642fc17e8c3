"""Runs of experiment=reproduce_olora, beside those whose logs O-LoRA's authors published."""

import tomllib
from collections.abc import Iterator
from importlib.resources import files
from statistics import fmean
from typing import Any

import pandas as pd

from cl_sweep.report.grouping import Group
from cl_sweep.report.render import Table, count, number
from cl_sweep.report.runs import records

LOGGED = tomllib.loads(files("cl_sweep.report").joinpath("logged_runs.toml").read_text(encoding="utf-8"))
NOTE = "Published figures are from the logs of O-LoRA's authors, one run each, with 7,600 test rows for each task."


def beside_logged_runs(group: Group) -> Iterator[Table]:
    cells = [(run.label, *cell) for run in records(group.runs) if _is_a_repeat(run) for cell in _cells(run, group)]
    if not cells:
        return
    each = pd.DataFrame(cells, columns=["method", "measure", "published", "ours"])
    alike = each.groupby(["method", "measure", "published"], sort=False, as_index=False)
    rows = alike.agg(ours=("ours", "mean"), runs=("ours", "size"))
    points = (rows["ours"] - rows["published"]).apply(number, sign="+")
    shares = (rows["ours"] / rows["published"] - 1).map("{:+z.0%}".format)
    shown = {
        "Method": rows["method"],
        "Measure": rows["measure"],
        "Ours": rows["ours"].map(number),
        "Published": rows["published"].map(number),
        "Difference": points.where(rows["measure"].str.startswith("score"), shares),
        "Runs": rows["runs"].map(count),
    }
    yield Table("logged_runs", "Beside O-LoRA's logged runs", rows, pd.DataFrame(shown), 2, [NOTE])


def _is_a_repeat(run: Any) -> bool:
    is_theirs = (run.stream, run.recipe, run.model) == ("olora", "olora", "t5-large") and not run.is_combined
    return is_theirs and run.method in LOGGED["methods"] and list(run.tasks) == LOGGED["tasks"][: len(run.tasks)]


def _cells(run: Any, group: Group) -> Iterator[tuple[str, float, float]]:
    logged = LOGGED["methods"][run.method]
    for stage, after in enumerate(run.tasks):
        for task, theirs, ours in zip(run.tasks, logged["scores"][stage], run.scores[stage + 1], strict=False):
            yield f"score on {task} after {after}", theirs, ours
    try:
        steps = [(event["task"], event["loss"]) for event in run.folder.read_trace() if event["event"] == "step"]
    except (OSError, ValueError, KeyError, TypeError):
        group.problems.append(f"No losses beside the published ones: {run.source} has no whole trace.")
        return
    for task, means in zip(run.tasks, logged["losses"], strict=False):
        losses = [loss for own, loss in steps if own == task]
        for end, theirs in zip(range(10, len(losses) + 1, 10), means, strict=False):
            yield f"loss on {task}, steps {end - 9} to {end}", theirs, fmean(losses[end - 10 : end])
