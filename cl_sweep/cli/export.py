"""`export`: copies of run folders that can be published, and that `tables` reads as it does the originals."""

import json
import re
from pathlib import Path
from typing import Any

from cl_sweep.cli.arguments import Parser
from cl_sweep.console import counted, show
from cl_sweep.errors import UserError
from cl_sweep.files import user_path, write_atomically, write_json
from cl_sweep.report.folders import read_folders
from cl_sweep.report.withholding import public_result, public_trace
from cl_sweep.store.folder import RunFolder, find_runs

RENAMED = {"tags": None, "label": None, "relabelled": None}  # what a later command may change
LOCAL_PATH = re.compile(r'"(~?/[^"]+)"')


def main(arguments: list[str]) -> int:
    parser = Parser("export", "Copies finished runs' results and traces, with no task text, weights or paths.")
    parser.add_argument("source", type=user_path, metavar="FOLDER", help="holds the runs")
    parser.add_argument("target", type=user_path, metavar="TARGET", help="gets the copies, in the same subfolders")
    parser.add_argument("--no-traces", action="store_true", help="leave out trace.jsonl, which some figures need")
    options = parser.parse_args(arguments)
    source, target = options.source.resolve(), options.target.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise UserError(
            f"One of {options.source} and {options.target} holds the other, so their runs would count twice. "
            "Choose another target."
        )

    runs, problems = read_folders(find_runs(source))
    show("".join(f"{problem}\n" for problem in problems), end="")
    if not runs:
        raise UserError(f"There is no finished run in {options.source}. Name a folder of runs.")
    copies = {run.folder: _place_of(run.folder, source, target) for run in runs if run.folder}
    results = {original: public_result(original.read_result()) for original in copies}
    for original, copy in copies.items():
        _check_free(copy, results[original])
    for original, copy in copies.items():
        if original.trace_path.is_file() and not options.no_traces:
            write_atomically(copy.trace_path, public_trace(original.trace_path.read_bytes(), original.read_result()))
        write_json(copy.result_path, results[original])
    # Tables tell methods apart by their settings, so these have to stay.
    for path in dict.fromkeys(LOCAL_PATH.findall(json.dumps(list(results.values())))):
        show(f"Warning: the copies hold {path}, from a plug-in's settings or summary.")
    show(f"{counted(len(copies), 'run')} exported to {options.target}.")
    return 0


def _place_of(folder: RunFolder, source: Path, target: Path) -> RunFolder:
    return RunFolder(target / (source.name if folder.path == source else folder.path.relative_to(source)))


def _check_free(copy: RunFolder, result: dict[str, Any]) -> None:
    if copy.config_path.exists():
        raise UserError(f"{copy.path} is a run's own folder, and would be overwritten. Choose another target.")
    if not copy.is_finished:
        return
    readable, _ = read_folders([copy])
    # An earlier release withheld less.
    if not readable or public_result(copy.read_result()) | RENAMED != result | RENAMED:
        raise UserError(f"{copy.path} holds another result of that run. Delete it, or choose another target.")
