"""Splits the variance of a difference between two methods into a part from the examples and a part from the seeds.

All runs are evaluated on the same examples, so a task's differences form a table of units by examples:

    difference = mean + unit's effect + example's effect + residual

With n units and m examples, the mean's variance is var(unit) / n + var(example) / m + var(residual) / (n m). The first
term is the seeds' part, and the other two, summed over the tasks, are the examples'. They are estimated as in a
two-way analysis of variance with random effects.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json

from cl_sweep.report.collect import listed
from cl_sweep.report.comparisons import Comparison
from cl_sweep.report.finished import Run
from cl_sweep.report.pairing import Pair

SCORES_ONLY = pyarrow.json.ParseOptions(pa.schema([("score", pa.float64())]), unexpected_field_behavior="ignore")

Shares = dict[str, np.ndarray]  # by task, a number for each example; the tasks' means add up to a measure


@dataclass(frozen=True)
class VarianceSplit:
    examples: float
    seeds: float

    @property
    def examples_share(self) -> float:
        total = self.examples + self.seeds
        return self.examples / total if total > 1e-18 else math.nan


class UnusablePredictions(Exception):
    pass


def split_variance(tasks: Sequence[np.ndarray], weights: Sequence[float]) -> VarianceSplit:
    """Each task has a table of units by examples, with at least two of each. `weights` are the units'."""
    examples = residual = 0.0
    for table in tasks:
        units, size = table.shape
        examples += np.average(table, axis=0, weights=weights).var(ddof=1) / size
        residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
        residual += (residuals**2).sum() / ((units - 1) * (size - 1)) / size
    between_units = np.sum([table.mean(axis=1) for table in tasks], axis=0).var(ddof=1)
    return VarianceSplit(float(examples), float(max(0, between_units - residual) * np.square(weights).sum()))


def split_comparisons(comparisons: Sequence[Comparison], problems: list[str]) -> list[tuple[Comparison, VarianceSplit]]:
    """For each comparison that has two units, and the predictions of all its runs."""
    splits, faults = [], []
    of_baselines: dict[str, Shares] = {}  # each is needed for many comparisons

    def differences(pair: Pair, measure: str) -> Shares:
        run, baseline = pair
        if baseline.source not in of_baselines:
            of_baselines[baseline.source] = _shares(baseline, measure)
        return {task: shares - of_baselines[baseline.source][task] for task, shares in _shares(run, measure).items()}

    for comparison in comparisons:
        paired, measure = comparison.paired, comparison.question.measure
        if len(paired.units) < 2 or not all(run.has_predictions for pair in paired.pairs for run in pair):
            continue
        try:
            units = [[differences(pair, measure) for pair in unit] for unit in paired.units]
        except UnusablePredictions as error:
            faults.append(str(error))
            continue
        tasks = [np.array([np.mean([pair[task] for pair in unit], axis=0) for unit in units]) for task in units[0][0]]
        if all(table.shape[1] > 1 for table in tasks):
            splits.append((comparison, split_variance(tasks, paired.weights)))
    if faults:
        problems.append(
            "Not in the table of variance: comparisons whose predictions are missing, damaged or evaluated by "
            f"another metric, as in {listed(faults, most=1)}."
        )
    return splits


def _shares(run: Run, measure: str) -> Shares:
    last, shares = len(run.stages) - 1, {}
    for at, task in enumerate(run.tasks):
        final = _example_scores(run, last, at)
        if measure == "op":
            shares[task] = final / len(run.tasks)
        elif measure == "bwt":
            shares[task] = (final - _example_scores(run, at, at)) / last
        else:  # the untrained model's scores are the same for both methods, and drop out
            shares[task] = _example_scores(run, at - 1, at) / last if at else np.zeros_like(final)
    return shares


def _example_scores(run: Run, stage: int, task: int) -> np.ndarray:
    assert run.folder is not None
    name = run.tasks[task]
    path = run.folder.predictions_path(stage, task, name)
    scores = _read_scores(path)
    if len(scores) != run.evaluated[name] or not math.isclose(
        scores.mean(), run.scores[stage][task] or 0, abs_tol=1e-6
    ):
        raise UnusablePredictions(path)
    return scores


def _read_scores(path: Path) -> np.ndarray:
    """With Arrow, since a sweep has millions of predictions."""
    try:
        content = path.read_bytes()
        in_one_block = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        return pyarrow.json.read_json(pa.BufferReader(content), in_one_block, SCORES_ONLY)["score"].to_numpy()
    except (OSError, pa.ArrowException) as error:
        raise UnusablePredictions(path) from error
