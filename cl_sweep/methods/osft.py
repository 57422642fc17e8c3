"""OSFT: Nayak et al., "Sculpting Subspaces", ICLR 2026, arXiv 2504.07097.

There is no adapter. Before each task, each attention and MLP matrix is split by its singular values,

    W = U_h Σ_h V_hᵀ + U_l Σ_l V_lᵀ,

where the top share `frozen` of them stays as it is. U_l, Σ_l and V_l train, with their gradients kept out of the top:

    ∇U_l <- (I - U_h U_hᵀ) ∇U_l,      ∇V_l <- (I - V_h V_hᵀ) ∇V_l

Departures: this is the authors' library, with one share for all layers, and Adam's step is not projected. The paper's
share follows each layer's importance, and its projection keeps the cross terms. Nothing but the factors trains.
Their share of 0.5 forgets all on the demo, and their guide has 0.75.
"""

import math
from dataclasses import dataclass

from cl_sweep.methods import Method, Model, Share, Task, Tensor


@dataclass
class Osft(Method):
    frozen: Share = 0.85

    restarts_adapter = True

    def trained_rank(self, rank: int) -> int:
        return max(1, rank - math.floor(round(self.frozen * rank, 9)))

    def begin_task(self, model: Model, task: Task) -> None:
        self.tops, factors = [], []
        for layer in model.factors():
            u, s, v = layer.W.detach().svd()
            k = len(s) - len(layer.s)
            self.tops.append((u[:, :k].clone(), v[:, :k].clone()))
            factors.append((u[:, k:], s[k:], v[:, k:]))
        model.set_factors(factors)

    def edit_gradient(self, model: Model, gradient: Tensor) -> None:
        for layer, (top_u, top_v) in zip(model.factors(gradient), self.tops, strict=True):
            layer.U.sub_(top_u @ (top_u.T @ layer.U))
            layer.V.sub_(top_v @ (top_v.T @ layer.V))
