"""Most methods train the first task plainly, so the runs of a study share it. No method's word is taken for that.

A run first goes through its own hooks for each step, while a `StandIn` answers in place of the model. If a hook asks
for anything but the plain step, or touches any tensor, the run trains the task itself and shares nothing. Otherwise it
takes the weights that another run has stored or, if there are none and all its code is built in, stores its own.
"""

import copy
import logging
import weakref
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from cl_sweep.data.encoding import Example
from cl_sweep.model.lora_adapter import LoraAdapter
from cl_sweep.store.costs import Cost
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.checkpoint import load_state, restore, save_state, state_of
from cl_sweep.train.loop import Event, Runner
from cl_sweep.train.result import describe_environment, what_rounds

log = logging.getLogger(__name__)


def stored_path(run: PlannedRun, runner: Runner) -> Path:
    machine = digest(what_rounds(describe_environment(runner.learner)))
    return run.first_task_stem.with_name(f"{run.first_task_stem.name}-{machine}.ckpt")


def share_first_task(run: PlannedRun, runner: Runner) -> None:
    """For a run that is about to begin its first task."""
    adapter, path = runner.learner.adapter, stored_path(run, runner)
    if not isinstance(adapter, LoraAdapter) or adapter.extra or adapter.router.has_rule:  # a whole model is too large
        return
    stored = load_state(path) if path.is_file() else None
    if not (stored or {"plugins", "edited"}.isdisjoint(run.identity["method"])):
        return
    initial = adapter.weights.detach().clone()
    runner.advance()
    if adapter.frozen_rank or runner.model.call.updates or not adapter.weights.equal(initial):
        return
    start = copy.deepcopy(state_of(runner))
    if start["attributes"]["left_out"]:  # so the play could not be undone
        return
    events = StandIn(runner, stored["steps"] if stored else [(1.0, 1.0)] * runner.stage.steps).play()
    if stored and events:
        _take(runner, stored, events)
        return
    restore(runner, start)
    if events and not stored:
        runner.listeners.append(FirstTaskWriter(runner, path))


def _take(runner: Runner, stored: dict[str, Any], events: list[Event]) -> None:
    log.info("Reusing %s from an earlier run that trained it identically", runner.stage.name)
    for event in events:
        for listener in runner.listeners:
            listener(event)
    runner.learner.set_weights(stored["weights"])
    runner.optimizers["train"].load_state_dict(stored["optimizer"])  # a method may go on with it in end_task
    runner.record.first_stage_reused = True
    runner.costs["train"] = Cost(**stored["train_cost"])
    runner.advance()  # the end of the task, where the method may still change what is evaluated
    if _evaluates(runner, stored["weights"]):
        runner.costs["score"] += Cost(**stored["score_cost"])
        runner.record_score(dict(enumerate(stored["outputs"])))


def _evaluates(runner: Runner, weights: Tensor) -> bool:
    trainable, *frozen = runner.weights_to_evaluate()
    return trainable.cpu().equal(weights.cpu()) and not frozen[0].numel()


class FirstTaskWriter:
    """A listener that stores a plain first task once it has been evaluated."""

    def __init__(self, runner: Runner, path: Path) -> None:
        self.runner, self.path = runner, path
        self.state: dict[str, Any] = {"steps": []}
        self.untrained_cost = replace(runner.costs["score"])

    def __call__(self, event: Event) -> None:
        runner, state = self.runner, self.state
        if runner.cursor.stage == 0 and event["event"] == "step":
            state["steps"].append((event["loss"], event["l2"]))
            if event["step"] == runner.stage.steps:
                state["weights"], state["train_cost"] = (
                    runner.learner.weights.detach().clone(),
                    asdict(runner.costs["train"]),
                )
                state["optimizer"] = copy.deepcopy(runner.optimizers["train"].state_dict())
        elif runner.cursor.stage == 0 and event["event"] == "score" and runner.column == 0:
            state["outputs"] = [output for _, output in sorted(runner.cursor.outputs.items())]
            state["score_cost"] = asdict(runner.costs["score"] - self.untrained_cost)
            # The first one stands. On a GPU a second could differ, and runs may have taken the first.
            if _evaluates(runner, state["weights"]) and not (self.path.is_file() and load_state(self.path)):
                save_state(self.path, state)


class _NotPlain(BaseException):
    """No Exception, so that a hook's own `except` lets it through."""


class _Gradient:
    """All that can be done with it is to hand it to `update`."""


class StandIn(TorchFunctionMode):
    """Answers for the model with each step's loss and length. While it is entered, torch refuses all work."""

    def __init__(self, runner: Runner, steps: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self.runner, self.steps = runner, steps
        self.steps_done = 0
        self.gradients: list[weakref.ref[_Gradient]] = []
        self.is_plain = True

    def play(self) -> list[Event] | None:
        """The events of the task's steps, if all were plain."""
        runner, listeners = self.runner, self.runner.listeners
        events: list[Event] = []
        runner.model.trainer, runner.listeners = self, [events.append]
        try:
            with self:
                while runner.cursor.phase == "train":
                    runner.advance()
        except (_NotPlain, Exception):  # an error of the method's own comes again when it trains
            return None
        finally:
            runner.model.trainer, runner.listeners = runner.learner, listeners
        was_kept = any(gradient() is not None for gradient in self.gradients)
        return events if self.is_plain and self.steps_done == len(self.steps) and not was_kept else None

    def gradient(self, batch: Sequence[Example], dropout_seed: int | None, loss: Any) -> tuple[None, _Gradient]:
        call = self.runner.model.call
        if batch != self.runner.stage.batch(call.step) or dropout_seed != call.dropout_seed or loss is not None:
            self._give_up()
        gradient = _Gradient()
        self.gradients.append(weakref.ref(gradient))
        return None, gradient

    def update(self, loss: Any, gradient: Any, optimizer: Any, lr: float, penalty: Any, edit: Any) -> Any:
        call = self.runner.model.call
        is_next = call.step == self.steps_done + 1 == len(self.gradients) and gradient is self.gradients[-1]()
        if not (is_next and lr == call.lr and penalty() is None) or self.runner.learner.adapter.held:
            self._give_up()
        edit(gradient)
        self.steps_done += 1
        return self.steps[self.steps_done - 1]

    def __torch_function__(self, *call: Any, **options: Any) -> NoReturn:
        self._give_up()

    def _give_up(self) -> NoReturn:
        self.is_plain = False
        raise _NotPlain
