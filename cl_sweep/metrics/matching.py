"""Metrics by which an answer is right or wrong. With several references, any one will do."""

import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

# A small letter has to stand alone or before a mark, or "a cat" would be option A.
OPTION = re.compile(r"[\s(\[*]*(?:([A-Z])(?![A-Za-z0-9]|['\u2019-][A-Za-z])|([a-z])(?=[)\]:*]|\.?[ \t]*(?:\n|$)|\. ))")
NUMBER = re.compile(
    r"""
    (?P<sign>(?<![\w)%])[-\u2212][$€£]?)?  # between two terms, a dash is no sign
    (?P<value>
        \d+/[1-9]\d*(?![.,]?\d)
        | (?:\d{1,3}(?:,\d{3})+(?!\d) | \d+) (?:\.\d+)? (?:[eE][-+]?\d{1,3}\b)?
        | (?<![\w.])\.\d+
    )
    """,
    re.VERBOSE | re.ASCII,
)
FINAL_MARK = "####"  # GSM8K's
MAX_DIGITS = 4000  # Python refuses to convert much longer numbers


def exact_match(output: str, references: Sequence[str]) -> float:
    return 100.0 * (folded(output) in map(folded, references))


def exact_match_no_punctuation(output: str, references: Sequence[str]) -> float:
    """As Natural Instructions, O-LoRA and SAPT match."""
    return 100.0 * (without_punctuation(output) in map(without_punctuation, references))


def identical(output: str, references: Sequence[str]) -> float:
    return 100.0 * (output in references)


def choice(output: str, references: Sequence[str]) -> float:
    return _same_part(option_letter, output, references)


def final_number(output: str, references: Sequence[str]) -> float:
    return _same_part(last_number, output, references)


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().casefold())


def without_punctuation(text: str) -> str:
    return " ".join(text.lower().translate(str.maketrans("", "", string.punctuation)).split())


def option_letter(text: str) -> str | None:
    match = OPTION.match(text)
    return (match[1] or match[2]).upper() if match else None


def last_number(text: str) -> Fraction | None:
    """The first number after ####, or else the last one."""
    _, mark, rest = text.partition(FINAL_MARK)
    numbers = list(NUMBER.finditer(rest))[:1] if mark else []
    numbers = numbers or list(NUMBER.finditer(text))
    if not numbers or len(numbers[-1]["value"]) > MAX_DIGITS:
        return None
    return Fraction(numbers[-1]["value"].replace(",", "")) * (-1 if numbers[-1]["sign"] else 1)


def _same_part(part_of: Callable[[str], Any], output: str, references: Sequence[str]) -> float:
    """A reference that has no such part, as "Wednesday" among sums, has to be matched whole."""
    given, wanted = part_of(output), map(part_of, references)
    return max(
        exact_match(output, [reference]) if part is None else 100.0 * (given == part)
        for reference, part in zip(references, wanted, strict=True)
    )
