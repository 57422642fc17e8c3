"""The figures that compare methods: their differences, their OP and BWT, their curves and their cost."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from cl_sweep.report.collect import listed
from cl_sweep.report.comparisons import Comparison, baseline_name
from cl_sweep.report.figures.parts import CHARACTERS_AN_INCH, Drawn, curve, legend_below, wrap
from cl_sweep.report.figures.selection import on_shared_runs
from cl_sweep.report.figures.style import Look
from cl_sweep.report.finished import Run, mean_of_all
from cl_sweep.report.rows import Block, Row, headings_of, value_of
from cl_sweep.report.statistics import LEVEL

Looks = dict[str, Look]

MAX_LINES = 60
LABEL_WIDTH = 26
SPREAD = "the standard deviation over orders, or over seeds where there is one order"


def differences(comparisons: Sequence[Comparison], looks: Looks) -> Iterator[Drawn]:
    paired = [comparison for comparison in comparisons if comparison.test.pairs]
    if not paired:
        return
    question = paired[0].question
    shown = sorted(paired, key=lambda comparison: -comparison.test.mean)[:MAX_LINES]
    labels = [f"{each.row.label} (n={each.test.pairs})" for each in shown]
    figure, [panel], places = _dot_chart(labels, 1, 3.2)
    for at, comparison in zip(places, shown, strict=True):
        test, look = comparison.test, looks[comparison.row.label]
        panel.plot([test.low, test.high], [at, at], color=look.color, lw=1.8)
        face = look.color if comparison.p_holm < LEVEL else "white"
        panel.plot(test.mean, at, "o", color=look.color, mfc=face, ms=6.5, mew=1.4)
    panel.axvline(0, color="0.3", lw=0.8, zorder=1)
    margin = panel.axvspan(-question.margin, question.margin, color="0.88", lw=0, zorder=0)
    title = f"{question.measure.upper()} against {baseline_name(paired)}"
    panel.set_xlabel(wrap(f"{title}, points", 40))
    keys = {
        "a difference is shown": Line2D([], [], color="0.3", marker="o"),
        "none is shown": Line2D([], [], color="0.3", marker="o", mfc="white"),
        f"margin, ±{question.margin:g}": margin,
    }
    legend_below(figure, keys)
    caption = (
        "The mean paired difference and its 95% interval. Whether a difference is shown is decided after Holm's "
        f"correction, which the intervals do not have.{_cut_off(len(paired), 'highest')}"
    )
    yield Drawn("differences", title, caption, figure)


def scores_by_method(blocks: Sequence[Block], looks: Looks) -> Iterator[Drawn]:
    rows = [row for block in blocks for row in block.rows]
    if len(rows) < 2:
        return
    shown = rows[:MAX_LINES]
    measures = [key for key in ("op", "bwt", "fwt") if not all(math.isnan(row.mean(key)) for row in shown)]
    figure, axes, places = _dot_chart([row.name for row in shown], len(measures), 2.5)
    for measure, panel in zip(measures, axes, strict=True):
        for at, row in zip(places, shown, strict=True):
            look, runs = looks[row.label], np.array([value_of(run, measure) for run in row.runs], dtype=float)
            panel.plot(runs, [at + 0.085] * len(runs), "|", color="0.45", ms=4)
            panel.errorbar(row.mean(measure), at, xerr=row.spread(measure), lw=1.5, **vars(look))
        for start in headings_of(blocks).keys() & range(1, len(shown)):
            panel.axhline(places[start - 1 : start + 1].mean(), color="0.3", lw=0.8)
        panel.set_xlabel(measure.upper())
    keys = {
        "mean ± standard deviation": Line2D([], [], color="0.3", marker="o"),
        "one run": Line2D([], [], color="0.45", marker="|", ls=""),
    }
    legend_below(figure, keys)
    apart = " A line separates methods with other orders and seeds." if len(blocks) > 1 else ""
    caption = f"Each method's mean, with {SPREAD}.{apart}{_cut_off(len(rows), 'first')}"
    yield Drawn("methods", "The methods side by side", caption, figure)


def _dot_chart(labels: Sequence[str], columns: int, width: float) -> tuple[Figure, list[Axes], np.ndarray]:
    """Panels with a line for each label, and the place of each line in inches from the top."""
    wrapped = [wrap(label, LABEL_WIDTH) for label in labels]
    heights = np.array([0.11 + 0.14 * len(label.splitlines()) for label in wrapped])
    places = heights.cumsum() - heights / 2
    for_labels = max(len(line) for label in wrapped for line in label.splitlines()) / CHARACTERS_AN_INCH
    figure = Figure((for_labels + width * columns, 0.7 + heights.sum()))
    axes = list(figure.subplots(1, columns, sharey=True, squeeze=False).flat)
    axes[0].set_yticks(places, wrapped)
    for panel in axes:
        panel.set_ylim(heights.sum() + 0.05, -0.05)
        panel.tick_params(axis="y", length=0)
        panel.grid(axis="y", color="0.93")
        panel.set_axisbelow(True)
    return figure, axes, places


def _cut_off(lines: int, which: str) -> str:
    return f" Only the {which} {MAX_LINES} of {lines} are drawn." if lines > MAX_LINES else ""


def curves(rows: Sequence[Row], looks: Looks) -> Iterator[Drawn]:
    tasks = len(rows[0].first.tasks)
    if any(run.measured["average"] is not None for row in rows for run in row.runs):
        title = "Mean score of the tasks learned so far"
        yield _curves("curves", title, rows, looks, range(1, tasks + 1), _mean_so_far)
    held_out = [run for row in rows for run in row.runs if run.held_out_scores]
    if held_out:
        score = partial(_held_out_mean, like=held_out[0])
        having = [Row(runs, row.all_runs) for row in rows if (runs := [r for r in row.runs if score(r, 0) is not None])]
        if having:
            title = f"Mean score of the held-out tasks ({listed(held_out[0].held_out_scores)})"
            yield _curves("held_out", title, having, looks, range(tasks + 1), score)


def _stage_after(run: Run, learned: int) -> int | None:
    """The number of stages after which so many tasks are learned. Joint training learns them all in one."""
    if run.is_sequential or not learned:
        return learned
    return 1 if learned == len(run.tasks) else None


def _mean_so_far(run: Run, learned: int) -> float | None:
    stage = _stage_after(run, learned)
    return mean_of_all(run.scores[stage - 1][:learned]) if stage else None


def _held_out_mean(run: Run, learned: int, like: Run) -> float | None:
    stage = _stage_after(run, learned)
    return None if stage is None or run.held_out_set != like.held_out_set else run.held_out_mean(stage)


def _curves(
    name: str, title: str, rows: Sequence[Row], looks: Looks, x: range, score: Callable[..., float | None]
) -> Drawn:
    selection, figure = on_shared_runs(rows), Figure((6.5, 3.6))
    panel, lines = figure.subplots(), {}
    for row in selection.rows:
        points = [partial(score, learned=learned) for learned in x]
        mean, spread = np.array(list(map(row.mean, points))), np.array(list(map(row.spread, points)))
        lines[row.label] = curve(panel, x, mean, spread, **vars(looks[row.label]))
    panel.set(xlabel="tasks learned", ylabel="mean score", title=selection.title)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_below(figure, lines)
    return Drawn(name, title, f"Bands show {SPREAD}. {selection.caption}", figure)


def cost(rows: Sequence[Row], looks: Looks) -> Iterator[Drawn]:
    counted = [row for row in rows if not math.isnan(row.mean("replay_tokens"))]
    if not counted:
        return
    selection, figure = on_shared_runs(counted), Figure((6.5, 3.4))
    panel, points = figure.subplots(), {}
    for row in selection.rows:
        thousands, look = row.mean("replay_tokens") / 1000, looks[row.label]
        bars = panel.errorbar(thousands, row.mean("op"), row.spread("op"), ls="", capsize=3, lw=0.8, **vars(look))
        points[row.label] = bars.lines[0]
    panel.set(xlabel="replayed tokens in a run, thousands", ylabel="OP", title=selection.title)
    legend_below(figure, points)
    yield Drawn("cost", "OP against replayed tokens", f"Bars show {SPREAD}. {selection.caption}", figure)
