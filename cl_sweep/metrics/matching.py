"""Metrics by which an answer is right or wrong. With several references, any one will do."""

import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from cl_sweep.metrics.final_answer import Result, final_answer

# A small letter has to stand alone or before a mark, or "a cat" would be option A.
OPTION = re.compile(r"[\s(\[*]*(?:([A-Z])(?![A-Za-z0-9]|['\u2019-][A-Za-z])|([a-z])(?=[)\]:*]|\.?[ \t]*(?:\n|$)|\. ))")


def exact_match(output: str, references: Sequence[str]) -> float:
    return 100.0 * (folded(output) in map(folded, references))


def exact_match_no_punctuation(output: str, references: Sequence[str]) -> float:
    """As Natural Instructions, O-LoRA and SAPT match."""
    return 100.0 * (without_punctuation(output) in map(without_punctuation, references))


def identical(output: str, references: Sequence[str]) -> float:
    return 100.0 * (output in references)


def choice(output: str, references: Sequence[str]) -> float:
    return _same_part(option_letter, str.__eq__, output, references)


def final_number(output: str, references: Sequence[str]) -> float:
    return _same_part(final_answer, Result.agrees_with, output, references)


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().casefold())


def without_punctuation(text: str) -> str:
    return " ".join(text.lower().translate(str.maketrans("", "", string.punctuation)).split())


def option_letter(text: str) -> str | None:
    match = OPTION.match(text)
    return (match[1] or match[2]).upper() if match else None


def _same_part(
    part_of: Callable[[str], Any], agree: Callable[..., bool], output: str, references: Sequence[str]
) -> float:
    """A reference that has no such part, as "Wednesday" among sums, has to be matched whole."""
    given, wanted = part_of(output), map(part_of, references)
    return max(
        exact_match(output, [reference]) if part is None else 100.0 * (given is not None and agree(given, part))
        for reference, part in zip(references, wanted, strict=True)
    )
