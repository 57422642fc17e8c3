"""O-LoRA: Wang, Chen, Ge, Xia, Bao, Zheng, Zhang, Gui and Huang, Findings of EMNLP 2023, arXiv 2310.14152.

Each task trains a new pair of LoRA matrices beside the frozen pairs of the earlier tasks, and keeps its A orthogonal
to theirs. With A_old the stacked rows of a layer's frozen A matrices, and sums over the layers:

    loss = CE + strength × sum |A_old Aᵀ| + norm_strength × sum (‖A‖ + ‖B‖)

It needs no memory, and is not told the task at test time.

Departures: this is the loss of the authors' code, with absolute values and Frobenius norms that are not squared. Their
script for the long stream changes both strengths from task to task; here they are constant.
"""

from dataclasses import dataclass

from cl_sweep.methods import Model, NonNegative, Tensor
from cl_sweep.methods.inclora import IncLora


@dataclass
class OLora(IncLora):
    strength: NonNegative = 0.5
    norm_strength: NonNegative = 0.0

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        terms = []
        if self.strength and self.task.index > 0:
            terms += [self.strength * (layer.frozen_A @ layer.A.T).abs().sum() for layer in model.layers()]
        if self.norm_strength:
            terms += [self.norm_strength * (layer.A.norm() + layer.B.norm()) for layer in model.layers()]
        return sum(terms[1:], start=terms[0]) if terms else None
