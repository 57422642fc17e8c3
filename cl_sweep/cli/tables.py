"""`tables`, which is also analysis/make_tables.py."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from cl_sweep.cli.arguments import Parser, output_folders
from cl_sweep.config.fields import text_encoding
from cl_sweep.console import show
from cl_sweep.errors import UserError
from cl_sweep.files import user_path
from cl_sweep.metrics.registry import EXACT_MATCHES, SCORERS, find_scorer
from cl_sweep.report.comparisons import Question, baseline_rows
from cl_sweep.report.exports import RESULTS, TRACES, find_stored
from cl_sweep.report.grouping import make_groups
from cl_sweep.report.output import make_sections, table_files, write_files
from cl_sweep.report.reading import read_folders
from cl_sweep.report.render import as_text
from cl_sweep.report.rescoring import Rescoring
from cl_sweep.report.runs import Run, as_frame, listed
from cl_sweep.report.scores_csv import read_score_files
from cl_sweep.report.studies import STUDIES_FILE, read_studies
from cl_sweep.store.folder import RunFolder

NO_RUNS = (
    "There is no finished run in {}. Name a folder of runs, or a scores CSV.\n"
    "In a clone of cl_sweep, analysis/results has the studies that come with it."
)


def main(arguments: list[str]) -> int:
    options = _parse(arguments, {})
    if not options.paths and not Path("outputs").exists():
        raise UserError(NO_RUNS.format("outputs"))
    paths = output_folders(options.paths)
    if paths is None:
        raise UserError("`tables` takes folders and CSV files, not a sweep's settings. Name the folder of its runs.")
    first = paths[0]
    beside = first.parent / f"{first.name if first.is_dir() else first.stem}-tables"
    out = options.out or (first / "tables" if first.is_dir() and not RunFolder(first).is_finished else beside)
    if len(paths) > 1 or not (first / STUDIES_FILE).is_file():
        _make_tables(paths, options, out)
        return 0
    for name, (inputs, defaults) in read_studies(first).items():
        show(f"\n==== {name} ====\n")
        _make_tables(inputs, _parse(arguments, defaults), out / name)
    return 0


def _parse(arguments: list[str], defaults: dict[str, object]) -> argparse.Namespace:
    parser = Parser("tables", "Turns finished runs, or a CSV file of scores, into tables. See docs/analysis.md.")
    add = parser.add_argument
    add("paths", nargs="*", metavar="FOLDER_OR_CSV", help="default: outputs")
    add("--out", type=user_path, metavar="DIR", help="default: `tables` in or beside the first input")
    add("--report", action="store_true", help="also draw the figures and write report.html")
    add("--brief", action="store_true", help="print Table 1 only; the files have all tables")
    add("--published", action="store_true", help="show published figures in Table 1 and the λ grid, labelled as such")
    add("--baseline", metavar="METHOD", help="the name or label to compare with (default: baseline)")
    add("--measure", choices=["op", "bwt", "fwt"], default="op", help="what is compared (default: op)")
    add("--margin", type=float, default=1.0, metavar="POINTS", help="of the equivalence test (default: 1)")
    add("--unit", choices=["pair", "order"], default="pair", help="of replication (default: an order with a seed)")
    add("--rescore", action="store_true", help="evaluate the stored predictions again; run folders are not changed")
    add("--metric", metavar="NAME", help=f"evaluate them by one of {', '.join(SCORERS)}, or by my_module.my_function")
    add("--references", choices=["first"], help="evaluate them against the first reference only")
    add("--normalize", choices=list(EXACT_MATCHES), help="evaluate them with an exact match that ignores this")
    add("-cd", "--config-dir", action="append", default=[], type=user_path, metavar="DIR", help="holds your own metric")
    add("--merge", action="store_true", help="put the CSV files in one set of tables; they must share one setting")
    add("--encoding", type=text_encoding, default="utf-8", help="of CSV files (default: UTF-8)")
    parser.set_defaults(**defaults)
    options = parser.parse_intermixed_args(arguments)
    if not 0 < options.margin < math.inf:
        parser.error(f"--margin {options.margin:g} should be a number of points above 0")
    return options


def _make_tables(inputs: Sequence[Path | RunFolder], options: argparse.Namespace, out: Path) -> None:
    paths = [it if isinstance(it, Path) else it.path for it in inputs]
    found, problems = _read(inputs, options)
    if not found:
        _show_lines(problems)
        raise UserError(NO_RUNS.format(listed(map(str, paths))))
    runs = as_frame(found)
    groups = make_groups(runs)
    if options.baseline and not any(baseline_rows(group, options.baseline) for group in groups):
        choices = listed((f"'{label}'" for group in groups for label in group.runs["label"]), most=30)
        raise UserError(f"No run is of the method --baseline {options.baseline}. Choose from {choices}.")
    if options.measure == "fwt" and runs["fwt"].isna().all():
        raise UserError("No run has the scores that --measure fwt needs. Make the runs with eval.matrix=all.")

    question = Question(options.baseline, options.measure, options.margin, options.unit)
    sections, files = list(make_sections(groups, question, options.published)), {}
    if options.report:
        from cl_sweep.report.html import report_files  # matplotlib is slow to import

        files = report_files(sections, problems)
    for section in sections:
        shown = section.tables[:1] if options.brief else section.tables
        show("\n\n".join([f"== {section.group.name} ==", *map(as_text, shown)]), end="\n\n")
        _show_lines(section.group.problems)
        files |= table_files(section, problems)
    _show_lines(problems)
    write_files(out, files, paths)
    more = ", with figures and report.html" if options.report else "; --report adds figures and report.html"
    show(f"Markdown, LaTeX and CSV are in {out}{more}.")


def _read(inputs: Sequence[Path | RunFolder], options: argparse.Namespace) -> tuple[list[Run], list[str]]:
    files = [it for it in inputs if isinstance(it, Path) and not it.is_dir() and it.name not in (RESULTS, TRACES)]
    stored = [run for it in inputs if it not in files for run in (find_stored(it) if isinstance(it, Path) else [it])]
    rescoring = None
    if options.rescore or options.metric or options.references or options.normalize:
        if files:
            raise UserError(f"{files[0]} holds no predictions to score again. Name run folders, or drop that option.")
        sys.path += [str(folder.resolve()) for folder in options.config_dir]
        if options.metric:
            find_scorer(options.metric)
        rescoring = Rescoring(options.metric, options.normalize, options.references == "first", (*options.config_dir,))
    # Overlapping arguments name a run once, which is no duplicate.
    runs, problems = read_folders(list({run.path.resolve(): run for run in stored}.values()), rescoring)
    # A scores file need not say which model it is from, so it gets tables of its own unless they are merged.
    files = list(dict.fromkeys(files))
    for together in [files] if options.merge and files else [[file] for file in files]:
        more_runs, more_problems = read_score_files(together, options.encoding)
        runs, problems = runs + more_runs, problems + more_problems
    return runs, problems


def _show_lines(lines: Sequence[str]) -> None:
    if lines:
        show("\n".join(lines), end="\n\n")
