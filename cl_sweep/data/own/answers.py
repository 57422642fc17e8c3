"""From a task's answers to its metric, its labels, and the one spelling in which each answer is read."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from statistics import fmean
from string import ascii_uppercase as LETTERS

from cl_sweep.console import counted
from cl_sweep.data.own.examples import SAVED_ANSWERS
from cl_sweep.data.own.records import RecordReader
from cl_sweep.data.tasks import Remarks, TextExample
from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import EXACT_MATCHES, MAX_LABELS, Metric, normalized
from cl_sweep.metrics.scorers import folded, option_letter, without_punctuation

MAX_GUESSED_LABELS, MAX_LABEL_WORDS = 50, 5
SAMPLED_ROWS, SAMPLED_ANSWERS = 10_000, 2000
NEARLY_ALL, MANY = 0.9, 0.3
# What each exact match makes of a text before it compares. `identical` takes it as typed.
FOLDS = {"exact_match": folded, "exact_match_no_punctuation": without_punctuation}

# The forms of an answer. A padded number is 3.0, 2.50 or NumPy's 1.000e+00, but not 007.
PADDED_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d*)\.\d*0|\d(?:\.\d+)?[eE][-+]\d\d)", re.ASCII)
NUMBER = r"\A-?\d+(?:\.\d+)?(?:[eE][-+]\d\d)?\Z"
AMOUNT, ANSWER_IS = r"[-\u2212]?\$?\d[\d,]*(?:[./]\d+)?", r"(?i:answer(?: is|:| is:))\s*"
FINAL_NUMBER = rf"####\s*{AMOUNT}|\\boxed\{{|{ANSWER_IS}[$*]*{AMOUNT}[^\w\\]*\Z"
OPTION = r"\A\(?(?:[A-J](?:[).:,]+\s|[ \t]*\n|[).]?\Z)|[B-HJ] |[a-j][).:]\s)"
RESULT = rf"####|\\boxed|\w.*{ANSWER_IS}[^\n]{{1,60}}\Z|\s{AMOUNT}\.?\Z|{ANSWER_IS}\(?[A-J](?:[).:,\n]|\Z)"
SYMBOLS = r"[=+*^<>\\{}\[\]|]|(?<!\w)[-\u2212]\d|\w\(|\w_\w"

Splits = dict[str, list[TextExample]]  # the first settles the metric and the labels


def letter_the_choices(splits: Splits, asked: str | None, remarks: Remarks) -> None:
    """An answer that is a choice's index becomes its letter."""
    questions, key = [row for rows in splits.values() for row in rows if row.choices], remarks.key("choice_answer")
    counts = Counter(way for row in questions for way in _ways_to_name_a_choice(row))
    fits = [way for way in ("from_0", "from_1", "text") if counts[way] == len(questions)]
    if not questions or asked == "text" or (not asked and fits == ["text"]):
        return
    if not asked and 2 * counts["index"] <= len(questions):
        if counts["none"]:
            remarks.warn(f"names no choice by letter, index or text in {counted(counts['none'], 'answer')}")
        return
    if not asked and "text" in fits:
        raise UserError(f"Each answer of {remarks.task} could be an index or a choice. Set {key} to {fits[0]} or text.")
    if not asked and len(fits) > 1:
        remarks.warn("has answers that could count its choices from 0, as they are read, or from 1", "choice_answer")
    first = int((asked or max(("from_0", "from_1"), key=counts.__getitem__))[-1])
    remarks.note(f"reads an answer as the index of a choice, from {first}, and gives it its letter", "choice_answer")

    def letter(row: TextExample, answer: str) -> str:
        letters = {str(first + at): LETTERS[at] for at in range(len(row.choices))}
        if letters and _plain(answer) not in letters:
            raise UserError(f"{row.where}: {answer[:40]!r} is no index of a choice. Correct the row, or set {key}.")
        return letters.get(_plain(answer), answer)

    for rows in splits.values():
        rows[:] = [replace(row, references=tuple(letter(row, it) for it in row.references)) for row in rows]


