"""The result that a worked answer ends in: a number's value, or else an expression as it is written."""

import re
from fractions import Fraction
from typing import NamedTuple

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
        (r"\\(?:left|right)\b|\\[!,;$%]|\^\{\\circ\}|\^\\circ|°", ""),
        (r"(?<!\\)\\[()\[\]]", "$"),
        (r"\\\\|\\ |~|&|\\end\{\w+\*?\}", " "),
        (r"\\approx", "="),
        (r"\{,\}", ","),
        (r"\\(?:text|textbf|mbox|mathbf|mathrm)\{([^{}]*)\}", r" \1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(\\sqrt|\^) ?(\d+)", r"\1{\2}"),
        (r"(?<=\d) +(?=\\frac)", ""),
        (r"(?<![\d}])\\frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),  # not in a mixed number
    )
]
# An option's letter, a name or a sum before the result. The left side of an equation is none of these.
LEAD_IN = re.compile(r"\A\s*(?:\([A-E]\)(?=\s*\d)|(?:[A-Za-z_ :]+|(?:[^A-Za-z=,]|\\times|\\cdot|\\div)+)=)")
# Most single letters are variables.
UNIT = re.compile(r"(?<=[\d}]) +((?:[ghlmsCFL]|(?!thousand|[mb]illion)[A-Za-z][A-Za-z./ ]+)(?:\^\{\d\})?)\Z")
IN_A_POWER = re.compile(r"(?<=[A-Za-z]\^\{)")  # the 2 of m^2 is no result
FORMULA = re.compile(r"\$[^$]*\$")


class Result(NamedTuple):
    value: Fraction | str
    unit: str = ""

    def agrees_with(self, other: "Result") -> bool:
        return self.value == other.value and (self.unit == other.unit or not (self.unit and other.unit))


def final_answer(text: str) -> Result | None:
    """What is in the last box; or the first number after ####; or the last number, with any LaTeX around it."""
    for pattern, replacement in SPELLINGS:
        text = pattern.sub(replacement, text)
    if boxed := _last_box(text).strip():
        return _whole(boxed)
    text = BOX.sub(" ", text)  # empty, or cut off
    numbers = [it for it in NUMBER.finditer(text) if not IN_A_POWER.match(text, it.start())]
    mark = text.find(FINAL_MARK)
    marked = [it for it in numbers if it.start() > mark >= 0]
    if not numbers:
        return None
    number = marked[0] if marked else numbers[-1]
    start, end = number.span()
    term = re.split(r"[\s$=#]", text[:start])[-1] + number[0] + re.split(r"[\s$]", text[end:])[0].rstrip(".,")
    formulas = [it[0].rpartition("=")[2] for it in FORMULA.finditer(text) if it.start() < start < it.end()]
    expression = next((it for it in (*formulas, term) if re.search(r"[\\^]", it)), None)
    return _whole(expression) if expression else Result(_value(number))


def _last_box(text: str) -> str:
    *before, rest = BOX.split(text)
    depth = 0
    for at, character in enumerate(rest if before else ""):
        depth += (character == "{") - (character == "}")
        if depth < 0:
            return rest[:at]
    return ""


def _whole(expression: str) -> Result:
    bare = " ".join(re.sub("[$€£%]", "", LEAD_IN.sub("", expression)).split())
    unit = UNIT.search(bare)
    bare = bare[: unit.start()] if unit else bare.removesuffix(".")
    number = NUMBER.fullmatch(bare.replace("- ", "-"))
    value = _value(number) if number else re.sub(r"(?<!\d) | (?!\d)", "", bare)
    return Result(value, re.sub("[. ]", "", unit[1].lower()).removesuffix("s") if unit else "")


def _value(number: re.Match[str]) -> Fraction | str:
    if len(number["value"]) > MAX_DIGITS:
        return number[0]
    return Fraction(number["value"].replace(",", "")) * (-1 if number["sign"] else 1)
