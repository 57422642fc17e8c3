"""The class that every method subclasses. By itself, it is plain sequential training."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

from cl_sweep.data.encoding import Example
from cl_sweep.methods.interface.memory import Memory, NoMemory
from cl_sweep.methods.interface.model import Model, Weights
from cl_sweep.methods.interface.task import Task

if TYPE_CHECKING:
    from torch import Tensor


class Method:
    """A subclass is a dataclass whose fields are its hyper-parameters, and overrides the hooks that it needs.

    Whatever it keeps in its attributes is saved in checkpoints and restored on resuming.
    """

    version: ClassVar[int] = 1  # raised when a fix changes this method's results
    # By these, a run that cannot work is refused before it starts.
    needs_memory: ClassVar[bool] = False
    needs_answers: ClassVar[bool] = False  # which raw text does not have
    needs_pairs: ClassVar[bool] = False  # A and B, which adapter=full does not have
    needs_layers: ClassVar[bool] = False  # whole matrices, which a sharded run does not have
    restarts_adapter: ClassVar[bool] = False  # by `grow`, `reset` or `set_factors`
    compares_weights: ClassVar[bool] = False  # of different tasks, which cannot be combined with such a restart
    weights_by_task: tuple[str, ...] = ()  # those of `add_weights` of which each task trains only its row

    # The run sets these two.
    memory: Memory = cast(Memory, NoMemory())
    task: Task

    def begin_task(self, model: Model, task: Task) -> None:
        pass

    def choose_batch(self, model: Model, step: int) -> Sequence[Example]:
        return self.task.batch(step)

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        """One training step. Steps count from 1 in each task."""
        model.update(model.gradient(batch))

    def replay(self, model: Model, batch: Sequence[Example], step: int) -> None:
        """One step of a replay pass that a schedule has placed after training step `step`."""
        model.update(model.gradient(batch))

    def penalty(self, model: Model, replaying: bool) -> "Tensor | None":
        """A loss on the weights alone, which every `model.update` adds."""
        return None

    def edit_gradient(self, model: Model, gradient: "Tensor") -> None:
        """Changes the gradient of every `model.update` in place, once it holds the penalty's and before the clip."""

    def after_update(self, model: Model, gradient: "Tensor", step: int, replaying: bool) -> None:
        """At the end of every `model.update`, with the gradient that it was given."""

    def end_task(self, model: Model, task: Task) -> None:
        """After the task's last step and pass, and before it is evaluated."""

    def remember(self, model: Model, task: Task) -> Iterable[Example]:
        """The examples that join the memory when a task other than the last has ended."""
        return self.memory.balanced_sample(task)

    def weights_for(self, model: Model, task: Task) -> Weights:
        """The weights with which `task` is evaluated. Training goes on from `model.weights` all the same."""
        return model.weights

    def trained_rank(self, rank: int) -> int:
        """With this hook, adapter=full trains factors of each matrix: from its full rank, to that of its factors."""
        raise NotImplementedError

    # A routed adapter. These three may depend on the fields and the weights only, which is all that a finished run has.

    def add_weights(self, model: Model, tasks: int) -> dict[str, "Tensor"]:
        """The first values of any weights that train beside the adapter. torch's generator is seeded here."""
        return {}

    def route_tokens(self, model: Model, layer: int, x: "Tensor") -> "Tensor":
        """From a layer's input, each token's factors on equal blocks of that layer's ranks."""
        raise NotImplementedError

    def route_examples(self, model: Model, examples: Sequence[Example]) -> "Tensor":
        """From its prompt, each example's factors on equal blocks of the ranks of all layers."""
        raise NotImplementedError
