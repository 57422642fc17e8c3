"""Most methods train the first task plainly, so the runs of a study share it. No run's word is taken for that.

A run offers its first task only if it has no plug-in, and a `Witness` saw every step of it be a plain one.

A run takes an offer by going through its own hooks for each step, while a `Recording` answers in place of the model.
If a hook asks for anything but the plain step, or touches any tensor, it could have changed or seen weights that the
recording does not have. The run then goes back to its start and trains the task itself.
"""

import copy
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from cl_sweep.data.encoding import Example
from cl_sweep.store.costs import Cost
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.checkpoint import load_state, save_state
from cl_sweep.train.loop import Event, Runner
from cl_sweep.train.result import what_rounds
from cl_sweep.train.state import restore, state_of

log = logging.getLogger(__name__)


class SharedFirstTask:
    """For a run that has yet to begin its first task."""

    def __init__(self, run: PlannedRun, runner: Runner, environment: dict[str, Any]) -> None:
        self.runner = runner
        self.has_plugins = "plugins" in run.identity["method"]
        self.witness: Witness | None = None
        self.path: Path | None = None
        adapter = runner.learner.adapter
        is_plain_lora = not (adapter.extra or adapter.router.has_rule)
        if run.settings.compute.reuse_first_task and len(runner.stages) > 1 and is_plain_lora:
            self.path = offer_path(run, environment)

    def take_or_watch(self) -> None:
        if self.path is None:
            return
        offer = load_state(self.path) if self.path.is_file() else None
        if offer is None and not self.has_plugins:
            self.witness = Witness(self.runner)
        elif offer is not None and self.runner.parts.may_reuse_first_task:
            _take(self.runner, offer)

    def offer(self) -> None:
        """When the first task has just been evaluated."""
        if self.path and self.witness:
            write_offer(self.path, self.witness)


def offer_path(run: PlannedRun, environment: dict[str, Any]) -> Path:
    return run.first_task_stem.with_name(f"{run.first_task_stem.name}-{digest(what_rounds(environment))}.ckpt")


def write_offer(path: Path, witness: "Witness") -> None:
    """The first offer stands. On a GPU a second one would differ, and runs may have taken the first."""
    offer = witness.leave()
    if offer and not (path.is_file() and load_state(path)):
        save_state(path, offer)


def _adapter_is(runner: Runner, weights: Tensor) -> bool:
    learner = runner.learner
    return not learner.adapter.frozen_rank and learner.weights.equal(weights.to(learner.device))


def _evaluates(snapshot: Sequence[Tensor], weights: Tensor) -> bool:
    trainable, *frozen = snapshot
    return trainable.cpu().equal(weights.cpu()) and not frozen[0].numel()


def _is_plain_gradient(runner: Runner, batch: Sequence[Example], dropout_seed: int | None, loss: Any) -> bool:
    turn = runner.model.turn
    is_usual_batch = turn.kind == "train" and batch == runner.stage.batch(turn.step)
    return is_usual_batch and dropout_seed == turn.dropout_seed and loss is None


class Witness:
    """Passes gradients and updates on to the model, and notes whether they were those of plain training."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.learner = runner, runner.learner
        self.is_plain = True
        self.weights = self.learner.weights.detach().clone()  # where plain training stands
        # Read once, at the end, so that no step waits for the device to compare.
        self.has_strayed = self.weights.new_zeros(()).bool()
        self.plain_gradient: Tensor | None = None
        self.steps: list[tuple[float, float]] = []
        self.outputs: list[str] = []
        # The untrained model and other tasks may be evaluated too, and each run does that for itself.
        self.score_cost, self.score_cost_before = Cost(), replace(runner.costs["score"])
        runner.model.trainer = self
        runner.listeners.append(self._listen)

    def gradient(self, batch: Sequence[Example], dropout_seed: int | None, loss: Any) -> tuple[Tensor, Tensor]:
        value, gradient = self.learner.gradient(batch, dropout_seed, loss)
        if self.is_plain:
            self.is_plain = _is_plain_gradient(self.runner, batch, dropout_seed, loss)
            self._compare_adapter()
            self.plain_gradient = gradient.clone()
        return value, gradient

    def update(
        self, loss: Any, gradient: Tensor, optimizer: Any, lr: float, penalty: Callable[[], Any]
    ) -> tuple[float, float]:
        extra, plain_gradient, self.plain_gradient = penalty(), self.plain_gradient, None
        self.is_plain &= bool(extra is None and lr == self.runner.model.turn.lr and plain_gradient is not None)
        if self.is_plain:
            assert plain_gradient is not None
            self.has_strayed |= self.learner.adapter.checked(gradient, "a gradient").ne(plain_gradient).any()
            self._compare_adapter()
        step = self.learner.update(loss, gradient, optimizer, lr, lambda: extra)
        if self.is_plain:
            self.steps.append(step)
            self.weights = self.learner.weights.detach().clone()
        return step

    def _compare_adapter(self) -> None:
        self.is_plain &= not self.learner.adapter.frozen_rank
        self.has_strayed |= (self.learner.weights != self.weights).any()

    def _listen(self, event: Event) -> None:
        if event["event"] == "score" and self.runner.column == 0:
            self.outputs = [row["output"] for row in event["predictions"]]
            self.score_cost = self.runner.costs["score"] - self.score_cost_before

    def leave(self) -> dict[str, Any] | None:
        """What other runs can take, if anything."""
        runner = self.runner
        runner.model.trainer = self.learner
        runner.listeners.remove(self._listen)
        was_evaluated = _evaluates(runner.evaluated_weights[0], self.weights) and _adapter_is(runner, self.weights)
        if self.has_strayed or not (self.is_plain and len(self.steps) == runner.stages[0].steps and was_evaluated):
            return None
        costs = {"train": asdict(runner.costs["train"]), "score": asdict(self.score_cost)}
        optimizer = runner.optimizers["train"].state_dict()  # a method may go on with it in end_task
        return {
            "weights": self.weights,
            "optimizer": optimizer,
            "steps": self.steps,
            "outputs": self.outputs,
            "costs": costs,
        }


class _NotPlain(BaseException):
    """No Exception, so that a hook's own `except` lets it through."""


