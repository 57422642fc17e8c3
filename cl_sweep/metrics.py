"""Scores of single answers (0 to 100), and the summaries of a score matrix."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any, Literal

Metric = Literal["exact_match", "rouge_l"]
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
    folded = output.strip().casefold()
    return 100.0 * any(folded == reference.strip().casefold() for reference in references)


def rouge_l(output: str, references: Sequence[str]) -> float:
    return 100.0 * max(_rouge_scorer().score(reference, output)["rougeL"].fmeasure for reference in references)


def score_answer(metric: Metric, output: str, references: Sequence[str]) -> float:
    return {"exact_match": exact_match, "rouge_l": rouge_l}[metric](output, references)


@cache
def _rouge_scorer() -> Any:
    # Imported late because NLTK is slow to load. Naming the tokenizer stops absl from taking over logging.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    return RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