def settle_metric(
    splits: Splits, reader: RecordReader, normalize: str | None, is_label_column: bool
) -> tuple[Metric, tuple[str, ...]]:
    """The metric and the labels. Answers that the metric cannot tell apart get one spelling."""
    main, asked, remarks = next(iter(splits.values())), reader.task.metric, reader.remarks
    fold = FOLDS.get(as_normalized("exact_match" if asked in (None, "choice") else str(asked), normalize, splits))
    plain = _plain if fold else str

    def key(answer: str) -> str:
        return fold(_plain(answer)) if fold else answer

    spellings, answers = _spellings(main, key), {row.references[0] for row in main}
    listed = {key(label): plain(label) for label in reader.listed_labels()}
    if listed and (unlisted := sorted(answer for answer in answers if key(answer) not in listed)):
        raise UserError(f"{reader.task.labels_file} lacks the label {unlisted[0]!r} of the train file. Add it.")
    are_letters = any(row.choices for row in main) and answers <= set(LETTERS)
    is_short = [len(row.references[0].split()) <= MAX_LABEL_WORDS for row in main]
    are_few = all(is_short) and len(spellings) <= min(MAX_GUESSED_LABELS, len(main) / 2)
    has_labels = bool(listed) or are_letters or are_few or (is_label_column and len(spellings) <= MAX_LABELS)

    are_classes = has_labels or (is_label_column and (2 * len(spellings) <= len(main) or fmean(is_short) >= NEARLY_ALL))
    metric, reason = (asked, "was set") if asked else _choose_metric(splits, are_classes, remarks)
    remarks.note(f"is scored by {metric}, which {reason}", "metric")
    if _share(main, SAVED_ANSWERS) >= MANY:
        remarks.warn("has answers that look like lists saved as text. For alternatives, call the column answers")
    is_one_letter = metric == "choice" and all(re.fullmatch("[A-Za-z]", answer) for answer in answers)
    if not (metric in EXACT_MATCHES.values() or is_one_letter):
        return "rouge_l_unicode" if metric == "rouge_l" else metric, ()
    labels = listed or ({it: plain(typed[0]) for it, typed in spellings.items()} if has_labels else {})
    if labels:
        _check_labels(splits, labels, key, remarks)
    if fold:
        _respell(splits, labels, key, remarks)
    return metric, tuple(labels.values() if listed else sorted(labels.values()))


def as_normalized(metric: Metric, normalize: str | None, splits: Splits) -> Metric:
    samples = (list(dict.fromkeys(row.references[0] for row in rows))[:SAMPLED_ANSWERS] for rows in splits.values())
    return normalized(metric, normalize, (_plain(answer) for sample in samples for answer in sample))


def _choose_metric(splits: Splits, has_labels: bool, remarks: Remarks) -> tuple[Metric, str]:
    main = next(iter(splits.values()))
    is_padded = any(PADDED_NUMBER.fullmatch(it) for rows in splits.values() for row in rows for it in row.references)
    # Only for ASCII, since a whole Chinese sentence has no spaces either.
    single_words = sum(row.references[0].isascii() and len(row.references[0].split()) == 1 for row in main)
    choices = sum("text" in _ways_to_name_a_choice(row) for row in main if row.choices)
    if has_labels:
        return "exact_match", "suits labels"
    if is_padded and _share(main, NUMBER) >= NEARLY_ALL and not _share(main, r"\A0\d+\Z"):
        return "final_number", "matches 3 with 3.0"
    if max(single_words, choices) >= NEARLY_ALL * len(main):
        return "exact_match", "suits single words and the texts of choices"
    if _share(main, FINAL_NUMBER) >= NEARLY_ALL:
        return "final_number", "suits answers that end in a marked number"
    if _share(main, rf"{OPTION}|\A\(?[A-J]\s") >= NEARLY_ALL and _share(main, OPTION) >= MANY:  # "A" may be a word
        return "choice", "suits answers that begin with an option's letter"
    if _share(main, r"\A[\W\d_]+\Z") >= NEARLY_ALL:
        return "exact_match", "suits numbers and symbols"
    sample = main[:SAMPLED_ROWS]
    echoes = sum(it.references[0] != it.input and _words(it.references[0]) == _words(it.input) for it in sample)
    if _share(main, SYMBOLS) >= MANY or echoes >= MANY * len(sample):
        remarks.warn("is scored by ROUGE-L, which is blind to the signs, symbols and case of its answers", "metric")
    elif _share(main, RESULT) >= MANY:
        remarks.warn("is scored by ROUGE-L, but its answers seem to hold a result, which counts as one word", "metric")
    return "rouge_l", "suits free text"