class _StandInGradient:
    """All that can be done with it is to hand it to `update`."""


class Recording(TorchFunctionMode):
    """Answers for the model with the losses of a plain first task. While it is entered, torch refuses all work."""

    def __init__(self, runner: Runner, steps: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self.runner, self.steps = runner, steps
        self.steps_done = 0
        self.gradients: list[weakref.ref[_StandInGradient]] = []
        self.is_plain = True

    def __torch_function__(self, *call: Any, **options: Any) -> NoReturn:
        self._give_up()

    def gradient(self, batch: Sequence[Example], dropout_seed: int | None, loss: Any) -> tuple[None, _StandInGradient]:
        if not _is_plain_gradient(self.runner, batch, dropout_seed, loss):
            self._give_up()
        gradient = _StandInGradient()
        self.gradients.append(weakref.ref(gradient))
        return None, gradient

    def update(
        self, loss: Any, gradient: Any, optimizer: Any, lr: float, penalty: Callable[[], Any]
    ) -> tuple[float, float]:
        turn = self.runner.model.turn
        is_next = turn.step == self.steps_done + 1 == len(self.gradients) and gradient is self.gradients[-1]()
        if not (is_next and lr == turn.lr and penalty() is None):
            self._give_up()
        self.steps_done += 1
        return self.steps[self.steps_done - 1]

    def play(self) -> bool:
        runner = self.runner
        runner.model.trainer = self
        try:
            with self:
                while runner.cursor.phase == "train":
                    runner.advance()
        except (_NotPlain, Exception):  # an error of the method's own comes again when it trains
            return False
        finally:
            runner.model.trainer = runner.learner
        was_kept = any(gradient() is not None for gradient in self.gradients)
        return self.is_plain and self.steps_done == len(self.steps) and not was_kept

    def _give_up(self) -> NoReturn:
        self.is_plain = False
        raise _NotPlain


def _take(runner: Runner, offer: dict[str, Any]) -> None:
    initial_weights = runner.learner.weights.detach().clone()
    runner.advance()
    start = copy.deepcopy(state_of(runner))
    if not _adapter_is(runner, initial_weights) or start["attributes"]["left_out"] or runner.model.turn.updates:
        return

    events: list[Event] = []
    listeners, runner.listeners = runner.listeners, [events.append]
    fits = Recording(runner, offer["steps"]).play()
    runner.listeners = listeners
    if not fits:
        restore(runner, start)
        return
    log.info("Reusing %s from an earlier run that trained it identically", runner.stage.name)
    for event in events:
        for listener in listeners:
            listener(event)
    runner.learner.set_weights(offer["weights"])
    runner.optimizers["train"].load_state_dict(offer["optimizer"])
    runner.record.first_stage_reused = True
    runner.costs["train"] = Cost(**offer["costs"]["train"])

    runner.advance()  # the end of the task, where the method may still change what is evaluated
    if _evaluates(runner.weights_to_evaluate(), offer["weights"]):
        runner.costs["score"] += Cost(**offer["costs"]["score"])
        runner.record_score(dict(enumerate(offer["outputs"])))
