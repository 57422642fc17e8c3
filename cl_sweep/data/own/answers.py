"""From a task's answers to its metric, its labels, and the one spelling that each answer is read in."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from cl_sweep.console import counted
from cl_sweep.data.own.remarks import Remarks
from cl_sweep.data.own.shapes import Row
from cl_sweep.data.own.survey import DISTINCT_ANSWERS_KEPT, TRAITS, Survey, plain_number
from cl_sweep.data.own.values import LETTERS
from cl_sweep.errors import UserError
from cl_sweep.metrics import Metric
from cl_sweep.metrics.matching import folded, without_punctuation
from cl_sweep.metrics.registry import EXACT_MATCHES, MAX_LABELS

MAX_GUESSED_LABELS = 50
MAX_LABEL_WORDS = 5
NEARLY_ALL, MANY = 0.9, 0.3
# What each exact match makes of a text before it compares. `identical` takes it as typed.
FOLDS: dict[Metric, Callable[[str], str]] = {"exact_match": folded, "exact_match_no_punctuation": without_punctuation}


def first_choice_index(surveys: Sequence[Survey], asked: str | None, remarks: Remarks) -> int | None:
    """The index that the answers give the first of a question's choices, or None if they are no indices."""
    counts, key = sum((survey.counts for survey in surveys), Counter[str]()), remarks.key("choice_answer")
    fits = [way for way in ("from_0", "from_1", "text") if counts[way] == counts["choices"]]
    if not counts["choices"] or asked == "text" or (not asked and fits == ["text"]):
        return None
    if not (asked or fits) and 2 * counts["index"] <= counts["choices"]:
        if counts["no choice"]:
            remarks.warn(f"names no choice by letter, index or text in {counted(counts['no choice'], 'answer')}")
        return None
    if not asked and "text" in fits:
        raise UserError(
            f"Each answer of {remarks.task} could be a choice's index or its text.\nSay which: {key}={fits[0]} or text."
        )
    # If neither fits every row, the likelier one will name a row at fault.
    way = asked or max(("from_0", "from_1"), key=counts.__getitem__)
    if not asked and len(fits) > 1:
        remarks.warn(f"has answers that could count its choices from 0, as they are read, or from 1. Set {key}=")
    remarks.note(
        f"reads an answer as the index of a choice, from {way[-1]}, and gives it its letter; {key}= changes that"
    )
    return int(way[-1])


def with_letters(row: Row, first_index: int, key: str) -> Row:
    letters = {str(first_index + at): LETTERS[at] for at in range(len(row.choices))}
    for answer in row.references if letters else ():
        if plain_number(answer) not in letters:
            raise UserError(
                f"{row.where}: {answer[:40]!r} is no index of the {len(letters)} choices, from {first_index}.\n"
                f"Correct the row, or set {key} to from_0, from_1 or text."
            )
    return row._replace(references=tuple(letters.get(plain_number(answer), answer) for answer in row.references))


