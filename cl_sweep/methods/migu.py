"""MIGU: Du, Cheng, Luo, Qiu, Huang, Cheung, Cheng and Fu, Findings of EMNLP 2024, arXiv 2406.17245.

For each trained matrix, n_j is the sum over a step's tokens of |output j|. The gradient of the rows with the smallest
n_j, a share `strength` of them, is set to zero. The output of A is A x, and that of B or W the layer's whole output.
Only gradients are masked, so Adam's momentum still moves a masked row.

As in the authors' code, the rows below the interpolated quantile are masked, and the first task is left alone.
`rule=paper` masks floor(strength × rows) rows in every task.

Departures: their code also counts the outputs at padding and at the last token, which predict nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from cl_sweep.methods import Example, Method, Model, Share, Tensor


@dataclass
class Migu(Method):
    strength: Share = 0.7
    rule: Literal["paper", "code"] = "code"
    magnitudes: Sequence[Sequence[Tensor]] = field(default=(), init=False)  # during an update that is masked

    needs_layers = True

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        if not self.strength or (self.rule == "code" and self.task.index == 0):
            model.update(model.gradient(batch))
            return
        with model.summing_outputs(abs) as magnitudes:
            gradient = model.gradient(batch)
        self.magnitudes = magnitudes
        model.update(gradient)
        self.magnitudes = ()

    def edit_gradient(self, model: Model, gradient: Tensor) -> None:
        """Here, the gradient also holds that of another method's penalty."""
        if not self.magnitudes:
            return
        for layer, sums in zip(model.layers(gradient), self.magnitudes, strict=True):
            for matrix, of_rows in zip(layer.matrices, sums, strict=True):
                matrix.mul_(self.kept_rows(of_rows)[:, None])

    def replay(self, model: Model, batch: Sequence[Example], step: int) -> None:
        self.observe(model, batch, step)

    def kept_rows(self, magnitudes: Tensor) -> Tensor:
        if self.rule == "code":
            return magnitudes >= magnitudes.quantile(self.strength)
        masked = math.floor(round(self.strength * len(magnitudes), 9))  # in floats, 0.29 × 100 is below 29
        return magnitudes.argsort(stable=True).argsort() >= masked
