"""The figures of each task's score along one order, with a panel for each method."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cl_sweep.report.figures.parts import MAX_NAMED_TASKS, Drawn, curve, legend_below, name_ticks, panels
from cl_sweep.report.figures.selection import Selection, on_one_order
from cl_sweep.report.rows import Row
from cl_sweep.report.scores_csv import UNTRAINED

MAX_WRITTEN_SCORES = 3000  # in one figure; more take long to draw, and nobody reads them


def task_figures(rows: Sequence[Row]) -> Iterator[Drawn]:
    selection = on_one_order(rows)
    first = selection.rows[0]
    figure = _matrices(selection.rows)
    figure.suptitle(selection.trials)
    caption = (
        f"{'Means over seeds. ' if len(first.runs) > 1 else ''}A blank cell was not evaluated. {selection.caption}"
    )
    yield Drawn("scores", "The score of each task after each stage", caption, figure)

    title = "Each task's score as later tasks are learned"
    yield from _forgetting_figure("forgetting", title, selection)
    if more_seeds := [row for row in rows if len(row.orders.get(first.first.order, ())) > len(first.runs)]:
        title += ", for the methods with more seeds"
        yield from _forgetting_figure("forgetting_more_seeds", title, on_one_order(more_seeds))


def _forgetting_figure(name: str, title: str, selection: Selection) -> Iterator[Drawn]:
    if sequential := [row for row in selection.rows if len(row.first.stages) > 1]:
        figure = _forgetting(sequential)
        figure.suptitle(selection.trials)
        bands = "Means over seeds, with their standard deviation. " if len(sequential[0].runs) > 1 else ""
        caption = f"{bands}A line breaks at a stage where its task was not evaluated. {selection.caption}"
        yield Drawn(name, title, caption, figure)


def _stages(row: Row) -> list[str]:
    """The untrained model, if it was evaluated, comes first."""
    return [UNTRAINED, *row.first.stages] if all(run.zero_shot for run in row.runs) else row.first.stages


def _scores(row: Row) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the spread over seeds, by stage and task."""
    stages = len(_stages(row))
    seeds = np.array([[run.zero_shot, *run.scores][-stages:] for run in row.runs], dtype=float)
    return seeds.mean(axis=0), seeds.std(axis=0, ddof=1) if len(seeds) > 1 else np.full(seeds.shape[1:], np.nan)


def _columns(rows: Sequence[Row]) -> int:
    return 4 if len(rows) == 4 or len(rows) > 12 else 3


def _matrices(rows: Sequence[Row]) -> Figure:
    rows = sorted(rows, key=lambda row: not row.first.is_sequential)  # panels with the same stages share their names
    tasks = rows[0].first.tasks
    side = 1.3 + 0.17 * min(len(tasks), MAX_NAMED_TASKS)
    figure, axes = panels([row.label for row in rows], _columns(rows), side, side)
    for row, panel in zip(rows, axes, strict=True):
        scores, _ = _scores(row)
        image = panel.imshow(scores, vmin=0, vmax=100, cmap="viridis")
        if len(tasks) <= MAX_NAMED_TASKS and len(rows) * len(tasks) ** 2 <= MAX_WRITTEN_SCORES:
            _write_scores(panel, scores)
    name_ticks(axes, "x", [tasks] * len(rows))
    name_ticks(axes, "y", list(map(_stages, rows)))
    figure.supylabel("after learning", size=9)
    figure.supxlabel("task", size=9)
    figure.colorbar(image, ax=axes, label="score", shrink=min(0.8, 2.5 / figure.get_figheight()), fraction=0.04)
    return figure


def _write_scores(panel: Axes, scores: np.ndarray) -> None:
    for stage, task in np.argwhere(~np.isnan(scores)):
        score = scores[stage, task]
        colour = "k" if score > 55 else "w"
        panel.text(task, stage, f"{score:.0f}", ha="center", va="center", size=7, color=colour, in_layout=False)


def _forgetting(rows: Sequence[Row]) -> Figure:
    tasks = rows[0].first.tasks
    width = 2 + 0.09 * min(len(tasks), MAX_NAMED_TASKS)
    figure, axes = panels([row.label for row in rows], _columns(rows), width, 1.8, sharey=True)
    dots = 4 if len(tasks) < 10 else 2.5
    colours, lines, keys = _task_colours(len(tasks)), {}, {}
    for row, panel in zip(rows, axes, strict=True):
        stages, (scores, spread) = _stages(row), _scores(row)
        x = np.arange(len(stages))
        for at, task in enumerate(tasks):
            learned = at + len(stages) - len(tasks)
            lines[task] = curve(panel, x[learned:], scores[learned:, at], spread[learned:, at], colours[at], size=dots)
            if not np.isnan(scores[:learned, at]).all():
                panel.plot(x[: learned + 1], scores[: learned + 1, at], ".:", color=colours[at], ms=3, lw=1)
                keys["before it is trained"] = Line2D([], [], color="0.3", ls=":", marker=".", ms=3)
        panel.set(ylim=(-4, 104), xlim=(-0.3, len(stages) - 0.7))
    name_ticks(axes, "x", list(map(_stages, rows)))
    figure.supylabel("score", size=9)
    figure.supxlabel("after learning", size=9)
    if len(tasks) <= MAX_NAMED_TASKS:
        keys = lines | keys
    else:
        figure.colorbar(ScalarMappable(Normalize(1, len(tasks)), "viridis"), ax=axes, label="task's place in the order")
    if keys:
        legend_below(figure, keys)
    return figure


def _task_colours(tasks: int) -> Sequence[Any]:
    if tasks > MAX_NAMED_TASKS:
        return list(matplotlib.colormaps["viridis"](np.linspace(0, 1, tasks)))
    in_pairs = matplotlib.colormaps["tab20"](range(20))
    return [*in_pairs[::2], *in_pairs[1::2]]  # the strong ones first
