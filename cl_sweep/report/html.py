"""report.html, which holds every table and figure and needs no other file, and the figures as files of their own."""

import html
import io
import warnings
from base64 import b64encode
from collections.abc import Iterator, Sequence

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from cl_sweep.report import figures
from cl_sweep.report.output import Section
from cl_sweep.report.runs import records
from cl_sweep.report.timing.figures import lambda_figure, trace_figures
from cl_sweep.store.folder import slug


def report_files(sections: Sequence[Section], problems: Sequence[str]) -> dict[str, bytes]:
    """Drawing may add to a group's problems, so it comes before they are shown."""
    looks = figures.method_looks(pd.concat(section.group.runs for section in sections))
    files, chapters = dict[str, bytes](), []
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        # The largest first, but a tuning's grid after all results.
        for section in sorted(sections, key=lambda it: (it.group.runs["on_holdout"].any(), -len(it.group.runs))):
            pictures = []
            for number, stream in enumerate(section.group.runs["stream"].unique(), 1):
                for name, title, caption, figure in draw(section, stream, looks):
                    stem, images = f"{section.folder}figures/{number}-{slug(stream)}-{name}", _saved(figure)
                    files |= {f"{stem}.{kind}": content for kind, content in images.items()}
                    png = b64encode(images["png"]).decode()
                    pictures.append({"stream": stream, "title": title, "caption": caption, "png": png})
            chapters.append((section, records(section.tests), pictures))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("cl_sweep.report", "."), autoescape=True)
    templates.globals["escape"] = html.escape
    page = templates.get_template("report.html").render(chapters=chapters, problems=problems)
    return files | {"report.html": page.encode()}


def draw(section: Section, stream: str, looks: figures.Looks) -> Iterator[figures.Drawn]:
    runs, blocks, tests = section.group.runs, section.blocks, section.tests
    runs = runs[runs["stream"] == stream]
    if not tests.empty:
        yield from figures.differences(tests[tests["stream"] == stream], looks)
    yield from figures.scores_by_method(blocks[blocks["stream"] == stream], looks)
    yield from figures.curves(runs, looks)
    yield from figures.task_figures(runs)
    yield from trace_figures(runs, section.group.problems)
    yield from lambda_figure(runs, looks)
    yield from figures.cost(runs, looks)


def _saved(figure: Figure) -> dict[str, bytes]:
    """As PNG and PDF. Both are cut to all that is drawn, so that no name or legend is clipped."""
    figure.draw_without_rendering()  # the layout takes most of the time, so it is made once
    figure.set_layout_engine("none")
    box, files = figure.get_tightbbox().padded(0.1), {"png": io.BytesIO(), "pdf": io.BytesIO()}
    for kind, file in files.items():
        figure.savefig(file, format=kind, dpi=150, bbox_inches=box, metadata={"CreationDate": None})
    return {kind: file.getvalue() for kind, file in files.items()}