class Labels:
    """Answers that a metric cannot tell apart are one label, which is spelt as it is most often."""

    def __init__(self, main: Survey, listed: Sequence[str], metric: Metric) -> None:
        self.main, self.fold = main, FOLDS.get(metric)
        self.spellings = self._spellings(main)
        self.by_key = {key: self._usual(counts) for key, counts in self.spellings.items()}
        self.listed = {self.key(label): self.plain(label) for label in listed}
        self.by_key |= self.listed

    def plain(self, answer: str) -> str:
        return plain_number(answer) if self.fold else answer

    def key(self, answer: str) -> str:
        return self.fold(plain_number(answer)) if self.fold else answer

    def exist(self, is_label_column: bool) -> bool:
        """Or else the answers are free text."""
        count, answers = len(self.spellings), self.main.answers
        is_short = all(len(answer.split()) <= MAX_LABEL_WORDS for answer in answers)
        are_letters = self.main.counts["choices"] > 0 and answers.keys() <= set(LETTERS)
        are_few = count <= min(MAX_GUESSED_LABELS, self.main.rows / 2) and is_short
        is_whole = len(answers) < DISTINCT_ANSWERS_KEPT
        return bool(self.listed) or are_letters or (is_whole and (are_few or (is_label_column and count <= MAX_LABELS)))

    def names(self) -> tuple[str, ...]:
        return tuple(self.listed.values() or sorted(self.by_key.values()))

    def strays(self) -> list[str]:
        """Among labels that are numbers, those that are not: NaN or #N/A, say."""
        others = [answer for answer in self.main.answers if not TRAITS["number"].match(answer)]
        are_numbers = len(self.main.answers) - len(others) > 1 and self.main.share("number") > 0.5
        return others if are_numbers and not self.listed else []

    def respellings(self, survey: Survey) -> dict[str, str]:
        """An evaluated file that spells a label in one other case throughout needs none."""
        return {
            answer: label
            for key, counts in self._spellings(survey).items()
            for answer in counts
            if (label := self.by_key.get(key) or self._usual(counts)) != answer
            and (survey is self.main or len(counts) > 1 or self.plain(answer) != answer)
        }

    def _spellings(self, survey: Survey) -> dict[str, Counter[str]]:
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for answer, count in survey.answers.items():
            spellings[self.key(answer)][answer] = count
        return spellings

    def _usual(self, counts: Counter[str]) -> str:
        """Of equally common spellings, a composed one in lower case."""
        return self.plain(max(counts, key=lambda text: (counts[text], unicodedata.is_normalized("NFC", text), text)))


def choose_metric(surveys: Sequence[Survey], has_labels: bool, is_label_column: bool) -> tuple[Metric, str]:
    """With the reason for it. The first survey is of the split that settles it."""
    main = surveys[0]
    if has_labels or is_label_column:
        return "exact_match", "its answers are labels"
    is_padded = any(survey.counts["padded number"] for survey in surveys)
    if is_padded and main.share("number") >= NEARLY_ALL and not main.traits["leading zero"]:
        return "final_number", "its answers are numbers, and 3 has to match 3.0"
    if main.counts["one word"] >= NEARLY_ALL * main.rows:
        return "exact_match", "its answers are single words"
    if main.counts["text"] >= NEARLY_ALL * main.rows:
        return "exact_match", "its answers are among its choices"
    if main.share("final number") >= NEARLY_ALL:
        return "final_number", "its answers end in a marked number"
    if main.share("option or article") >= NEARLY_ALL and main.share("option") >= MANY:
        return "choice", "its answers begin with an option's letter"
    if main.share("no words") >= NEARLY_ALL:
        return "exact_match", "its answers are numbers and symbols"
    return "rouge_l", "its answers are free text"


def warn_of_rouge(main: Survey, remarks: Remarks) -> None:
    """Where ROUGE-L, which counts shared words, would give a wrong answer most of its points."""
    key = remarks.key("metric")
    if main.share("symbols") >= MANY or main.share("the input's words") >= MANY:
        remarks.warn(
            "is scored by ROUGE-L, which is blind to the signs, symbols and case that its answers seem to depend on. "
            f"Set {key} to edit_similarity, identical or, to keep it, rouge_l"
        )
    elif max(map(main.share, ("conclusion", "final number", "marked option"))) >= MANY:
        remarks.warn(
            "is scored by ROUGE-L, but its answers seem to hold a result, which counts no more than any other word. "
            f"Set {key} to final_number, your own metric or, to keep it, rouge_l"
        )


def is_exact(metric: Metric, answers: Counter[str]) -> bool:
    """Whether an answer is right or wrong as a whole, so that the task can have labels."""
    are_letters = all(re.fullmatch("[A-Za-z]", answer) for answer in answers)
    return metric in EXACT_MATCHES.values() or (metric == "choice" and are_letters)
