"""How much work a run is, stage by stage. A dry run and a running one estimate their time from the same counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from cl_sweep.config.fields import Ladder
from cl_sweep.config.run import TrainSettings
from cl_sweep.data.batches import count_steps
from cl_sweep.data.encoding import Example
from cl_sweep.replay import DriftClock, StepLadder
from cl_sweep.replay.schedule import Stage
from cl_sweep.store.timings import Pace
from cl_sweep.train.parts import Parts
from cl_sweep.train.stages import Stages

T = TypeVar("T")
SAMPLED_ROWS = 256
# For its learning rate, a later step of AdamW is about half as long as those that calibrate a clock. This gives the 4
# passes a task of the baseline's stored runs at recipe=small, and the 6 at recipe=paper.
LATER_STEP_LENGTH = 0.5


@dataclass(frozen=True)
class Rows:
    """Some examples, by their mean lengths in tokens."""

    count: int
    length: float = 0.0
    shared: float = 0.0
    answer: float = 0.0
    long_answer: float = 0.0  # a batch is decoded for as long as its longest answer takes
    longest: int = 0
    room: float = 1.0  # that one takes in a batch of evaluation

    @staticmethod
    def of(examples: Sequence[Example], count: int | None = None) -> "Rows":
        """With `count`, the examples are a sample of so many."""
        some = sample(examples)
        if not some:
            return Rows(count or 0)
        answers = sorted(min(len(example.answer), example.max_new_tokens) for example in some)
        return Rows(
            count=count or len(examples),
            length=fmean(example.length for example in some),
            shared=fmean(example.shared for example in some),
            answer=fmean(answers),
            long_answer=answers[int(0.95 * len(answers))],
            longest=max(example.length for example in some),
            room=fmean(len(example.prompt) + example.max_new_tokens for example in some),
        )


@dataclass(frozen=True)
class TaskSize:
    train: Rows
    scored: Rows


@dataclass(frozen=True)
class Work:
    """Steps and tokens count as in a result's `cost`."""

    steps: int = 0
    tokens: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.steps + other.steps, self.tokens + other.tokens, self.seconds + other.seconds)

    def __mul__(self, times: int) -> "Work":
        return Work(self.steps * times, self.tokens * times, self.seconds * times)


@dataclass(frozen=True)
class StageWork:
    training: Work
    probes: Work
    passes: int
    one_pass: Work
    scoring: Work

    @property
    def replay(self) -> Work:
        return self.one_pass * self.passes

    @property
    def total(self) -> Work:
        return self.training + self.probes + self.replay + self.scoring


