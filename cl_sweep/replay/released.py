"""Penalties and batch sources, with which the first release described a method. They run as a `Method`.

Their names are in the hashes of finished runs and in researchers' plug-ins, so they stay as they are.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import validate_call

from cl_sweep.config.fields import STRICT, Count, NonNegative
from cl_sweep.config.method import ClockSettings
from cl_sweep.methods import Example, Method, Model, Task
from cl_sweep.methods.ewc import Ewc
from cl_sweep.methods.forever import Forever
from cl_sweep.methods.interface.task import Step
from cl_sweep.methods.mix import Mix, MixedShare, mixed_in
from cl_sweep.replay.schedule import Stage
from cl_sweep.replay.stateful import Stateful

if TYPE_CHECKING:
    from torch import Tensor

M = TypeVar("M", bound=Method)


class Penalty(Stateful):
    """An extra loss on the adapter's weights, in training or in replay. This one adds none."""

    # False lets the run try a first task that another run has trained. Whether it fits is tested, not believed.
    acts_in_first_task = True

    def start_task(self, stage: Stage, learner: Model) -> None:
        pass

    def loss(self, weights: "Tensor", replaying: bool) -> "Tensor | None":
        return None

    def after_step(self, step: Step) -> None:
        pass


class BatchSource(Stateful):
    """The examples of a step (from 1). This one takes shuffled epochs of the current task."""

    acts_in_first_task = True

    def batch(self, stage: Stage, step: int) -> Sequence[Example]:
        return stage.batch(step)

    def replayed(self, stage: Stage, step: int) -> Sequence[Example]:
        """Examples that join the batch and are counted as replay."""
        return ()


class EwcPenalty(Penalty):
    acts_in_first_task = False
    parabola: dict[str, Any]

    @validate_call(config=STRICT)
    def __init__(self, strength: NonNegative | None, samples: Count) -> None:
        vars(self).update(vars(Ewc(strength, samples)))

    def start_task(self, stage: Stage, learner: Model) -> None:
        self.parabola = _moved(self.parabola, learner.weights)
        _as(Ewc, self).begin_task(learner, stage)

    def loss(self, weights: "Tensor", replaying: bool) -> "Tensor | None":
        self.parabola = _moved(self.parabola, weights)
        return _as(Ewc, self).penalty_at(weights)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.parabola)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.parabola = dict(state)


class ForeverPenalty(Penalty):
    acts_in_first_task = False
    previous: Any

    @validate_call(config=STRICT)
    def __init__(self, strength: NonNegative, clock: ClockSettings) -> None:
        vars(self).update(vars(Forever(strength, clock)))

    def start_task(self, stage: Stage, learner: Model) -> None:
        _as(Forever, self).begin_task(learner, stage)

    def after_step(self, step: Step) -> None:
        _as(Forever, self).follow_pace(step.l2)

    def loss(self, weights: "Tensor", replaying: bool) -> "Tensor | None":
        if not replaying:
            return None
        self.previous = self.previous.to(weights.device)
        return _as(Forever, self).penalty_at(weights)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("previous", "steps", "mu0", "mu")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in ("previous", "steps", "mu0", "mu")})


class MixedBatches(BatchSource):
    acts_in_first_task = False

    @validate_call(config=STRICT)
    def __init__(self, share: MixedShare) -> None:
        self._share = share  # a subclass may be using `share` for a value of its own

    def replayed(self, stage: Stage, step: int) -> Sequence[Example]:
        return mixed_in(stage.memory, self._share, stage, step)


IMPLEMENTED_BY: dict[type, type[Method]] = {EwcPenalty: Ewc, ForeverPenalty: Forever, MixedBatches: Mix}


def _as(method_class: type[M], part: Penalty) -> M:
    """The method, with the part's attributes as its own. As a base class, it would pass its fields on to plug-ins."""
    method = object.__new__(method_class)
    method.__dict__ = vars(part)
    return method


def _moved(state: dict[str, Any], beside: "Tensor") -> dict[str, Any]:
    """load_state_dict is given tensors on the CPU."""
    return {key: value if isinstance(value, float) else value.to(beside.device) for key, value in state.items()}


class PenaltyAndBatches(Method):
    task: Stage

    def __init__(self, penalty: Penalty, batches: BatchSource) -> None:
        self.penalty_part, self.batch_source = penalty, batches

    def begin_task(self, model: Model, task: Task) -> None:
        self.penalty_part.start_task(self.task, model)

    def choose_batch(self, model: Model, step: int) -> Sequence[Example]:
        return self.batch_source.batch(self.task, step)

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        model.turn.replayed = list(self.batch_source.replayed(self.task, step))
        self.penalty_part.after_step(model.update(model.gradient([*batch, *model.turn.replayed])))

    def penalty(self, model: Model, replaying: bool) -> "Tensor | None":
        return self.penalty_part.loss(model.weights, replaying=replaying)


def as_method(penalty: Penalty | None, batches: BatchSource | None) -> Method:
    # By exact type: a subclass may have overridden the hooks above, which the method's own would pass by.
    if penalty is None and batches is None:
        return Method()
    if penalty is None and type(batches) is MixedBatches:
        return Mix(batches._share)
    if batches is None and penalty is not None and type(penalty) in IMPLEMENTED_BY:
        return _as(IMPLEMENTED_BY[type(penalty)], penalty)
    return PenaltyAndBatches(Penalty() if penalty is None else penalty, BatchSource() if batches is None else batches)
