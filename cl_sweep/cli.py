"""The command line. Imports are late, so that each command loads only what it needs."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cl_sweep import __version__
from cl_sweep.arguments import Parser, output_folders
from cl_sweep.console import log_to_console
from cl_sweep.errors import UserError, did_you_mean, explain
from cl_sweep.files import user_path

if TYPE_CHECKING:
    from cl_sweep.sweep.grid import Grid

log = logging.getLogger(__name__)

DESCRIPTION = """\
Takes a LoRA adapter through a stream of tasks, with replay timed by a drift clock.

  python -m cl_sweep experiment=demo                      learn, forget and replay, in minutes on a CPU
  python -m cl_sweep stream=long_seq method=gate          one run
  python -m cl_sweep --multirun cue=kl,perf lambda=2,4    a sweep; on SLURM if a cluster answers
  python -m cl_sweep experiment=table1 dry_run=true       list a sweep's runs, and start none

commands (each has its own --help):
  tables    turn finished runs into tables, statistics and a report
  export    copy scores, costs and provenance, with no task text or weights, for publishing
  status    show where each run stands
  stage     fetch the model and the data that a sweep needs
  inspect   audit a stream's data, without loading weights
"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    commands = {"tables": _tables, "export": _export, "status": _status, "stage": _stage, "inspect": _inspect}
    log_to_console()
    try:
        if arguments and arguments[0] in commands:
            return commands[arguments[0]](arguments[1:])
        if arguments and (hint := did_you_mean(arguments[0], commands)) and "=" not in arguments[0]:
            raise UserError(f"There is no command '{arguments[0]}'.{hint}")
        return _run(arguments)
    except BrokenPipeError:  # as in `status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        log.error("%s", explain(error))
        return 2
    except KeyboardInterrupt:
        return 130


def _run(arguments: list[str]) -> int:
    parser = _settings_parser("", DESCRIPTION)
    parser.add_argument("-c", "--cfg", choices=["job"], help="show the composed config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in the ${...} references")
    parser.add_argument("--version", action="version", version=f"cl_sweep {__version__}")
    options = _parse(parser, arguments)
    grid = _expand(options, options.multirun)
    if options.cfg:
        from omegaconf import OmegaConf

        print("---\n".join(OmegaConf.to_yaml(point.config, resolve=options.resolve) for point in grid.points), end="")
        return 0

    from cl_sweep.sweep.launch import launch

    return launch(grid, options.config_dir)


def _stage(arguments: list[str]) -> int:
    from cl_sweep.sweep.launch import stage

    parser = _settings_parser("stage", "Fetches the model and the data of a sweep, so that its jobs need no network.")
    return stage(_expand(_parse(parser, arguments), multirun=True))


def _inspect(arguments: list[str]) -> int:
    parser = _settings_parser("inspect", "Audits the tasks that a run would see, without loading the model's weights.")
    grid = _expand(_parse(parser, arguments), multirun=True)

    from cl_sweep.audit import audit

    return audit([point.settings for point in grid.points])


def _status(arguments: list[str]) -> int:
    from cl_sweep.runs.folder import find_runs
    from cl_sweep.sweep.status import status_lines, statuses

    description = "Shows where runs stand: those in some folders (default: outputs), or those of a sweep's settings."
    options = _parse(_settings_parser("status", description, "FOLDER | key=value"), arguments)
    if (roots := output_folders(options.settings)) is not None:
        folders = [folder for root in roots for folder in find_runs(root)]
        if not folders:
            raise UserError(f"There are no runs in {', '.join(map(str, roots))}. Name the folder that holds them.")
    else:
        from cl_sweep.sweep.plan import plan_runs

        folders = [run.folder for run in plan_runs(_expand(options, multirun=True).points, download=False)]
    print("\n".join(status_lines(statuses(folders))), flush=True)
    return 0


def _tables(arguments: list[str]) -> int:
    from cl_sweep.analysis.command import tables

    return tables(arguments)


def _export(arguments: list[str]) -> int:
    from cl_sweep.analysis.export import export

    return export(arguments)


def _settings_parser(command: str, description: str, metavar: str = "key=value") -> Parser:
    parser = Parser(command, description, add_help=False)
    parser.add_argument(
        "settings", nargs="*", metavar=metavar, help="a group's option, or any key that --cfg job shows"
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as a,b or range(1,4)")
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], metavar="DIR", help="a folder of your own options",
        type=lambda text: user_path(text).resolve(),
    )  # fmt: skip
    return parser


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        from cl_sweep.sweep.compose import GROUPS, Composer

        composer = Composer(options.config_dir)
        more = {"lambda": ", or any number from 0 up", "order": ", or all in a sweep"}
        lines = [f"  {group:<12}{', '.join(composer.options(group))}{more.get(group, '')}" for group in GROUPS]
        parser.epilog = "\n".join(["groups:", *lines])
        parser.print_help()
        parser.exit()
    return options


def _expand(options: argparse.Namespace, multirun: bool) -> "Grid":
    from cl_sweep.sweep.compose import Composer
    from cl_sweep.sweep.grid import expand

    return expand(Composer(options.config_dir), options.settings, multirun)
