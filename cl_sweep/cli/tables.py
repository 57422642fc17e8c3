"""`tables`, which is also analysis/make_tables.py."""

import argparse
import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from cl_sweep.cli.arguments import Parser, output_folders
from cl_sweep.config.fields import text_encoding
from cl_sweep.console import show
from cl_sweep.errors import UserError
from cl_sweep.files import user_path
from cl_sweep.metrics.registry import EXACT_MATCHES, SCORERS, find_scorer
from cl_sweep.provenance import PACKAGE
from cl_sweep.report.collect import listed
from cl_sweep.report.comparisons import Question, baseline_rows
from cl_sweep.report.finished import Run
from cl_sweep.report.folders import read_folders
from cl_sweep.report.groups import make_groups
from cl_sweep.report.output import report_files, table_files, write_files
from cl_sweep.report.render import as_text
from cl_sweep.report.rescoring import Rescoring
from cl_sweep.report.scores_csv import read_score_files
from cl_sweep.report.sections import make_section
from cl_sweep.report.studies import STUDIES_FILE, read_studies
from cl_sweep.report.tables.differences import UNITS
from cl_sweep.store.folder import find_runs

# Only a checkout has them.
STUDIES = PACKAGE.parent / "analysis" / "results"


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if not options.paths and not Path("outputs").exists() and STUDIES.is_dir():
        raise _no_runs([Path("outputs")])
    paths = output_folders(options.paths)
    if paths is None:
        raise UserError("`tables` takes folders and CSV files, not a sweep's settings. Name the folder of its runs.")
    out = options.out or _default_out(paths[0])
    if len(paths) > 1 or not (paths[0] / STUDIES_FILE).is_file():
        _make_tables(paths, options, out)
        return 0
    for name, (own_paths, study) in read_studies(paths[0]).items():
        show(f"==== {name} ====\n")
        _make_tables(own_paths, _parse(arguments, study.options), out / name)
        show()
    return 0


def _make_tables(paths: Sequence[Path], options: argparse.Namespace, out: Path) -> None:
    runs, problems = _read(paths, options)
    if not runs:
        for problem in problems:
            show(problem)
        raise _no_runs(paths)
    groups = make_groups(runs)
    if options.baseline and not any(baseline_rows(group, options.baseline) for group in groups):
        choices = listed((f"'{run.label}'" for run in runs), most=30)
        raise UserError(f"No run is of the method --baseline {options.baseline}. Choose from {choices}.")
    if options.measure == "fwt" and all(run.measured["fwt"] is None for run in runs):
        raise UserError("No run has the scores that --measure fwt needs. Make the runs with eval.matrix=all.")

    question = Question(options.baseline, options.measure, options.margin, options.unit)
    sections = [make_section(group, question, options.published) for group in groups]
    files = report_files(sections, problems) if options.report else {}
    for section in sections:
        show(f"== {section.group.name} ==\n")
        show("".join(f"{as_text(table)}\n\n" for table in section.tables[: 1 if options.brief else None]), end="")
        _show_lines(section.group.problems)
    _show_lines(problems)
    write_files(out, files | table_files(sections, problems), paths)
    more = ", with figures and report.html" if options.report else "; --report adds figures and report.html"
    show(f"Markdown, LaTeX and CSV are in {out}{more}.")


def _no_runs(paths: Sequence[Path]) -> UserError:
    message = f"There is no finished run in {', '.join(map(str, paths))}. Name a folder of runs, or a scores CSV."
    if STUDIES.is_dir():
        studies = STUDIES.relative_to(Path.cwd()) if STUDIES.is_relative_to(Path.cwd()) else STUDIES
        message += f"\nFor the studies that come with cl_sweep, name {shlex.quote(str(studies))} and add --report."
    return UserError(message)


def _parse(arguments: list[str], defaults: dict[str, object] | None = None) -> argparse.Namespace:
    parser = Parser("tables", "Turns finished runs, or a CSV file of scores, into tables. See docs/analysis.md.")
    add = parser.add_argument
    add("paths", nargs="*", metavar="FOLDER_OR_CSV", help="default: outputs")
    add(
        "--out",
        type=user_path,
        metavar="DIR",
        help="default: `tables` in or beside the first input",
    )
    add("--report", action="store_true", help="also draw the figures and write report.html")
    add("--brief", action="store_true", help="print Table 1 only; the files have all tables")
    add("--published", action="store_true", help="show published figures in Table 1 and the λ grid, labelled as such")
    add(
        "--baseline", metavar="METHOD", help="what the methods are compared with: a name or a label (default: baseline)"
    )
    add("--measure", choices=["op", "bwt", "fwt"], default="op", help="what is compared (default: op)")
    add("--margin", type=float, default=1.0, metavar="POINTS", help="of the equivalence test (default: 1)")
    add(
        "--unit",
        choices=list(UNITS),
        default="pair",
        help="of replication: an order with a seed (default), or an order",
    )
    add("--rescore", action="store_true", help="evaluate the stored predictions again; run folders are not changed")
    add("--metric", metavar="NAME", help=f"evaluate them by one of {', '.join(SCORERS)}, or by my_module.my_function")
    add("--references", choices=["best", "first"], help="evaluate them against the best or the first reference")
    add("--normalize", choices=list(EXACT_MATCHES), help="evaluate them with an exact match that ignores this")
    add("-cd", "--config-dir", action="append", default=[], type=user_path, metavar="DIR", help="holds your own metric")
    add("--merge", action="store_true", help="put the CSV files in one set of tables; they must share one setting")
    add("--encoding", type=text_encoding, default="utf-8-sig", help="of CSV files (default: UTF-8)")
    parser.set_defaults(**defaults or {})
    options = parser.parse_intermixed_args(arguments)
    if not 0 < options.margin < math.inf:
        parser.error(f"--margin {options.margin:g} should be a number of points above 0")
    return options


def _rescoring(options: argparse.Namespace) -> Rescoring | None:
    if not (options.rescore or options.metric or options.references or options.normalize):
        return None
    sys.path += [str(folder.resolve()) for folder in options.config_dir]
    if options.metric:
        find_scorer(options.metric)
    return Rescoring(options.metric, options.normalize, options.references == "first", tuple(options.config_dir))


def _read(paths: Sequence[Path], options: argparse.Namespace) -> tuple[list[Run], list[str]]:
    # Overlapping arguments name a run once, which is no duplicate.
    folders = {folder.path.resolve(): folder for path in paths if path.is_dir() for folder in find_runs(path)}
    rescoring = _rescoring(options)
    runs, problems = read_folders(list(folders.values()), rescoring)
    files = list(dict.fromkeys(path for path in paths if not path.is_dir()))
    if files and rescoring:
        raise UserError(f"{files[0]} holds no predictions to score again. Name run folders, or leave that option out.")
    more_runs, more_problems = read_score_files(files, options.encoding, options.merge)
    return runs + more_runs, problems + more_problems


def _default_out(first: Path) -> Path:
    if first.is_dir() and not (first / "result.json").exists():
        return first / "tables"
    return first.parent / f"{first.name if first.is_dir() else first.stem}-tables"


def _show_lines(lines: Sequence[str]) -> None:
    if lines:
        show("\n".join(lines), end="\n\n")
