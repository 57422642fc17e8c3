"""`status`: where each run stands."""

from cl_sweep.cli.arguments import output_folders
from cl_sweep.cli.settings import grid_of, parse, settings_parser
from cl_sweep.console import show
from cl_sweep.errors import UserError
from cl_sweep.store.folder import find_runs
from cl_sweep.sweep.plan import plan_runs
from cl_sweep.sweep.status import choosers, status_lines, statuses

DESCRIPTION = "Shows where runs stand: those in some folders (default: outputs), or those of a sweep's settings."


def main(arguments: list[str]) -> int:
    options = parse(settings_parser("status", DESCRIPTION, "FOLDER | key=value"), arguments)
    roots = output_folders(options.settings)
    runs = plan_runs(grid_of(options).points, download=False) if roots is None else []
    if roots is None:
        folders = [run.folder for run in runs]
    else:
        folders = [folder for root in roots for folder in find_runs(root)]
        if not folders:
            raise UserError(f"There are no runs in {', '.join(map(str, roots))}. Name the folder that holds them.")
    show("\n".join(status_lines(statuses(folders), runs)))
    for status in choosers(dict.fromkeys(folder.path.parent for folder in folders)):
        show(f"The job that chooses the winners of `tune`: {status.state}, {status.detail}")
    return 0
