"""Tab completion, by Hydra's plug-ins for bash, zsh and fish."""

import os
import shlex
import sys
from contextlib import suppress

from cl_sweep.cli.dispatch import COMMANDS
from cl_sweep.cli.settings import composer_of, settings_parser
from cl_sweep.compose.composer import Composer
from cl_sweep.compose.files import PRIMARY, explained
from cl_sweep.compose.overrides import parse_axes
from cl_sweep.console import show
from cl_sweep.errors import UserError

PROGRAM = "cl-sweep"
BEFORE_A_PATH = ("-cd", "--config-dir", "-cp", "--config-path")


def complete(arguments: list[str]) -> int:
    if any(argument.startswith("query=") for argument in arguments):
        with suppress(UserError, ValueError):  # half a command line gets no suggestions, and no error
            _suggest(arguments, os.environ.get("COMP_LINE", ""))
        return 0
    if not arguments:
        raise UserError(f'Name your shell, as in: eval "$({PROGRAM} -sc install=bash)". There are zsh and fish too.')
    sys.argv[0] = PROGRAM  # whose name Hydra gives to the shell
    with explained(), Composer().files.hydra() as hydra:
        hydra.shell_completion(PRIMARY, arguments)
    return 0


def _suggest(arguments: list[str], line: str) -> None:
    start, _, word = line[: int(os.environ.get("COMP_POINT") or len(line))].rpartition(" ")
    words = shlex.split(start)[1:]
    if not words:
        show("".join(f"{command}\n" for command in COMMANDS if command.startswith(word)), end="")
    elif words[0] in ("tables", "export") or words[-1] in BEFORE_A_PATH:
        return  # the shell then offers files
    if word.startswith("-"):
        return
    options, _ = settings_parser("", "").parse_known_intermixed_args(words)
    composer = composer_of(options)
    # Hydra cannot compose our command lines, such as lambda=2, so it gets the config of the earlier words.
    axes = parse_axes([setting for setting in options.settings if "=" in setting], composer.options)
    config = composer.compose([axis[0] for axis in axes.values() if axis[0].value != "all"]).config
    del config["hydra"]
    os.environ["COMP_LINE"] = f"{PROGRAM} {word}"
    with explained(), composer.files.hydra(config) as hydra:
        hydra.shell_completion(PRIMARY, arguments)
