"""report.html: the findings, then every table and figure, in one file that needs no other."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from cl_sweep.console import counted
from cl_sweep.report.figures.draw import Picture
from cl_sweep.report.findings import findings
from cl_sweep.report.folders import RUN_WARNING
from cl_sweep.report.sections import Section


@dataclass
class Chapter:
    section: Section
    findings: dict[str, list[str]]
    opening: dict[str, Picture]  # by stream
    pictures: list[Picture]  # all others


def as_html(sections: Sequence[Section], pictures: Sequence[Sequence[Picture]], problems: Sequence[str]) -> str:
    templates = Environment(
        loader=PackageLoader("cl_sweep.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"base64": lambda content: b64encode(content).decode(), "counted": counted}
    chapters = sorted(map(_chapter, sections, pictures), key=_place)
    return templates.get_template("report.html").render(
        chapters=chapters,
        warnings=[line for line in problems if line.startswith(RUN_WARNING)],
        left_out=sum(line.startswith("Left out") for line in problems),
        problems=[line for line in problems if not line.startswith(RUN_WARNING)],
    )


def _place(chapter: Chapter) -> tuple[bool, int]:
    """The largest first, but a tuning's grid after all results."""
    runs = chapter.section.group.runs
    return runs[0].setting.get("eval", {}).get("split") == "holdout", -len(runs)


def _chapter(section: Section, pictures: Sequence[Picture]) -> Chapter:
    """A stream opens with its differences or, without a baseline, with its methods side by side."""
    opening: dict[str, Picture] = {}
    for picture in pictures:
        if picture.kind in ("differences", "methods"):
            opening.setdefault(picture.stream, picture)
    others = [picture for picture in pictures if opening.get(picture.stream) is not picture]
    return Chapter(section, findings(section), opening, others)
