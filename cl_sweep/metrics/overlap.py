"""Metrics that give credit for part of an answer. With several references, the best one counts."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import Any

from cl_sweep.metrics.matching import exact_match, without_punctuation

# Py150 masks the literals of its code.
BARE_LITERALS = {"<NUM_LIT>": "0", "<STR_LIT>": "", "<CHAR_LIT>": ""}
LITERAL_WITH_VALUE = re.compile(r"<(?:STR|NUM|CHAR)_LIT:(.*?)>", re.DOTALL)


def rouge_l(output: str, references: Sequence[str]) -> float:
    """As the published benchmarks score: `rouge_score` keeps a-z and 0-9 only."""
    return _best_rouge(_rouge_scorer(any_script=False), output, references)


def rouge_l_unicode(output: str, references: Sequence[str]) -> float:
    # An answer of nothing but symbols has no words to compare.
    return exact_match(output, references) or _best_rouge(_rouge_scorer(any_script=True), output, references)


def rouge_l_trace(output: str, references: Sequence[str]) -> float:
    """As TRACE scores, with the package `rouge`: distinct words, case and all, with the reference as the hypothesis."""
    from rouge import Rouge

    def against(reference: str) -> float:
        if not (output.strip(".") and reference.strip(".")):  # the package fails on a text with no sentence
            return 0.0
        # It recurses once for each word of two sentences.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), len(output.split()) + len(reference.split()) + 1000))
        return 100.0 * Rouge(metrics=["rouge-l"]).get_scores(reference, output)[0]["rouge-l"]["f"]

    return max(map(against, references))


def token_f1(output: str, references: Sequence[str]) -> float:
    """SQuAD's F1, on words in lower case without punctuation and articles."""

    def words(text: str) -> Counter[str]:
        return Counter(re.sub(r"\b(a|an|the)\b", " ", without_punctuation(text)).split())

    def f1(given: Counter[str], wanted: Counter[str]) -> float:
        if not (given and wanted):
            return 100.0 * (given == wanted)
        return 200.0 * (given & wanted).total() / (given.total() + wanted.total())

    return max(f1(words(output), words(reference)) for reference in references)


def edit_similarity(output: str, references: Sequence[str]) -> float:
    """CodeXGLUE's and TRACE's measure: fuzzywuzzy's ratio, which is difflib's in whole points."""

    def unmasked(code: str) -> str:
        for mask, value in BARE_LITERALS.items():
            code = code.replace(mask, value)
        return LITERAL_WITH_VALUE.sub(r"\1", code)

    def ratio(given: str, wanted: str) -> float:
        # From 200 characters on, difflib skips frequent ones, so equal texts need not reach 100.
        return 100.0 if given == wanted else float(round(100 * SequenceMatcher(None, given, wanted).ratio()))

    return max(ratio(unmasked(output), unmasked(reference)) for reference in references) if output else 0.0


def _best_rouge(scorer: Any, output: str, references: Sequence[str]) -> float:
    return 100.0 * max(scorer.score(reference, output)["rougeL"].fmeasure for reference in references)


class _AnyScriptTokenizer:
    """Words in any script; one character at a time where a script has no spaces. English is stemmed as usual."""

    UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

    def __init__(self, english: Any) -> None:
        import regex

        self.english = english
        self.word = regex.compile(rf"[{self.UNSPACED}]|(?:(?![{self.UNSPACED}])[\p{{L}}\p{{N}}\p{{M}}])+")

    def tokenize(self, text: str) -> list[str]:
        words = self.word.findall(unicodedata.normalize("NFKC", text).casefold())
        return [token for word in words for token in (self.english.tokenize(word) if word.isascii() else [word])]


@cache
def _rouge_scorer(any_script: bool) -> Any:
    # Imported late because NLTK is slow to load. Naming the tokenizer stops absl from taking over logging.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    english = DefaultTokenizer(use_stemmer=True)
    return RougeScorer(["rougeL"], tokenizer=_AnyScriptTokenizer(english) if any_script else english)
