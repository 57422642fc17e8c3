"""N-LoRA: Yang, Ning, Liu, Yao, Tian, Song and Yuan, COLING 2025, arXiv 2410.10179.

IncLoRA with an L1 penalty on each task's update, so that tasks change different entries of a layer:

    loss = CE + strength × the sum over layers of sum |A B|

That r × r product is the one in the authors' code, which gave their scores. The paper has the update itself, B A.

Departures: A B exists for square layers only. In any other, the narrower side is padded with zeros.
"""

from dataclasses import dataclass
from typing import Literal

from cl_sweep.methods import Model, NonNegative, Tensor
from cl_sweep.methods.inclora import IncLora

STRENGTHS = {"code": 0.4, "paper": 1e-4}  # the authors', and ours for a product that is far larger


@dataclass
class NLora(IncLora):
    strength: NonNegative | None = None
    product: Literal["paper", "code"] = "code"

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        strength = STRENGTHS[self.product] if self.strength is None else self.strength
        if not strength:
            return None
        terms = [self.product_of(layer.A, layer.B).abs().sum() for layer in model.layers()]
        return strength * sum(terms[1:], start=terms[0])

    def product_of(self, a: Tensor, b: Tensor) -> Tensor:
        if self.product == "paper":
            return b @ a
        width = min(a.shape[1], len(b))
        return a[:, :width] @ b[:width]