class Workload:
    def __init__(self, stages: Stages, sizes: Sequence[TaskSize], parts: Parts, pace: Pace) -> None:
        self.sizes, self.parts, self.pace = sizes, parts, pace
        self.columns = [self._evaluation(size.scored) for size in sizes]
        self.zero_shot = sum((self.columns[column] for column in stages.zero_shot_columns), Work())
        passes = expected_passes(stages, parts)
        self.stages = [self._stage(stages, at, passes[at]) for at in range(len(stages))]
        self.total = sum((stage.total for stage in self.stages), self.zero_shot)

    def _stage(self, stages: Stages, at: int, passes: int) -> StageWork:
        stage, method = stages[at], self.parts.settings
        batch_size, earlier = stage.train.batch_size, stages.tasks[:at]
        own = stages.tasks if method.joint else [stages.tasks[at]]
        seen = [(self.sizes[task.index].train, len(task.examples) * task.train.epochs) for task in own]
        training = self._steps(seen, stage.steps)
        if earlier and method.relative_step_time:
            training = Work(training.steps, training.tokens, training.seconds * method.relative_step_time)

        memory = [(self.sizes[task.index].train, stages.memory.share(task)) for task in earlier if method.memory]
        one_pass = Work()
        if memory and method.replay:
            steps = count_steps(sum(count for _, count in memory), batch_size, method.replay.epochs)
            one_pass = self._steps([(rows, count * method.replay.epochs) for rows, count in memory], steps)
        scoring = sum((self.columns[column] for column in stage.scored_tasks), Work())
        return StageWork(training, self._probes(stage, memory, passes), passes, one_pass, scoring)

    def _steps(self, seen: Sequence[tuple[Rows, float]], steps: int) -> Work:
        tokens, computed = self._tokens(seen, steps)
        return Work(steps, tokens, self.pace.training.seconds(steps, computed))

    def _probes(self, stage: Stage, memory: Sequence[tuple[Rows, int]], passes: int) -> Work:
        probe, schedule = self.parts.settings.probe, self.parts.schedule
        if not (probe and memory and schedule.cues):
            return Work()
        count = probe.count if any(cue.needs_outputs for cue in schedule.cues) else min(probe.count, probe.kl_count)
        if probe.source == "memory":
            count = min(count, sum(kept for _, kept in memory))
        calls = 1 + stage.steps // probe.interval + (0 if isinstance(schedule, DriftClock) else passes)
        tokens, computed = self._tokens([(rows, calls * count / len(memory)) for rows, _ in memory], calls)
        return Work(calls, tokens, self.pace.reading.seconds(calls, computed))

    def _evaluation(self, rows: Rows) -> Work:
        """As if each output were as long as the gold answer."""
        batches = math.ceil(rows.count / max(1, self.pace.score_tokens // rows.room))
        tokens, computed = self._tokens([(rows, rows.count)], batches)
        decoded = rows.count * max(0.0, rows.answer - 1)
        longest = rows.long_answer if rows.count > batches else rows.answer
        decoding = self.pace.decoding.seconds(batches * max(0.0, longest - 1), decoded)
        return Work(batches, tokens, self.pace.reading.seconds(batches, computed - decoded) + decoding)

    def _tokens(self, seen: Sequence[tuple[Rows, float]], batches: int) -> tuple[float, float]:
        """Of so many examples of each kind, mixed into batches: all their tokens, and those that are computed."""
        tokens = sum(rows.length * count for rows, count in seen)
        if not self.pace.shares_instructions:
            return tokens, tokens
        return tokens, tokens - sum(rows.shared * max(0.0, count - batches) for rows, count in seen)


def sample(rows: Sequence[T]) -> Sequence[T]:
    return rows[:: max(1, math.ceil(len(rows) / SAMPLED_ROWS))]


def expected_passes(stages: Stages, parts: Parts) -> list[int]:
    """In each stage. A clock's cues are left out, and so is a schedule that neither has a budget nor is built in."""
    schedule, replay = parts.schedule, parts.settings.replay
    if not (replay and parts.settings.schedule):
        return [0] * len(stages)
    passes, days = [], 0.0
    for at, stage in enumerate(stages):
        placed = 0
        if isinstance(schedule, DriftClock):
            clock = schedule.settings
            before = days if clock.scope == "stream" else 0.0
            day = _summed_learning_rate(stage.train, min(clock.calibration_steps, stage.steps), stage.steps)
            if day and (before or stage.steps >= clock.calibration_steps):
                later = _summed_learning_rate(stage.train, stage.steps, stage.steps) / day - 1
                days = (before or 1) + LATER_STEP_LENGTH * clock.speed * later
                placed = _rungs(clock.ladder, days) - _rungs(clock.ladder, before)
        elif stage.budget is not None:
            placed = stage.budget
        elif isinstance(schedule, StepLadder):
            placed = _rungs(schedule.ladder, stage.steps / schedule.day)
        passes.append(placed + replay.closing if at else 0)
    return passes


def _summed_learning_rate(train: TrainSettings, done: int, steps: int) -> float:
    """The sum of `train.lr_at` over the first steps of a task, in units of train.lr, without a loop over them."""
    rising = min(done, train.warmup_steps)
    falling = done - rising
    warm_up = rising * (rising - 1) / 2 / max(1, train.warmup_steps)
    if train.lr_schedule == "constant":
        return warm_up + falling
    return warm_up + falling * (1 - (falling - 1) / 2 / max(1, steps - train.warmup_steps))


def _rungs(ladder: Ladder, days: float) -> int:
    if ladder == "doubling":
        return int(days).bit_length()
    return sum(day <= days for day in ladder)
