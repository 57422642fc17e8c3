"""Errors that are shown to the user as a line or two, with no traceback."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches

DISK_FULL = "The disk is full{where}. Free some space; the same command then goes on from the last checkpoint."


class UserError(Exception):
    """Something the user can put right. The message names the cause and the way out."""


class Diverged(UserError):
    """Training left the finite numbers, as it would again with the same settings."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    # By its words, since torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


def is_disk_full(error: BaseException) -> bool:
    # safetensors reports it in an error of its own.
    by_words = any(words in str(error) for words in ("No space left on device", "Disk quota exceeded"))
    return by_words or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def explain(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if is_disk_full(error):
        where = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
        return DISK_FULL.format(where=where)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    if is_out_of_memory(error):
        return "Out of memory, even for one example at a time. Lower data.max_input_tokens, or use a smaller model."
    if "does not have a deterministic implementation" in str(error):
        return f"{str(error).split()[0]} is not deterministic on a GPU. Avoid it, or set compute.deterministic=false."
    return f"{type(error).__name__}: {first_line(error)}."
