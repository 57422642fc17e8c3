"""One stream: train each stage, replay when the schedule says so, then evaluate.

`advance` does one small piece of work. A checkpoint can be taken between any two.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from cl_sweep.config.run import RunSettings
from cl_sweep.data.batches import count_steps, nth_batch, scoring_batches
from cl_sweep.data.encoding import Encoder, Example
from cl_sweep.errors import Diverged, UserError
from cl_sweep.methods import Model
from cl_sweep.methods.interface.hook_call import HookCall, UpdateHooks
from cl_sweep.methods.interface.task import Step
from cl_sweep.metrics import score_answer
from cl_sweep.model.adapter import Snapshot, are_equal
from cl_sweep.model.learner import Learner
from cl_sweep.plugins.strategy import Strategy
from cl_sweep.replay.probes import Prober
from cl_sweep.replay.schedule import Stage
from cl_sweep.store.costs import Cost
from cl_sweep.train.attributes import Attributes
from cl_sweep.train.average import MovingAverage
from cl_sweep.train.footprint import footprint
from cl_sweep.train.position import Cursor, Record
from cl_sweep.train.router import install_router
from cl_sweep.train.stages import Stages

Event = dict[str, Any]
ACCOUNTS = ("train", "replay", "score", "method")


def _joined(own: Event, more: dict[str, float]) -> Event:
    return own | {key: value for key, value in more.items() if key not in (*own, "event", "task")}


class Runner:
    def __init__(
        self, learner: Learner, encoder: Encoder, stages: Stages, settings: RunSettings, strategy: Strategy
    ) -> None:
        self.learner, self.stages, self.settings = learner, stages, settings
        self.tasks, self.memory = stages.encoded, stages.memory
        self.method, self.schedule = strategy.method, strategy.schedule
        self.methods = strategy.methods  # several, if it is a combination
        self.replay, self.probe = settings.schedule.replay, settings.schedule.probe
        self.model = Model(learner, encoder)
        install_router(self.method, self.model, learner.adapter, settings.seed, len(stages))
        ema = settings.method.ema
        self.average = MovingAverage(learner.adapter, ema.decay) if ema and ema.decay else None
        self.prober = Prober(learner, self.schedule.cues, self.probe.kl_count if self.probe else 0)
        self.listeners: list[Callable[[Event], None]] = []
        self.cursor = Cursor(phase="zero_shot" if stages.zero_shot_columns else "start")
        self.record = Record([[None] * len(self.tasks) for _ in stages], [[None] * len(self.tasks) for _ in stages])
        self.record.cache_seconds = 0.0
        self.costs = {account: Cost() for account in ACCOUNTS}
        self.evaluated_weights: dict[int, Snapshot] = {}  # by column, after the latest stage
        self.unscored: list[list[int]] = []  # the batches left of the task being evaluated
        self._new_optimizers()
        if self.settings.method.memory:
            self._give_methods("memory", self.memory)
        live = {"model": self.model, "memory": self.memory, "prober": self.prober}
        self.attributes = Attributes(strategy, live, learner.weights, stages)

    @property
    def finished(self) -> bool:
        return self.cursor.stage == len(self.stages)

    @property
    def stage(self) -> Stage:
        return self.stages[self.cursor.stage]

    def advance(self) -> None:
        work = {
            "zero_shot": self._score,
            "start": self._start,
            "train": self._train,
            "replay": self._replay,
            "end": self._end,
            "score": self._score,
        }
        before = self.learner.cache_seconds
        work[self.cursor.phase]()
        if self.record.cache_seconds is not None:
            self.record.cache_seconds += self.learner.cache_seconds - before

    def enter(self, stage: Stage) -> None:
        """Tells all who need to know which stage it is. Resuming does this too."""
        self._give_methods("task", stage)
        self.memory.task = stage
        self.prober.use(stage.probes)

    def _start(self) -> None:
        self._new_optimizers()
        self.enter(self.stages.begin(self.cursor.stage))
        self.memory.draws, self.evaluated_weights = 0, {}
        self.prober.take_snapshot()
        self.schedule.start_task(self.stage)
        with self.calling("begin_task"):
            self.method.begin_task(self.model, self.stage)
        self.measure_footprint()
        if self.settings.method.memory and self.stage.earlier and not self.memory:
            self._warn(f"The memory is empty as {self.stage.name} begins, so nothing of the earlier tasks is replayed.")
        if self._keeps_probes and self.prober.probes[0] in self.memory:
            self._warn(f"The probes of {self.stage.name} are replayed, as the memory holds all earlier rows.")
        self.cursor.phase = "train"

    @property
    def _keeps_probes(self) -> bool:
        return bool(self.prober.probes and self.probe and self.probe.source == "train")

    def _train(self) -> None:
        cursor, stage, number = self.cursor, self.stage, self.cursor.step + 1
        with self.calling("train", number) as call:
            call.batch = list(self.method.choose_batch(self.model, number))
            self.method.observe(self.model, list(call.batch), number)
            step = Step(number, self._loss_of(call), sum((update.l2 for update in call.updates), 0.0))
        cursor.step = number
        decision = self.schedule.after_step(step, self.prober)
        self._emit("step", **_joined({"step": number, "loss": step.loss, "l2": step.l2}, call.logged | decision.trace))
        if stage.memory and self.replay:
            closing_passes = int(self.replay.closing and number == stage.steps)
            cursor.passes_due = decision.passes + closing_passes
        self._choose_phase()

    def _replay(self) -> None:
        cursor, stage, replay = self.cursor, self.stage, self.replay
        assert replay is not None
        if not self.memory:
            raise UserError(f"A replay pass is due in {stage.name}, but the method has emptied the memory.")
        size, index = stage.train.batch_size, len(cursor.pass_losses)
        with self.calling("replay", cursor.passes, index) as call:
            call.batch = nth_batch(self.memory, size, index, stage.seed, "replay", stage.name, cursor.passes)
            self.method.replay(self.model, list(call.batch), cursor.step)
            cursor.pass_losses.append(self._loss_of(call))
        if len(cursor.pass_losses) >= count_steps(len(self.memory), size, replay.epochs):
            self.record.replays.append({"task": stage.name, "step": cursor.step})
            own = {"step": cursor.step, "examples": len(self.memory), "losses": cursor.pass_losses}
            self._emit("replay", **_joined(own, self.schedule.probe_after_replay(self.prober)))
            cursor.passes, cursor.passes_due, cursor.pass_losses = cursor.passes + 1, cursor.passes_due - 1, []
            self.schedule.after_replay()
            if replay.restart_warmup is not None:
                self._new_optimizers()
            self._choose_phase()

    def _loss_of(self, call: HookCall) -> float:
        loss = call.batch_loss()
        if loss is not None:
            return loss
        if not call.batch:
            raise UserError(f"Step {call.step} of {call.task.name} has an empty batch, and nothing else to train on.")
        # The trace and the schedule need a loss at every step, even one that the method has skipped.
        lengths = [len(example.answer) for example in call.batch]
        return fmean(self.model.losses(call.batch).tolist(), weights=lengths)

    def _choose_phase(self) -> None:
        cursor = self.cursor
        if cursor.passes_due:
            cursor.phase = "replay"
        else:
            cursor.phase = "train" if cursor.step < self.stage.steps else "end"

    def _end(self) -> None:
        stage = self.stage
        self._check_budget()
        if self.cursor.stage == 0:
            self.record.first_task_seconds = self.costs["train"].seconds
        for warning in self.schedule.end_task(stage):
            self._warn(warning)
        self.measure_footprint()
        with self.calling("end_task"):
            self.method.end_task(self.model, stage)
        self.measure_footprint()
        if self.settings.method.memory and self.cursor.stage < len(self.stages) - 1:
            with self.calling("remember"):
                self._remember()
        for optimizer in self.optimizers.values():
            optimizer.state.clear()  # it is of no more use, and may be twice the model's size
        self.cursor.phase = "score"

    def _remember(self) -> None:
        if self.memory.rule:
            self.memory.apply_rule(self.model, self.stage)
        else:
            joining = list(self.method.remember(self.model, self.stage) or ())
            self._take_back_memory()
            self.memory.extend(joining)

    def measure_footprint(self) -> None:
        kept: list[Any] = [*self.methods, self.memory, self.learner.adapter.frozen]
        kept += [self.prober.probes, self.prober.snapshot, self.prober.last_hidden]
        if self._keeps_probes:
            kept.append(self.stages.probe_pool(self.cursor.stage, self.stage.memory))  # later probes come from it
        if self.average:
            kept.append(self.average.snapshot)
        if self.settings.method.joint:  # it needs all data at once
            kept += [task.train for task in self.tasks[: len(self.stages.tasks) - 1]]
        examples, size = footprint(kept, self.learner.weights)
        self.record.examples_kept = max(self.record.examples_kept, examples)
        self.record.bytes_kept = max(self.record.bytes_kept, size)

    def _check_budget(self) -> None:
        """A run is labelled as matched only if it is."""
        stage, replay = self.stage, self.replay
        if not (stage.memory and replay) or stage.budget is None:
            return
        placed = self.cursor.passes - int(replay.closing)
        if placed != stage.budget:
            raise UserError(
                f"The schedule placed {placed} passes in {stage.name}, but its budget was {stage.budget}. "
                "Make it spend stage.budget, or leave out `passes` and `match`."
            )

    @property
    def columns(self) -> Sequence[int]:
        """Of the tasks that are evaluated now, or at the end of this stage."""
        return self.stages.zero_shot_columns if self.cursor.phase == "zero_shot" else self.stage.scored_tasks

    @property
    def column(self) -> int:
        """Of the task being evaluated."""
        return self.columns[self.cursor.scored]

    def weights_to_evaluate(self) -> Snapshot:
        """The method is asked once for each stage and task, even if the run is stopped in between."""
        # A task that has not been trained on gets the weights of the latest one that has.
        latest = len(self.stages.tasks) - 1 if self.settings.method.joint else self.cursor.stage
        column, chosen = min(self.column, latest), self.evaluated_weights
        if column not in chosen:
            adapter = self.learner.adapter
            start = self.average.snapshot if self.average else None
            # Whatever the hook does to the weights on its way is undone.
            with self.calling("weights_for", column), adapter.using(start):
                given = self.method.weights_for(self.model, self.stages.tasks[column])
                weights = adapter.snapshot(given, "weights to evaluate")
            if not all(tensor.isfinite().all() for tensor in weights):
                raise Diverged(f"The weights to be evaluated after {self.stage.name} are not finite.")
            # Equal weights are kept once, in memory and in a checkpoint.
            equal = next((other for other in chosen.values() if are_equal(other, weights)), None)
            self.record.is_told_the_task |= bool(chosen) and equal is None
            chosen[column] = equal or weights
        return chosen[column]

    def _score(self) -> None:
        adapter, outputs = self.learner.adapter, self.cursor.outputs
        if self.cursor.phase != "zero_shot":
            weights: Any = adapter.using(self.weights_to_evaluate())
        else:  # without pairs, the model is still the bare one
            weights = adapter.switched_off() if adapter.has_pairs else nullcontext()
        started, examples = self.learner.clock(), self.tasks[self.column].scored
        if not self.unscored:
            batches = scoring_batches(examples, self.learner.score_tokens)
            self.unscored = [rows for rows in batches if any(row not in outputs for row in rows)]
        rows = self.unscored.pop(0)
        batch: Sequence[Example] = [examples[row] for row in rows]
        with weights:
            found = self.learner.losses(batch).tolist() if batch[0].is_raw_text else self.learner.generate(batch)
        outputs.update(zip(rows, found, strict=True))
        self.costs["score"].add(batch, self.learner.clock() - started)
        if not self.unscored:
            self.record_score(outputs)

    def record_score(self, outputs: dict[int, Any]) -> None:
        cursor, record, column = self.cursor, self.record, self.column
        task = self.tasks[column]
        (score, predictions), is_untrained = task.evaluate(outputs), cursor.phase == "zero_shot"
        if is_untrained:
            record.zero_shot[column] = score
            self._emit("score", task=None, scored=task.name, score=score, predictions=predictions)
        else:
            record.scores[cursor.stage][column] = score
            if task.labels:
                valid = (score_answer(task.scored[0].metric, output, task.labels) for output in outputs.values())
                record.invalid[cursor.stage][column] = 100 - fmean(valid)
            self._emit("score", scored=task.name, score=score, predictions=predictions)
        cursor.scored, cursor.outputs = cursor.scored + 1, {}
        if cursor.scored == len(self.columns):
            self.cursor = Cursor(stage=0 if is_untrained else cursor.stage + 1)

    @contextmanager
    def calling(self, kind: str, *position: int) -> Iterator[HookCall]:
        """Hands the model to the method for one hook, and counts what it does there."""
        started, stage, replay = self.learner.clock(), self.stage, self.replay
        step, lr, replaying = self.cursor.step, stage.train.lr, kind == "replay"
        if kind == "train":
            step += 1
            lr = self._lr_at(step)
        elif replay and replaying:
            lr *= replay.lr_scale
        self.model.call = call = HookCall(
            task=stage,
            kind=kind,
            position=position,
            step=step,
            optimizer=self.optimizers["replay" if replaying else "train"],
            lr=lr,
            hooks=UpdateHooks(
                partial(self.method.penalty, self.model, replaying),
                partial(self.method.edit_gradient, self.model),
                lambda gradient: self.method.after_update(self.model, gradient, step, replaying),
            ),
            costs=self.costs,
            memory=self.memory,
        )
        yield call
        if self.settings.method.memory:
            self._take_back_memory()
            self.memory.check()
        if self.average:
            self.average.follow(has_stepped=call.is_step)
        for message in call.warnings:
            self._warn(message)
        self.record.has_updated |= bool(call.updates)
        call.close(self.learner.clock() - started)

    def _lr_at(self, step: int) -> float:
        train, replay, start = self.stage.train, self.replay, 0
        if self.cursor.passes and replay and replay.restart_warmup is not None:
            train, start = replace(train, warmup_steps=replay.restart_warmup), self.record.replays[-1]["step"]
        return train.lr_at(step - start, self.stage.steps - start)

    def _take_back_memory(self) -> None:
        for method in self.methods:
            if method.memory is not self.memory:  # as after `self.memory = [...]`
                self.memory[:] = method.memory
        self._give_methods("memory", self.memory)

    def _give_methods(self, name: str, value: Any) -> None:
        for method in self.methods:
            object.__setattr__(method, name, value)  # its dataclass may be frozen

    def _new_optimizers(self) -> None:
        self.optimizers = {kind: self.learner.new_optimizer() for kind in ("train", "replay")}

    def _warn(self, message: str) -> None:
        if message not in self.record.warnings:
            self.record.warnings.append(message)
            self._emit("warning", message=message)

    def _emit(self, kind: str, /, **values: Any) -> None:
        for listener in self.listeners:
            listener({"event": kind, "task": self.stage.name, **values})
