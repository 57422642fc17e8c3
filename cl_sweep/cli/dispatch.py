"""Finds the command that was typed, and turns its errors into a message and an exit code."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from cl_sweep.console import log_to_console, show
from cl_sweep.errors import UserError, did_you_mean, explain

log = logging.getLogger(__name__)

COMMANDS = ("tune", "check", "doctor", "tables", "export", "status", "stage", "inspect")


def main(argv: Sequence[str] | None = None) -> int:
    log_to_console()
    try:
        command, arguments = _split(list(sys.argv[1:] if argv is None else argv))
        # Imported here, so that each command loads only the libraries that it needs.
        return import_module(f"cl_sweep.cli.{command}").main(arguments)
    except BrokenPipeError:  # Hydra prints its completions itself
        return 0
    except (UserError, OSError) as error:
        log.error("%s", explain(error))
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        show(end="")  # what is still buffered, such as --help


def _split(words: list[str]) -> tuple[str, list[str]]:
    if not words or "=" in words[0]:
        return "run", words
    if words[0] in COMMANDS:
        return words[0], words[1:]
    if hint := did_you_mean(words[0], COMMANDS):
        raise UserError(f"There is no command '{words[0]}'.{hint}")
    return "run", words
