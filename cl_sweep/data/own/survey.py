"""What one pass over a split's rows shows of them."""

import hashlib
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from cl_sweep.data.own.shapes import Row
from cl_sweep.data.own.values import LETTERS, SAVED_ANSWERS
from cl_sweep.data.tasks import input_key
from cl_sweep.metrics.matching import folded, option_letter

DISTINCT_ANSWERS_KEPT = 2000
SAMPLED_ROWS = 10_000

# 3.0, 2.50 and NumPy's 1.000e+00, but not 007.
PADDED_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d*)\.\d*0|\d(?:\.\d+)?[eE][-+]\d\d)", re.ASCII)
_NUMBER = r"[-\u2212]?\$?\d[\d,]*(?:[./]\d+)?"
_CONCLUSION = r"(?:(?i:answer(?: is|:| is:))\s*|\\boxed\{)"
TRAITS = {
    name: re.compile(pattern)
    for name, pattern in {
        "number": r"\A-?\d+(?:\.\d+)?(?:[eE][-+]\d\d)?\Z",
        "leading zero": r"\A0\d+\Z",
        "final number": rf"####\s*{_NUMBER}|\\boxed\{{|{_CONCLUSION}[$*]*{_NUMBER}[^\w\\]*\Z",
        "conclusion": rf"####\s*\S[^\n]*\Z|\w.*{_CONCLUSION}[^\n]{{1,60}}\Z|\s{_NUMBER}\.?\Z",
        "marked option": rf"{_CONCLUSION}\(?[A-J](?:[).:,\n]|\Z)",
        "option": r"\A\(?(?:[A-J](?:[).:,]+\s|[ \t]*\n|[).]?\Z)|[B-HJ] |[a-j][).:]\s)",
        "option or article": r"\A\(?(?:[A-J](?:[).:,]*\s|[).]?\Z)|[a-j][).:]\s)",
        "list in a cell": SAVED_ANSWERS.pattern,
        "symbols": r"[=+*^<>\\{}\[\]|]|(?<!\w)[-\u2212]\d|\w\(|\w_\w",
        "no words": r"\A[\W\d_]+\Z",
    }.items()
}
WORD = re.compile(r"[^\W_]+")


def plain_number(text: str) -> str:
    """Without the zeros that a spreadsheet or pandas puts after the point."""
    if not PADDED_NUMBER.fullmatch(text):
        return text
    whole, _, decimals = f"{Decimal(text):f}".partition(".")
    return f"{whole}.{decimals.rstrip('0')}".removesuffix(".")


class Survey:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = 0
        self.inputs = array("q")  # a hash for each row, to find copies by
        self.answers: Counter[str] = Counter()  # the first distinct ones
        self.counts: Counter[str] = Counter()  # of all rows
        self.traits: Counter[str] = Counter()  # of the first rows
        checksum = hashlib.sha256()
        for row in rows:
            checksum.update(ascii((row.instruction, row.input, row.references)).encode())
            self._add(row)
        self.checksum = checksum.hexdigest()

    def share(self, trait: str) -> float:
        return self.traits[trait] / min(self.rows, SAMPLED_ROWS)

    def _add(self, row: Row) -> None:
        answer, counts = row.references[0], self.counts
        self.rows += 1
        self.inputs.append(hash(input_key(row.instruction, row.input)))
        if answer in self.answers or len(self.answers) < DISTINCT_ANSWERS_KEPT:
            self.answers[answer] += 1
        # Only for ASCII, since a whole Chinese sentence has no spaces either.
        counts["one word"] += answer.isascii() and len(answer.split()) == 1
        counts["padded number"] += any(map(PADDED_NUMBER.fullmatch, row.references))
        counts["several references"] += len(row.references) > 1
        counts["own instruction"] += bool(row.instruction)
        counts["turns left"] += row.has_turns_left
        if row.choices:
            counts.update(["choices", *_ways_to_name_a_choice(answer, row.choices)])
        if self.rows <= SAMPLED_ROWS:
            ends = answer if len(answer) < 400 else f"{answer[:200]}\n{answer[-200:]}"
            self.traits.update(name for name, pattern in TRAITS.items() if pattern.search(ends))
            same_words = WORD.findall(answer.casefold()) == WORD.findall(row.input.casefold())
            self.traits["the input's words"] += same_words and answer != row.input


def _ways_to_name_a_choice(answer: str, choices: tuple[str, ...]) -> list[str]:
    ways = ["text"] if folded(plain_number(answer)) in (folded(plain_number(choice)) for choice in choices) else []
    if re.fullmatch(r"-?[0-9]{1,3}", number := plain_number(answer)):
        ways += ["index", *(f"from_{first}" for first in (0, 1) if 0 <= int(number) - first < len(choices))]
    if option_letter(answer) in tuple(LETTERS[: len(choices)]):
        ways.append("letter")
    return ways or ["no choice"]
