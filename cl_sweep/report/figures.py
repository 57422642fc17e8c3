"""The figures that compare methods and tasks. Only `--report` imports them, and with them matplotlib."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from itertools import combinations, count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cl_sweep.compose.files import ConfigFiles
from cl_sweep.report.clock_study import ROWS
from cl_sweep.report.runs import UNTRAINED, describe_trials, in_blocks, listed, means, records
from cl_sweep.report.statistics import LEVEL
from cl_sweep.report.tables import SPREAD, against

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "font.size": 9,
    "axes.titlesize": "medium",
    "figure.titlesize": "medium",
    "figure.labelsize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
# One for each built-in method. After the first four, each lies farthest in CIELAB from those before it.
PALETTE = """
    #7f7f7f #111111 #0072b2 #d55e00 #9fd720 #ff28a7 #480097 #00dfaf #006808 #871030
    #e7afff #e7bf78 #30d7ff #684800 #f78087 #0070ff #502860 #cf68f7 #ef1040 #ffb700
    #878f10 #005040 #00b748 #a7cfb7 #af6097 #009787 #9f088f #e7b7bf #97cf78 #584038
    #78afff #9f1000 #b77848 #0048a7 #004060 #8f78d7 #688750 #cf2868 #284000 #bf8708
"""
COLOURS = PALETTE.split()
MARKERS = "osD^vPX<>"  # their number shares no factor with that of the colours, so a pair takes long to come round
MAX_METHODS, MAX_LINES, MAX_NAMED_TASKS = 36, 60, 20

Looks = dict[str, dict[str, Any]]  # by label, its colour and marker


class Drawn(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def method_looks(runs: pd.DataFrame) -> Looks:
    """A built-in method looks the same whichever others are shown. Its variants, and users' own, take free places."""
    built_in = list(dict.fromkeys([*ROWS, *ConfigFiles([], None).options("method")]))
    rows = runs.drop_duplicates("label")
    plain = rows[rows["method"].isin(built_in) & ~rows["is_combined"]].drop_duplicates("method")
    places = {run.label: built_in.index(run.method) for run in records(plain)}
    free = (place for place in count() if place not in places.values())
    places |= {label: next(free) for label in rows["label"] if label not in places}
    return {
        label: {"color": COLOURS[place % len(COLOURS)], "marker": MARKERS[place % len(MARKERS)]}
        for label, place in places.items()
    }


def shared_runs(runs: pd.DataFrame, one: str | None = None) -> tuple[pd.DataFrame, str]:
    """The fullest block of a stream's runs, or its part with the first value in the column `one`, and a caption."""

    def worth(block: pd.DataFrame) -> tuple[bool, int]:
        """Methods count for more than runs, but one method that has barely begun does not cost all others theirs."""
        return block["label"].nunique() > 1, block["label"].nunique() ** 2 * block["trial"].nunique()

    stream, labels = runs["stream"].iloc[0], runs["label"].unique()
    blocks = in_blocks(runs, ((stream, *pair) for pair in combinations(labels, 2)))
    shown = max((block for _, block in blocks.groupby("block")), key=worth)
    if one:  # more methods may have this one
        trials = set(shown.loc[shown[one] == shown[one].iloc[0], "trial"])
        shown = runs[runs["trial"].isin(trials)].groupby("label").filter(lambda own: len(own) == len(trials))
    shown = shown[shown["label"].isin(shown["label"].unique()[:MAX_METHODS])]
    left_out = listed(sorted(set(labels) - set(shown["label"])), "; ", most=4)
    return shown, f"On {describe_trials(shown)}." + (f" Not shown: {left_out}." if left_out else "")


