"""The terminal, and the log lines that go to it. Text is never read as markup."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self._buffer.clear()
        _discard(sys.stdout)


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.ERROR:
            show(f"{self.prefix}Error: {message}", file=sys.stderr)
        elif record.levelno >= logging.WARNING:
            console.print(f"{self.prefix}Warning: {message}", style="yellow")
        elif record.levelno >= logging.INFO:
            console.print(self.prefix + message)


def log_to_console(prefix: str = "") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a λ must not end a run in an ASCII locale
    logger = logging.getLogger("cl_sweep")
    logger.handlers = [ConsoleHandler(prefix)]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logging.getLogger("hydra").setLevel(logging.CRITICAL)  # it logs the errors that it also raises


def show(text: object = "", end: str = "\n", file: TextIO | None = None) -> None:
    """If the reader leaves, as `head` does, the command goes on: it may have runs to make or files to write."""
    try:
        print(text, end=end, file=file, flush=True)
    except BrokenPipeError:
        _discard(file or sys.stdout)


def _discard(output: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())


def aligned(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """Rows as lines of columns: the first few to the left, the numbers after them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if at < text_columns else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
