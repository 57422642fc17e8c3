"""The result that a worked answer ends in: a number's value, or else an expression as it is written."""

import re
from fractions import Fraction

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
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
# In this order, they give one spelling to LaTeX that means the same.
SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:left|right)\b|\\[!,;$%]|\^\{\\circ\}|\^\\circ", ""),
        (r"(?<!\\)\\[ ()\[\]]", " "),
        (r"\{,\}", ","),
        (r"(?<=[\d}])\s*\\(?:text|mbox)\{[^{}]*\}(?:\^\d)?", ""),  # a unit
        (r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}", r"\1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(\\sqrt|\^) ?(\d)(?!\d)", r"\1{\2}"),
        (r"(?<=\d) +(?=\\frac)", ""),
        (r"(?<![\d}])\\frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),  # not in a mixed number
    )
]


def final_answer(text: str) -> Fraction | str | None:
    """What is in the last box; or the first number after ####; or the last number, with any LaTeX around it."""
    for pattern, replacement in SPELLINGS:
        text = pattern.sub(replacement, text)
    if (boxed := _last_box(text)) is not None:
        return _whole(boxed)
    before, mark, rest = text.partition(FINAL_MARK)
    numbers = list(NUMBER.finditer(text, len(before + mark)))[:1] if rest else []
    if not (numbers := numbers or list(NUMBER.finditer(text))):
        return None
    start, end = numbers[-1].span()
    head, tail = re.split(r"[\s$=#]", text[:start])[-1], re.split(r"[\s$]", text[end:])[0].rstrip(".,")
    return _whole(head + text[start:end] + tail) if re.search(r"[\\^]", head + tail) else _value(numbers[-1])


def _last_box(text: str) -> str | None:
    *before, rest = BOX.split(text)
    depth = 0
    for at, character in enumerate(rest if before else ""):
        depth += (character == "{") - (character == "}")
        if depth < 0:
            return rest[:at]
    return None


def _whole(expression: str) -> Fraction | str | None:
    """`x = 5`, `$5` and `5 apples` are 5."""
    bare = re.sub(r"\A\s*[a-z]\s*=|\$|%|(?<=\d)(?: +[a-z]{2,})+\s*\Z", "", expression)
    bare = "".join(bare.split()).removesuffix(".")
    return _value(number) if (number := NUMBER.fullmatch(bare)) else bare


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number["value"]) > MAX_DIGITS:
        return None
    return Fraction(number["value"].replace(",", "")) * (-1 if number["sign"] else 1)
