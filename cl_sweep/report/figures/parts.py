"""What the figures are made of: panels, legends, names and bands."""

import math
import textwrap
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

MAX_NAMED_TASKS = 20
CHARACTERS_AN_INCH = 13


class Drawn(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def panels(
    titles: Sequence[str], columns: int, width: float, height: float, **options: Any
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    wrapped = [wrap(title, int(CHARACTERS_AN_INCH * (width - 0.3))) for title in titles]
    for_titles = 0.15 * max(title.count("\n") for title in wrapped)
    figure = Figure((width * columns + 1.2, (height + for_titles) * rows + 1))
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for title, panel in zip(wrapped, axes, strict=False):
        panel.set_title(title)
    for spare in axes[len(titles) :]:
        spare.remove()
    return figure, axes[: len(titles)]


def legend_below(figure: Figure, handles: dict[str, Any]) -> None:
    """Outside the figure, which is saved with room for it, so that it takes nothing from the panels."""
    labels = [wrap(label, 38) for label in handles]
    widths = sorted((max(map(len, label.splitlines())) + 6 for label in labels), reverse=True)
    columns = max(1, bisect(list(accumulate(widths)), 1.1 * CHARACTERS_AN_INCH * figure.get_figwidth()))
    figure.legend(list(handles.values()), labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns)


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width) or " "


def shortened(name: str, width: int = 20) -> str:
    """By its middle, since names often differ only at the end."""
    return name if len(name) <= width else f"{name[: width // 2]}…{name[-(width // 2 - 1) :]}"


def name_ticks(axes: Sequence[Axes], side: Literal["x", "y"], names: Sequence[Sequence[str]]) -> None:
    """`names` has a list for each panel. It is left out where the panel below, or to the left, has the same."""
    grid = axes[0].get_gridspec()
    assert grid is not None
    for at, (panel, own) in enumerate(zip(axes, names, strict=True)):
        axis: Axis
        if side == "x":
            axis, is_repeated = panel.xaxis, at + grid.ncols < len(axes) and names[at + grid.ncols] == own
        else:
            axis, is_repeated = panel.yaxis, at % grid.ncols > 0 and names[at - 1] == own
        if is_repeated:
            axis.set_ticks([])
        elif len(own) <= MAX_NAMED_TASKS + 1:
            angle = 45 if len(own) < 10 else 70
            slant: dict[str, Any] = {"rotation": angle, "ha": "right", "rotation_mode": "anchor"}
            axis.set_ticks(range(len(own)), list(map(shortened, own)), **(slant if side == "x" else {}))


def curve(
    panel: Axes, x: Any, mean: np.ndarray, spread: np.ndarray, color: Any, marker: str = "o", size: float = 5
) -> Any:
    """A line with its band. Both break at a NaN, and a point that stands alone gets a bar for its band."""
    [line] = panel.plot(x, mean, color=color, marker=marker, ms=size, lw=1.3)
    known = np.pad(~np.isnan(mean), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:] & ~np.isnan(spread)
    if not np.isnan(spread).all():
        panel.fill_between(x, mean - spread, mean + spread, color=color, alpha=0.13, lw=0)
    if alone.any():
        panel.vlines(np.asarray(x)[alone], (mean - spread)[alone], (mean + spread)[alone], color=color, alpha=0.4)
    return line
