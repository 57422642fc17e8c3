"""Scores of single answers, from 0 to 100, and the summaries of a score matrix."""

from cl_sweep.metrics.matching import exact_match
from cl_sweep.metrics.matrix import backward_transfer, forward_transfer, overall_performance
from cl_sweep.metrics.overlap import rouge_l, rouge_l_unicode
from cl_sweep.metrics.registry import SCORERS, Metric, score_answer

__all__ = [
    "SCORERS",
    "Metric",
    "backward_transfer",
    "exact_match",
    "forward_transfer",
    "overall_performance",
    "rouge_l",
    "rouge_l_unicode",
    "score_answer",
]
