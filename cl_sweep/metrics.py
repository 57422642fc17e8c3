"""Scores of single answers (0 to 100), and the summaries of a score matrix."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any, Literal

Metric = Literal["exact_match", "rouge_l", "rouge_l_unicode"]
ScoreMatrix = Sequence[Sequence[float | None]]


def overall_performance(scores: ScoreMatrix) -> float:
    """OP: the mean score over all tasks after the last. `scores[k][i]` is task i after stage k."""
    if not scores or len(scores[-1]) < len(scores):
        raise ValueError("OP needs a last row with a score for every task")
    return fmean(_scored(scores, len(scores) - 1, task) for task in range(len(scores[-1])))


def backward_transfer(scores: ScoreMatrix) -> float | None:
    """BWT: the mean change of the earlier tasks since each was learned; None for a single stage."""
    last = len(scores) - 1
    if last < 1:
        return None
    return fmean(_scored(scores, last, task) - _scored(scores, task, task) for task in range(last))


def _scored(scores: ScoreMatrix, stage: int, task: int) -> float:
    score = scores[stage][task] if task < len(scores[stage]) else None
    if score is None:
        raise ValueError(f"task {task + 1} has no score after stage {stage + 1}")
    return score


def exact_match(output: str, references: Sequence[str]) -> float:
    return 100.0 * (_folded(output) in map(_folded, references))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().casefold())


def rouge_l(output: str, references: Sequence[str]) -> float:
    """As the published benchmarks score: `rouge_score` keeps a-z and 0-9 only."""
    return _best_rouge(_rouge_scorer(any_script=False), output, references)


def rouge_l_unicode(output: str, references: Sequence[str]) -> float:
    # An answer of nothing but symbols has no words to compare.
    return exact_match(output, references) or _best_rouge(_rouge_scorer(any_script=True), output, references)


SCORERS = {"exact_match": exact_match, "rouge_l": rouge_l, "rouge_l_unicode": rouge_l_unicode}


def score_answer(metric: Metric, output: str, references: Sequence[str]) -> float:
    return SCORERS[metric](output, references)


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
