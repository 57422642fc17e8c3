"""The arguments of the commands that take a sweep's settings."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from cl_sweep.cli.arguments import Parser
from cl_sweep.compose.composer import GROUPS, Composer
from cl_sweep.compose.grid import Grid, expand
from cl_sweep.files import user_path

log = logging.getLogger(__name__)

OTHER_OPTIONS = {"lambda": ", or any number from 0 up", "order": ", or all in a sweep"}


def settings_parser(command: str, description: str, metavar: str = "key=value") -> Parser:
    parser = Parser(command, description, add_help=False)
    add = parser.add_argument
    add("settings", nargs="*", metavar=metavar, help="a group's option, or any key that --cfg job shows")
    add("-h", "--help", action="store_true", help="show this help")
    add("-m", "--multirun", action="store_true", help="sweep over values such as a,b or range(1,4)")
    add(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of your own options",
        type=_folder,
    )
    add("-cn", "--config-name", metavar="NAME", help="a primary config of your own, in one of those folders")
    add("-cp", "--config-path", metavar="DIR", type=_folder, help="a --config-dir whose config.yaml is the primary one")
    parser.set_defaults(command="")
    return parser


def parse(parser: Parser, arguments: Sequence[str]) -> argparse.Namespace:
    options = parser.parse_intermixed_args(arguments)
    options.command = f"{parser.prog} {shlex.join(arguments)}".rstrip()
    if options.help:
        composer = composer_of(options)
        own = sorted(
            {path.parent.name for folder in composer.files.folders for path in folder.glob("[!.]*/[!.]*.yaml")}
        )
        lines = [
            f"  {group:<11} {', '.join(composer.options(group))}{OTHER_OPTIONS.get(group, '')}"
            for group in dict.fromkeys([*GROUPS, *own])
        ]
        parser.epilog = "\n".join(["groups:", *lines])
        parser.print_help()
        parser.exit()
    return options


def composer_of(options: argparse.Namespace) -> Composer:
    config_name = options.config_name or ("config" if options.config_path else None)
    return Composer(config_dirs(options), config_name, options.command)


def config_dirs(options: argparse.Namespace) -> list[Path]:
    return [folder for folder in (options.config_path, *options.config_dir) if folder]


def grid_of(options: argparse.Namespace) -> Grid:
    """For the commands that take several values without --multirun."""
    return warned(expand(composer_of(options), options.settings, options.multirun or None))


def warned(grid: Grid) -> Grid:
    for warning in grid.warnings:
        log.warning("%s", warning)
    return grid


def _folder(text: str) -> Path:
    return user_path(text).resolve()
