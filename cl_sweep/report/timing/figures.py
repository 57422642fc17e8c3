"""The figures of the clock, the gate and the λ grid."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cl_sweep.report.clock_study import BASELINE, GATE, has_fixed_cue
from cl_sweep.report.collect import bunch
from cl_sweep.report.figures.methods import SPREAD
from cl_sweep.report.figures.parts import MAX_NAMED_TASKS, Drawn, legend_below, panels, shortened
from cl_sweep.report.figures.selection import Selection, on_one_run, on_shared_runs
from cl_sweep.report.figures.style import Look
from cl_sweep.report.finished import Run
from cl_sweep.report.rows import Row

GATE_VALUES = {"alpha": "α", "lambda_kl": "λ of KL", "lambda_perf": "λ of Perf"}
MAX_TRACES = 12
CHARACTERS_ACROSS = 120  # of a task's name, in a panel

Traces = dict[str, pd.DataFrame]  # by label


def timing_figures(rows: Sequence[Row], looks: dict[str, Look], problems: list[str]) -> Iterator[Drawn]:
    selection = on_one_run(rows)
    traces = {row.label: steps for row in selection.rows if (steps := _read_steps(row.first, problems)) is not None}
    for name, title, keys, draw in (
        ("clock", "The drift clock and its replay passes", {"tau"}, _clocks),
        ("gate", "The gate's α and λs at each probe step", set(GATE_VALUES), _gates),
    ):
        if having := [(label, steps) for label, steps in traces.items() if keys <= set(steps.columns)]:
            figure = draw(dict(having[:MAX_TRACES]))
            figure.suptitle(selection.trials)
            first = f"The first {MAX_TRACES} of {len(having)} methods. " if len(having) > MAX_TRACES else ""
            yield Drawn(name, title, first + selection.caption, figure)

    if any(has_fixed_cue(row.first) for row in rows):
        selection = on_shared_runs([row for row in rows if has_fixed_cue(row.first) or _is_a_level(row)])
        if any(has_fixed_cue(row.first) for row in selection.rows):
            caption = f"Bars show {SPREAD}. {selection.caption}"
            yield Drawn("lambda", "OP by cue and λ", caption, _lambda_grid(selection, looks))


def _is_a_level(row: Row) -> bool:
    """It is drawn as a line across the λ grid."""
    return row.first.method in (BASELINE, GATE)


def _read_steps(run: Run, problems: list[str]) -> pd.DataFrame | None:
    """The trace's steps, numbered along the stream, with the passes that followed each."""
    if run.folder is None or not run.folder.trace_path.is_file():
        return None
    steps: list[dict[str, Any]] = []
    try:
        for event in run.folder.read_trace():
            if event["event"] == "step":
                steps.append(event | {"passes": 0})
            elif event["event"] == "replay":
                steps[-1]["passes"] += 1
    except (ValueError, KeyError, IndexError, TypeError):
        problems.append(f"Not drawn: {run.folder.trace_path} is damaged.")
        return None
    return pd.DataFrame(steps, index=range(1, len(steps) + 1))


def _mark_tasks(panel: Axes, steps: pd.DataFrame) -> None:
    starts = list(steps.index[steps["step"] == 1])
    for start in starts[1:]:
        panel.axvline(start - 0.5, color="0.85", lw=0.8, zorder=0)
    if len(starts) <= MAX_NAMED_TASKS:
        for start, end in zip(starts, [*starts[1:], len(steps) + 1], strict=False):
            name = shortened(str(steps["task"][start]))
            fits = len(name) < CHARACTERS_ACROSS * (end - start) / len(steps)
            place: dict[str, Any] = {"transform": panel.get_xaxis_transform(), "ha": "center", "va": "top"}
            panel.text((start + end - 1) / 2, 1, name, size=7, color="0.4", rotation=0 if fits else 90, **place)
    panel.set_xlim(0, len(steps) + 1 + len(steps) // 100)


def _clocks(traces: Traces) -> Figure:
    figure, axes = panels(list(traces), 1, 7, 1.55)
    tau: dict[str, Any] = {"color": "C0"}
    threshold: dict[str, Any] = {"color": "0.5", "ls": "--", "lw": 0.8}
    replay: dict[str, Any] = {"color": "C3", "ls": "", "marker": "v"}
    for steps, panel in zip(traces.values(), axes, strict=True):
        for _, task in steps.groupby("task", sort=False):
            panel.plot(task.index, task["tau"], **tau)
            if "next_threshold" in task:
                panel.step(task.index, task["next_threshold"], where="post", **threshold)
        replays = steps[steps["passes"] > 0]
        panel.plot(replays.index, replays["tau"], **replay)
        highest = steps.filter(["tau", "next_threshold"]).astype(float).max().max()
        panel.set(ylabel="tau", ylim=(0, 1.2 * highest or 1))
        _mark_tasks(panel, steps)
    axes[-1].set_xlabel("optimiser step")
    keys = {"tau": tau, "next threshold": threshold, "replay pass": replay}
    legend_below(figure, {name: Line2D([], [], **style) for name, style in keys.items()})
    return figure


def _gates(traces: Traces) -> Figure:
    figure, axes = panels(list(traces), 1, 7, 1.7)
    for steps, panel in zip(traces.values(), axes, strict=True):
        values = steps[list(GATE_VALUES)].dropna()
        lines = panel.plot(values.index, values, marker=".", ms=3)
        panel.set_ylim(0, 1.2 * values.to_numpy().max())
        _mark_tasks(panel, steps)
    axes[-1].set_xlabel("optimiser step")
    legend_below(figure, dict(zip(GATE_VALUES.values(), lines, strict=True)))
    return figure


def _lambda_grid(selection: Selection, looks: dict[str, Look]) -> Figure:
    figure, rows = Figure((5.5, 3.2)), selection.rows
    panel = figure.subplots()
    handles: dict[str, Any] = {}
    fixed = [row for row in rows if has_fixed_cue(row.first)]
    lambdas = sorted({row.first.schedule["lambda"] for row in fixed})
    # By the label without its λ, so that variants of a cue get lines of their own.
    series = bunch(fixed, lambda row: row.label.replace(f" λ={row.first.schedule['lambda']:.12g}", ""))
    for at, members in enumerate(series.values()):
        shift = min(0.08, 0.6 / len(series)) * (at - (len(series) - 1) / 2)
        places = [lambdas.index(row.first.schedule["lambda"]) + shift for row in members]
        panel.plot(places, [row.mean("op") for row in members], color="0.7", lw=1)
        for place, row in zip(places, members, strict=True):
            bars = panel.errorbar(place, row.mean("op"), row.spread("op"), ls="", capsize=3, **vars(looks[row.label]))
            handles[row.label] = bars.lines[0]
    for row in filter(_is_a_level, rows):
        style = "--" if row.first.method == BASELINE else ":"
        handles[row.label] = panel.axhline(row.mean("op"), ls=style, color=looks[row.label].color, lw=1.2)
    panel.set_xticks(range(len(lambdas)), [f"{value:g}" for value in lambdas], rotation=90 if len(lambdas) > 12 else 0)
    panel.set(xlabel="λ", ylabel="OP", title=selection.title, xlim=(-0.5, len(lambdas) - 0.5))
    legend_below(figure, handles)
    return figure
