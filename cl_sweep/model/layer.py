"""One trained layer, as a method sees it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from cl_sweep.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

NEEDS_PAIRS = "needs LoRA's pair A, B in each layer, which adapter=full does not have. Use another method or adapter."


@dataclass(frozen=True)
class Layer:
    """It adds scale × (frozen_B @ frozen_A + B @ A) x to the backbone's output."""

    name: str
    A: "Tensor"  # r × inputs
    B: "Tensor"  # outputs × r
    frozen_A: "Tensor"  # the rows of all frozen A matrices; none until the adapter grows
    frozen_B: "Tensor"

    @property
    def matrices(self) -> tuple["Tensor", ...]:
        return self.A, self.B


class WithoutPair:
    def _refuse(self) -> NoReturn:
        raise UserError(f"The method {NEEDS_PAIRS}")

    A = B = frozen_A = frozen_B = property(_refuse)


@dataclass(frozen=True)
class FullLayer(WithoutPair):
    name: str
    W: "Tensor"  # outputs × inputs

    @property
    def matrices(self) -> tuple["Tensor", ...]:
        return (self.W,)


@dataclass(frozen=True)
class FactoredLayer(WithoutPair):
    name: str
    U: "Tensor"  # outputs × the trained rank
    s: "Tensor"
    V: "Tensor"  # inputs × the trained rank
    rest: "Tensor"  # frozen

    @property
    def W(self) -> "Tensor":
        return self.rest.addmm(self.U * self.s, self.V.T)
