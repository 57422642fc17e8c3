"""Draws each stream's figures, as PNG and PDF."""

import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from cl_sweep.report.collect import bunch
from cl_sweep.report.figures import methods
from cl_sweep.report.figures.parts import Drawn
from cl_sweep.report.figures.style import STYLE, Look, method_looks
from cl_sweep.report.figures.tasks import task_figures
from cl_sweep.report.rows import Row
from cl_sweep.report.sections import Section
from cl_sweep.report.timing.figures import timing_figures
from cl_sweep.store.folder import slug

DPI = 150


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    stream: str
    kind: str
    title: str
    caption: str
    inches: float  # wide
    png: bytes
    pdf: bytes


def draw_figures(sections: Sequence[Section]) -> list[list[Picture]]:
    """For each section."""
    looks = method_looks([run for section in sections for run in section.group.runs])
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        return [list(_pictures(section, looks)) for section in sections]


def _pictures(section: Section, looks: dict[str, Look]) -> Iterator[Picture]:
    for number, (stream, rows) in enumerate(bunch(section.group.rows, lambda row: row.stream).items(), 1):
        for name, title, caption, figure in stream_figures(section, rows, looks):
            yield Picture(f"{number}-{slug(stream)}-{name}", stream, name, title, caption, *saved(figure))


def stream_figures(section: Section, rows: Sequence[Row], looks: dict[str, Look]) -> Iterator[Drawn]:
    stream = rows[0].stream
    yield from methods.differences([each for each in section.comparisons if each.row.stream == stream], looks)
    yield from methods.scores_by_method([block for block in section.blocks if block.stream == stream], looks)
    yield from methods.curves(rows, looks)
    yield from task_figures(rows)
    yield from timing_figures(rows, looks, section.group.problems)
    yield from methods.cost(rows, looks)


def saved(figure: Figure) -> tuple[float, bytes, bytes]:
    """Its width, and its two files. They are cut to all that is drawn, so that no name or legend is clipped."""
    figure.set_dpi(DPI)
    renderer = FigureCanvasAgg(figure).get_renderer()
    engine = figure.get_layout_engine()
    assert engine is not None
    engine.execute(figure)  # once, for both files: it takes most of the time
    figure.set_layout_engine("none")
    box = figure.get_tightbbox(renderer).padded(0.08)
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, bbox_inches=box)
    figure.savefig(pdf, format="pdf", dpi=DPI, bbox_inches=box, metadata={"CreationDate": None})
    return box.width, png.getvalue(), pdf.getvalue()