def _check_labels(splits: Splits, labels: dict[str, str], key: Callable[[str], str], remarks: Remarks) -> None:
    main = next(iter(splits.values()))
    counts = Counter(key(row.references[0]) for row in main)
    # A header that was read as a row, a total or a typing error; or NaN and its like among numbers.
    odd = {labels[it] for it, count in counts.items() if count == 1 and len(main) >= 5 * len(labels)}
    odd |= {labels[it] for it in counts if not re.match(NUMBER, labels[it])} if _share(main, NUMBER) > 0.5 else set()
    odd |= {"-1"} if 0 < counts[key("-1")] < len(main) / 20 and key("0") in counts else set()  # `datasets` has no label
    if odd:
        remarks.note(f"has these odd labels: {', '.join(sorted(odd)[:20])}")
        remarks.warn(f"has {counted(len(odd), 'label')} that may be a slip: used once, a rare -1, or no number")
    for split, rows in splits.items():
        answers = {row.references[0] for row in rows}
        unknown = sorted(answer for answer in answers if key(answer) not in labels)
        if len(unknown) == len(answers) and not any(row.choices for row in rows):
            raise UserError(f"{rows[0].where}: this file shares no label with train. Spell them alike, or remove it.")
        if unknown:
            remarks.note(f"is scored on labels that train lacks: {', '.join(unknown[:20])}")
            remarks.warn(f"has {counted(len(unknown), 'label')} in {split} that train lacks")


def _respell(splits: Splits, labels: dict[str, str], key: Callable[[str], str], remarks: Remarks) -> None:
    """An evaluated file that spells a label in one other case throughout is left as it is."""
    for number, rows in enumerate(splits.values()):
        usual = {
            answer: labels.get(it, typed[0])
            for it, typed in (_spellings(rows, key) if labels else {}).items()
            for answer in typed
            if number == 0 or len(typed) > 1 or _plain(answer) != answer
        }
        for at, row in enumerate(rows):
            if (references := tuple(_plain(usual.get(it, it)) for it in row.references)) != row.references:
                rows[at] = replace(row, references=references)
                remarks.note("spells equal answers in one way, as 3 for 3.0; metric=identical keeps them as typed")


def _spellings(rows: Sequence[TextExample], key: Callable[[str], str]) -> dict[str, list[str]]:
    """Each answer's spellings, the most common first. Of equally common ones, that is a composed one in lower case."""
    counts, spellings = Counter(row.references[0] for row in rows), defaultdict(list)
    for answer in sorted(counts, key=lambda it: (counts[it], unicodedata.is_normalized("NFC", it), it), reverse=True):
        spellings[key(answer)].append(answer)
    return spellings


def _ways_to_name_a_choice(row: TextExample) -> list[str]:
    answer, choices = _plain(row.references[0]), row.choices
    ways = ["text"] if folded(answer) in (folded(_plain(choice)) for choice in choices) else []
    if re.fullmatch(r"-?[0-9]{1,3}", answer):
        ways += ["index", *(f"from_{first}" for first in (0, 1) if 0 <= int(answer) - first < len(choices))]
    return ways or ["letter" if option_letter(answer) in tuple(LETTERS[: len(choices)]) else "none"]


def _share(rows: Sequence[TextExample], pattern: str) -> float:
    """Of the first rows, those whose answer has this form. Of a long answer, only its ends are read."""
    answers = [row.references[0] for row in rows[:SAMPLED_ROWS]]
    ends = (answer if len(answer) < 400 else f"{answer[:200]}\n{answer[-200:]}" for answer in answers)
    return sum(bool(re.search(pattern, text)) for text in ends) / len(answers)


def _plain(text: str) -> str:
    """Without the zeros that a spreadsheet or pandas puts after a number's point."""
    if not PADDED_NUMBER.fullmatch(text):
        return text
    whole, _, decimals = f"{Decimal(text):f}".partition(".")
    return f"{whole}.{decimals.rstrip('0')}".removesuffix(".")


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
