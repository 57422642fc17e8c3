"""One call of a method's hook: what an update in it would use, and the account of the passes made in it."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cl_sweep.data.encoding import Example
from cl_sweep.methods.interface.task import Step, Task
from cl_sweep.seeds import derive_seed
from cl_sweep.store.costs import Cost

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


@dataclass(frozen=True)
class UpdateHooks:
    """The method's part in each update."""

    penalty: Callable[[], "Tensor | None"] = lambda: None
    edit_gradient: Callable[["Tensor"], None] = lambda gradient: None
    after_update: Callable[["Tensor"], None] = lambda gradient: None


@dataclass
class HookCall:
    task: Task
    kind: str  # "train" or "replay" for a step, and otherwise the hook's name
    position: tuple[int, ...]  # tells it from the task's other calls of that kind
    step: int
    optimizer: "Optimizer"
    lr: float
    hooks: "UpdateHooks"
    costs: dict[str, Cost]
    memory: Container[Example]
    batch: Sequence[Example] = ()

    loss: "Tensor | None" = None  # what the next update reports
    updates: list[Step] = field(default_factory=list)
    batch_update: int | None = None  # which update follows the gradient that stands for the step
    has_seen_batch: bool = False
    logged: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    open_swaps: int = 0  # `using` blocks inside which the optimiser's own weights are in place
    seeds_drawn: int = 0
    gradient_examples: Counter[str] = field(default_factory=Counter)  # by account
    other_seconds: float = 0.0

    @property
    def is_step(self) -> bool:
        return self.kind in ("train", "replay")

    @property
    def dropout_seed(self) -> int:
        """For the batch's own gradient. It is the same in every method, whatever other passes they make."""
        return derive_seed(self.task.seed, "dropout", self.kind, self.task.name, *self.position)

    def new_seed(self) -> int:
        self.seeds_drawn += 1
        return derive_seed(self.dropout_seed, self.seeds_drawn)

    def batch_loss(self) -> float | None:
        """The loss on the step's batch, with any penalty. None if the method took no gradient for the step."""
        if self.batch_update is None:
            return None
        if self.batch_update < len(self.updates):
            return self.updates[self.batch_update].loss
        assert self.loss is not None
        return self.loss.item()

    def count_gradient(self, examples: Sequence[Example]) -> bool:
        """True if this gradient stands for the step: the first on its batch or, until then, on altered copies."""
        accounts = [self._count_example(example) for example in examples]
        has_batch = self.holds_batch(examples)
        is_first = self.batch_update is None and self.is_step and (self.kind in accounts or not self.batch)
        stands_for_step = is_first or (has_batch and not self.has_seen_batch)
        self.has_seen_batch |= has_batch
        if stands_for_step:
            self.batch_update = len(self.updates)
        return stands_for_step

    def holds_batch(self, examples: Sequence[Example]) -> bool:
        return any(example in self.batch for example in examples)

    def _count_example(self, example: Example) -> str:
        if example.task in self.task.earlier or (example not in self.batch and example in self.memory):
            account = "replay"
        elif self.gradient_examples[self.kind] < len(self.batch):
            account = self.kind
        else:
            account = "method"
        self.costs[account].tokens += example.length
        self.gradient_examples[account] += 1
        return account

    def count_other(self, tokens: int, seconds: float) -> None:
        cost = self.costs["method"]
        cost.steps += 1
        cost.tokens += tokens
        cost.seconds += seconds
        self.other_seconds += seconds

    def close(self, seconds: float) -> None:
        """A GPU computes gradients in the background, so their time is shared out by the number of examples."""
        own = self.kind if self.is_step else "method"
        shares = self.gradient_examples or Counter([own])
        for account, examples in shares.items():
            self.costs[account].seconds += (seconds - self.other_seconds) * examples / shares.total()
        if self.is_step:
            self.costs[own].steps += 1
