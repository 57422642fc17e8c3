"""Continual-learning methods, a file for each, and the public names that they are written with.

Nothing here imports torch, so a method's settings are checked before any model loads. A `_target_` is part of a run's
hash: never move a method's class.
"""

from typing import TYPE_CHECKING, Any

from cl_sweep.config.fields import Count, NonNegative, Positive, Share, Whole
from cl_sweep.data.encoding import Example
from cl_sweep.errors import UserError
from cl_sweep.methods.interface.method import Method
from cl_sweep.methods.interface.model import Model, Weights
from cl_sweep.methods.interface.task import Task

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = Any  # for annotations only

__all__ = [
    "Count",
    "Example",
    "Method",
    "Model",
    "NonNegative",
    "Positive",
    "Share",
    "Task",
    "Tensor",
    "UserError",
    "Weights",
    "Whole",
]
