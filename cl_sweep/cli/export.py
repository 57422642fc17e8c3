"""`export`: copies of runs that can be published, and that `tables` reads as it does the originals."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from cl_sweep.cli.arguments import Parser
from cl_sweep.console import counted, show
from cl_sweep.errors import UserError
from cl_sweep.files import user_path, write_json
from cl_sweep.report.exports import add_to_export, find_stored, public_result
from cl_sweep.report.reading import read_folders
from cl_sweep.store.folder import RunFolder

AMENDED = dict.fromkeys(["tags", "label", "relabelled", "warnings"])  # what a later command may change
LOCAL_PATH = re.compile(r'"(~?/[^"]+)"')


def main(arguments: list[str]) -> int:
    parser = Parser("export", "Copies finished runs' results and traces, with no task text, weights or paths.")
    parser.add_argument("source", type=user_path, metavar="FOLDER", help="holds the runs")
    parser.add_argument("target", type=user_path, metavar="TARGET", help="gets the copies, in the same subfolders")
    parser.add_argument("--no-traces", action="store_true", help="leave out the traces, which some figures need")
    options = parser.parse_args(arguments)
    source, target = options.source.resolve(), options.target.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise UserError(f"One of {source} and {target} holds the other, so runs would count twice. Change the target.")

    runs, problems = read_folders(find_stored(source))
    show("".join(f"{problem}\n" for problem in problems), end="")
    if not runs:
        raise UserError(f"There is no finished run in {options.source}. Name a folder of runs.")
    root = source.parent if source.is_file() or RunFolder(source).is_finished else source
    originals = {target / run.folder.path.relative_to(root): run.folder for run in runs if run.folder}
    results = {place: public_result(original.read_result()) for place, original in originals.items()}
    for copy in find_stored(target):
        if copy.path in results:
            _check_replaceable(copy, results[copy.path])

    studies: dict[Path, dict[str, RunFolder]] = defaultdict(dict)
    for place, original in originals.items():
        if RunFolder(place).is_finished:  # a line beside this copy would count twice
            write_json(RunFolder(place).result_path, results[place])
        else:
            studies[place.parent][place.name] = original
    for study, by_name in studies.items():
        add_to_export(study, by_name, with_traces=not options.no_traces)
    # Tables tell methods apart by their settings, so these have to stay.
    for path in dict.fromkeys(LOCAL_PATH.findall(json.dumps(list(results.values())))):
        show(f"Warning: the copies hold {path}, from a plug-in's settings or summary.")
    show(f"{counted(len(results), 'run')} exported to {options.target}.")
    return 0


def _check_replaceable(copy: RunFolder, result: dict[str, Any]) -> None:
    if copy.config_path.exists():
        raise UserError(f"{copy.path} is a run's own folder, and would be overwritten. Choose another target.")
    readable, _ = read_folders([copy])
    if not readable or public_result(copy.read_result()) | AMENDED != result | AMENDED:
        raise UserError(f"{copy.path.parent} has another result of {copy.path.name}. Delete it, or change the target.")
