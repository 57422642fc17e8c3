"""A stream's tasks as the stages that a run goes through, each with its memory, probes and budget of passes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cl_sweep.config.run import RunSettings
from cl_sweep.data.encoding import EncodedTask, Example
from cl_sweep.errors import UserError
from cl_sweep.methods import Task
from cl_sweep.methods.interface.memory import Memory
from cl_sweep.replay.probes import draw_probes, unreplayed_rows
from cl_sweep.replay.schedule import Stage


class Stages(list[Stage]):
    def __init__(self, settings: RunSettings, encoded: Sequence[EncodedTask], matched: dict[str, int] | None) -> None:
        """`encoded` holds the tasks that are trained on, and then the held-out ones."""
        self.method, self.schedule, self.encoded = settings.method, settings.schedule, encoded
        count, matrix = len(encoded) - len(settings.held_out), settings.eval.matrix
        held_out = tuple(range(count, len(encoded)))
        self.zero_shot_columns = tuple(range(len(encoded))) if matrix == "all" else held_out
        self.tasks = [
            Task(
                name=task.name,
                seed=settings.seed,
                train=settings.train_for(task.name),
                examples=task.train,
                previous_examples=encoded[index - 1].train if index else (),
                earlier=tuple(earlier.name for earlier in encoded[:index]),
                instruction=task.instruction,
                labels=task.labels,
                example=task.encode,
                stream_length=count,
            )
            for index, task in enumerate(encoded[:count])
        ]
        trained = [self._joint_task()] if self.method.joint else self.tasks
        for task in trained:
            columns = {"all": range(count), "full": range(task.index + 1), "ends": (task.index,)}
            scored = (*columns["all" if task is trained[-1] else matrix], *held_out)
            budget = self._budget(task, matched)
            self.append(Stage(**vars(task), memory=(), probes=(), budget=budget, scored_tasks=scored))
        memory = self.method.memory
        self.memory = Memory(memory.fraction, trained, memory.rule) if memory else Memory(0, trained)

    def begin(self, index: int) -> Stage:
        """Gives a stage what the memory holds now."""
        stage, probe = self[index], self.schedule.probe
        probes = draw_probes(self.probe_pool(index, self.memory), probe.count, stage.seed, stage.name) if probe else ()
        budget = stage.budget if self.memory else 0
        self[index] = replace(stage, memory=tuple(self.memory), probes=probes, budget=budget)
        return self[index]

    def probe_pool(self, index: int, memory: Sequence[Example]) -> Sequence[Example]:
        probe = self.schedule.probe
        assert probe is not None
        if probe.source == "heldout":
            return [example for task in self.encoded[:index] for example in task.holdout]
        # A memory that holds all rows leaves no others.
        return (probe.source == "train" and unreplayed_rows(self.tasks[:index], memory, probe.count)) or memory

    def _joint_task(self) -> Task:
        def refuse(input: str, answer: str) -> Example:
            raise UserError("In joint training, task.example cannot tell which task's template to use.")

        # Where epochs differ, an example is there as often as it takes to be seen as often as in its own task.
        epochs = math.gcd(*(task.train.epochs for task in self.tasks))
        examples = [example for task in self.tasks for example in [*task.examples] * (task.train.epochs // epochs)]
        first = replace(self.tasks[0], train=replace(self.tasks[0].train, epochs=epochs))
        return replace(first, name="all tasks", examples=examples, instruction="", labels=(), example=refuse)

    def _budget(self, task: Task, matched: dict[str, int] | None) -> int | None:
        """The passes left for the schedule to place. A closing replay is one of the task's passes."""
        if not (task.earlier and self.method.memory):
            return 0
        passes = self.schedule.passes if matched is None else matched[task.name]
        if passes is None or not (self.schedule.replay and self.schedule.replay.closing):
            return passes
        if passes == 0:
            raise UserError(
                f"{task.name} has a budget of 0 passes, so it cannot have a closing one. Use replay.closing=false."
            )
        return passes - 1
