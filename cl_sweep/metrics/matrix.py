"""The summaries of a score matrix, in which `scores[k][i]` is task i after stage k."""

from collections.abc import Sequence
from statistics import fmean

ScoreMatrix = Sequence[Sequence[float | None]]


def overall_performance(scores: ScoreMatrix) -> float:
    """OP: the mean score over all tasks after the last."""
    if not scores or len(scores[-1]) < len(scores):
        raise ValueError("OP needs a last row with a score for every task")
    return fmean(_scored(scores, len(scores) - 1, task) for task in range(len(scores[-1])))


def backward_transfer(scores: ScoreMatrix) -> float | None:
    """BWT: the mean change of the earlier tasks since each was learned; None for a single stage."""
    last = len(scores) - 1
    if last < 1:
        return None
    return fmean(_scored(scores, last, task) - _scored(scores, task, task) for task in range(last))


def forward_transfer(scores: ScoreMatrix, zero_shot: Sequence[float]) -> float | None:
    """Zero-shot FWT: the mean gain of a task over the untrained model, just before it is learned."""
    if len(scores) < 2:
        return None
    return fmean(_scored(scores, task - 1, task) - zero_shot[task] for task in range(1, len(scores)))


def _scored(scores: ScoreMatrix, stage: int, task: int) -> float:
    score = scores[stage][task] if task < len(scores[stage]) else None
    if score is None:
        raise ValueError(f"task {task + 1} has no score after stage {stage + 1}")
    return score