def panels(runs: pd.DataFrame, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """One for each method."""
    labels = runs["label"].unique()
    columns = min(columns, len(labels))
    rows = math.ceil(len(labels) / columns)
    figure = Figure((width * columns + 0.8, height * rows + 0.6))
    figure.suptitle(describe_trials(runs))
    titles = [textwrap.fill(label, int(12 * width)) for label in labels]
    return figure, [figure.add_subplot(rows, columns, at, title=title) for at, title in enumerate(titles, 1)]


def legend_below(figure: Figure, handles: dict[str, Any]) -> None:
    """Outside the figure, which is saved with room for it, so that it takes nothing from the panels."""
    labels = [textwrap.fill(label, 40) for label in handles]
    columns = max(1, int(14 * figure.get_figwidth()) // (6 + min(40, max(map(len, labels)))))
    figure.legend(list(handles.values()), labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns)


def _dot_chart(labels: Sequence[str], columns: int) -> tuple[Figure, list[Axes]]:
    """Panels with a line for each label, from the top."""
    labels = [textwrap.fill(label, 45) for label in labels]
    line = 0.1 + 0.15 * max(len(label.splitlines()) for label in labels)
    figure = Figure((min(45, max(map(len, labels))) / 14 + 1 + 2.5 * columns, 0.7 + line * len(labels)))
    axes = list(figure.subplots(1, columns, sharey=True, squeeze=False).flat)
    axes[0].set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    return figure, axes


def differences(tests: pd.DataFrame, looks: Looks) -> Iterator[Drawn]:
    shown = records(tests[tests["pairs"] > 0].sort_values("difference", ascending=False).head(MAX_LINES))
    if not shown:
        return
    figure, [panel] = _dot_chart([f"{test.method} (n={test.pairs})" for test in shown], 1)
    for at, test in enumerate(shown):
        colour = looks[test.method]["color"]
        panel.plot([test.low, test.high], [at, at], color=colour, lw=1.8)
        panel.plot(test.difference, at, "o", color=colour, mfc=colour if test.p_holm < LEVEL else "white", mew=1.4)
    panel.axvline(0, color="0.3", lw=0.8, zorder=1)
    panel.axvspan(-shown[0].margin, shown[0].margin, color="0.88", lw=0, zorder=0)
    panel.set_xlabel(textwrap.fill(f"{against(tests)}, points", 40))
    caption = (
        "The mean paired difference and its 95% interval. A filled dot shows a difference after Holm's correction, "
        f"which the intervals do not have. The band is the margin. {len(shown)} of {len(tests)} comparisons are drawn."
    )
    yield Drawn("differences", against(tests), caption, figure)


def scores_by_method(blocks: pd.DataFrame, looks: Looks) -> Iterator[Drawn]:
    measures = [key for key in ("op", "bwt", "fwt") if blocks[key].notna().any()]
    every = means(blocks, measures)
    rows = records(every.head(MAX_LINES))
    if len(rows) < 2:
        return
    figure, axes = _dot_chart([row.method for row in rows], len(measures))
    for measure, panel in zip(measures, axes, strict=True):
        for at, row in enumerate(rows):
            values = blocks.loc[(blocks["label"] == row.label) & (blocks["block"] == row.block), measure]
            panel.plot(values, [at + 0.3] * len(values), "|", color="0.45", ms=4)
            panel.errorbar(getattr(row, measure), at, xerr=getattr(row, f"{measure}_std"), **looks[row.label])
            if at and row.block != rows[at - 1].block:  # other orders and seeds
                panel.axhline(at - 0.5, color="0.3", lw=0.8)
        panel.set_xlabel(measure.upper())
    caption = f"{len(rows)} of Table 1's {len(every)} rows, with a tick for each run. Bars show {SPREAD}."
    yield Drawn("methods", "The methods side by side", caption, figure)


def chart(name: str, title: str, points: pd.DataFrame, looks: Looks, **axes: str) -> Drawn:
    """A line for each `series`, through its runs' mean `x` and `y` for each value of `at`. Without `x`, it is level."""
    (shown, caption), figure, lines = shared_runs(points), Figure((6.5, 3.6)), dict[str, Any]()
    panel = figure.add_subplot(title=describe_trials(shown), **axes)
    for series, rows in means(shown, ["x", "y"], by=["series", "at"]).groupby("series", sort=False):
        look = looks[rows["label"].iloc[0]]
        if rows["x"].notna().any():
            lines[str(series)] = panel.errorbar(rows["x"], rows["y"], rows["y_std"], elinewidth=0.6, **look)
        else:
            lines[str(series)] = panel.axhline(rows["y"].iloc[0], ls="--", color=look["color"])
    panel.locator_params(axis="x", integer=True, min_n_ticks=1)
    legend_below(figure, lines)
    return Drawn(name, title, f"Bars show {SPREAD}. {caption}", figure)


def curves(runs: pd.DataFrame, looks: Looks) -> Iterator[Drawn]:
    tasks, axes = len(runs["tasks"].iloc[0]), {"xlabel": "tasks learned", "ylabel": "mean score"}

    def after(learned: int, runs: pd.DataFrame, columns: slice) -> pd.DataFrame:
        """Joint training has learned all tasks after its one stage, and has no point on the way."""
        y = runs["scores"].map(lambda scores: scores[min(learned, len(scores) - 1), columns].mean())
        exists = (runs["stages"].map(len) == tasks) | (learned in (0, tasks))
        return runs.assign(series=runs["label"], at=learned, x=learned, y=y.where(exists))

    if runs["average"].notna().any():
        points = pd.concat(after(learned, runs, slice(learned)) for learned in range(1, tasks + 1))
        yield chart("curves", "Mean score of the tasks learned so far", points, looks, **axes)
    for number, (_, alike) in enumerate(runs[runs["held_out"].map(bool)].groupby("held_out_checksums"), 1):
        name = f"held_out_{number}".removesuffix("_1")
        points = pd.concat(after(learned, alike, slice(tasks, None)) for learned in range(tasks + 1))
        yield chart(name, f"Mean score on held-out {listed(alike['held_out'].iloc[0])}", points, looks, **axes)


def cost(runs: pd.DataFrame, looks: Looks) -> Iterator[Drawn]:
    if runs["replay_tokens"].notna().all():
        points = runs.assign(series=runs["label"], at=0, x=runs["replay_tokens"] / 1000, y=runs["op"])
        yield chart("cost", "OP against replay", points, looks, xlabel="thousands of replayed tokens", ylabel="OP")


def task_figures(runs: pd.DataFrame) -> Iterator[Drawn]:
    """Each task's score along one order, with a panel for each method."""
    shown, caption = shared_runs(runs, one="order")
    title = "The score of each task after each stage"
    yield Drawn("scores", title, f"Means over seeds. A blank cell was not evaluated. {caption}", _matrices(shown))
    yield from _forgetting("forgetting", shown, caption)
    seeds = runs[runs["order"] == shown["order"].iloc[0]].groupby("label").size()
    if not (more := runs[runs["label"].map(seeds) > shown["seed"].nunique()]).empty:
        yield from _forgetting("forgetting_more_seeds", *shared_runs(more, one="order"))


def _over_seeds(runs: pd.DataFrame) -> Iterator[tuple[list[str], np.ndarray, np.ndarray]]:
    """For each method its stages, and the mean and spread by stage and task. The untrained model may come first."""
    for _, own in runs.groupby("label", sort=False):
        seeds = np.stack([scores[:, : len(own["tasks"].iloc[0])] for scores in own["scores"]])
        start = int(np.isnan(seeds[:, 0]).any())
        spread = seeds.std(axis=0, ddof=1) if len(seeds) > 1 else np.full(seeds.shape[1:], np.nan)
        yield [UNTRAINED, *own["stages"].iloc[0]][start:], seeds.mean(axis=0)[start:], spread[start:]


def _name_ticks(axis: Any, names: Sequence[str]) -> None:
    if len(names) <= MAX_NAMED_TASKS + 1:
        slant = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if axis.axis_name == "x" else {}
        # A long name loses its middle, since names often differ only at the end.
        axis.set_ticks(range(len(names)), [it if len(it) <= 20 else f"{it[:10]}…{it[-9:]}" for it in names], **slant)


def _matrices(runs: pd.DataFrame) -> Figure:
    tasks = runs["tasks"].iloc[0]
    side = 1.9 + 0.2 * min(len(tasks), MAX_NAMED_TASKS)
    figure, axes = panels(runs, 4, side, side)
    for panel, (stages, scores, _) in zip(axes, _over_seeds(runs), strict=True):
        image = panel.imshow(scores, vmin=0, vmax=100)
        _name_ticks(panel.xaxis, tasks)
        _name_ticks(panel.yaxis, stages)
        if len(tasks) <= MAX_NAMED_TASKS and len(axes) * scores.size <= 3000:  # more take long, and nobody reads them
            for stage, task in np.argwhere(~np.isnan(scores)):
                colour, text = "k" if scores[stage, task] > 55 else "w", f"{scores[stage, task]:.0f}"
                panel.text(task, stage, text, ha="center", va="center", size=7, color=colour, in_layout=False)
    figure.supylabel("after learning")
    figure.supxlabel("task")
    figure.colorbar(image, ax=axes, label="score", shrink=min(0.8, 2.5 / figure.get_figheight()), fraction=0.04)
    return figure


def _forgetting(name: str, runs: pd.DataFrame, caption: str) -> Iterator[Drawn]:
    runs = runs[runs["stages"].map(len) > 1]
    if runs.empty:
        return
    tasks, lines = runs["tasks"].iloc[0], {}
    figure, axes = panels(runs, 4, 2.2 + 0.09 * min(len(tasks), MAX_NAMED_TASKS), 2.4)
    for panel, (stages, scores, spread) in zip(axes, _over_seeds(runs), strict=True):
        x = np.arange(len(stages))
        for at, task in enumerate(tasks):
            learned, colour = at + len(stages) - len(tasks), COLOURS[at % len(COLOURS)]
            later = x[learned:], scores[learned:, at], spread[learned:, at]
            lines[task] = panel.errorbar(*later, color=colour, marker="o", ms=3.5, elinewidth=0.6)
            panel.plot(x[: learned + 1], scores[: learned + 1, at], ".:", color=colour, ms=3, lw=1)
        panel.set(ylim=(-4, 104))
        _name_ticks(panel.xaxis, stages)
    figure.supylabel("score")
    figure.supxlabel("after learning")
    legend_below(figure, lines)
    note = "Means over seeds, with their standard deviation. A line is dotted before its task is trained, and breaks"
    title = "Each task's score as later tasks are learned"
    yield Drawn(name, title, f"{note} where it was not evaluated. {caption}", figure)
