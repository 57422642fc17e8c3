"""Scores of single answers, from 0 to 100, and the summaries of a score matrix."""

from cl_sweep.metrics.matrix import backward_transfer, forward_transfer, overall_performance
from cl_sweep.metrics.registry import SCORERS, score_answer

__all__ = ["SCORERS", "backward_transfer", "forward_transfer", "overall_performance", "score_answer"]
