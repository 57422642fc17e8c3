"""A linear predictor that is fitted afresh to all true values so far. There are few, so it is shrunk hard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Inputs = Sequence[float]

# An input that varies by less is constant but for rounding, and gets no weight.
MIN_SPREAD = 1e-9


@dataclass(frozen=True)
class Line:
    intercept: float
    slopes: list[float]

    def __call__(self, rows: Sequence[Inputs]) -> list[float]:
        return (self.intercept + np.array(rows, dtype=float) @ np.array(self.slopes)).tolist()


def fit_line(rows: Sequence[Inputs], truths: Mapping[int, float], shrinkage: float) -> Line:
    """Ridge regression on the rows that have a true value. `shrinkage` counts like so many rows with no effect."""
    seen, values = np.array(rows, dtype=float), np.array(list(truths.values()))
    inputs = seen[list(truths)]
    # The spread of all rows: a few may agree by chance, and would then earn a huge slope.
    centre, spread = inputs.mean(axis=0), seen.std(axis=0)
    spread[spread < MIN_SPREAD] = np.inf
    standard = (inputs - centre) / spread
    system = standard.T @ standard + shrinkage * np.eye(len(centre))
    slopes = np.linalg.solve(system, standard.T @ (values - values.mean())) / spread
    return Line(float(values.mean() - centre @ slopes), slopes.tolist())
