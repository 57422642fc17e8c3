"""The figures of the clock, the gate and the λ grid."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from cl_sweep.report.clock_study import BASELINE, GATE, has_fixed_cue
from cl_sweep.report.figures import MAX_NAMED_TASKS, Drawn, Looks, chart, legend_below, panels, shared_runs
from cl_sweep.report.runs import records

GATE_VALUES = {"alpha": "α", "lambda_kl": "λ of KL", "lambda_perf": "λ of Perf"}
MAX_TRACES = 12


def trace_figures(runs: pd.DataFrame, problems: list[str]) -> Iterator[Drawn]:
    shown, caption = shared_runs(runs, one="trial")
    traces = {run.label: _read_steps(run, problems) for run in records(shown) if run.folder}
    for name, title, keys, draw in (
        ("clock", "The drift clock and its replay passes", {"tau"}, _clock),
        ("gate", "The gate's α and λs at each probe step", set(GATE_VALUES), _gate),
    ):
        if having := [label for label, steps in traces.items() if keys <= set(steps.columns)]:
            figure, axes = panels(shown[shown["label"].isin(having[:MAX_TRACES])], 1, 7.4, 1.7)
            handles: dict[str, Any] = {}
            for label, panel in zip(having, axes, strict=False):
                handles |= draw(panel, traces[label])
                _mark_tasks(panel, traces[label])
            axes[-1].set_xlabel("optimiser step")
            legend_below(figure, handles)
            yield Drawn(name, title, f"{len(axes)} of the {len(having)} methods that have one. {caption}", figure)


def _read_steps(run: Any, problems: list[str]) -> pd.DataFrame:
    """The trace's steps, numbered along the stream, with the passes that followed each."""
    steps: list[dict[str, Any]] = []
    try:
        for event in run.folder.read_trace():
            if event["event"] == "step":
                steps.append(event | {"passes": 0})
            elif event["event"] == "replay":
                steps[-1]["passes"] += 1
    except FileNotFoundError:  # it was exported without
        pass
    except (ValueError, LookupError, TypeError):
        problems.append(f"Not drawn: the trace of {run.source} is damaged.")
        steps.clear()
    return pd.DataFrame(steps, index=range(1, len(steps) + 1))


def _mark_tasks(panel: Axes, steps: pd.DataFrame) -> None:
    tasks = steps.groupby("task", sort=False)
    for name, task in tasks:
        panel.axvline(task.index[0] - 0.5, color="0.85", lw=0.8, zorder=0)
        if len(tasks) <= MAX_NAMED_TASKS:
            fits = len(str(name)) < 120 * len(task) / len(steps)  # a panel is about 120 characters wide
            place: dict[str, Any] = {
                "transform": panel.get_xaxis_transform(),
                "va": "top",
                "rotation": 0 if fits else 90,
            }
            panel.text(task.index[0] + len(task) / 2, 1, str(name)[:24], size=7, color="0.4", ha="center", **place)
    panel.set(xlim=(0, 1.01 * len(steps) + 1), ylim=(0, 1.15 * panel.get_ylim()[1]))


def _clock(panel: Axes, steps: pd.DataFrame) -> dict[str, Any]:
    lines = {}
    for _, task in steps.groupby("task", sort=False):
        [lines["tau"]] = panel.plot(task["tau"], color="C0")
        if "next_threshold" in task:
            [lines["next threshold"]] = panel.plot(task["next_threshold"], "--", color="0.5", lw=0.8, ds="steps-post")
    [lines["replay pass"]] = panel.plot(steps["tau"][steps["passes"] > 0], "v", color="C3")
    panel.set_ylabel("tau")
    return lines


def _gate(panel: Axes, steps: pd.DataFrame) -> dict[str, Any]:
    return dict(zip(GATE_VALUES.values(), panel.plot(steps[list(GATE_VALUES)].dropna(), marker=".", ms=3), strict=True))


def lambda_figure(runs: pd.DataFrame, looks: Looks) -> Iterator[Drawn]:
    """A line for each cue. The baseline and the gate have no λ, and are level lines."""
    lambdas = pd.Series([own["lambda"] if has_fixed_cue(own) else None for own in runs["summary"]], runs.index, float)
    # A series has the label without its λ, so that variants of a cue get lines of their own.
    series = runs["label"].str.replace(r" λ=[\d.e+-]+", "", regex=True)
    points = runs.assign(series=series, at=lambdas, x=lambdas, y=runs["op"])
    if lambdas.notna().any():
        points = points[lambdas.notna() | runs["method"].isin([BASELINE, GATE])]
        points = points.sort_values("x", kind="stable", na_position="first")
        yield chart("lambda", "OP by cue and λ", points, looks, xlabel="λ", ylabel="OP")
