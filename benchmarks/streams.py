"""What the gate's probes cost on each stream, and a projection of Table 1 from the same timings."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from benchmarks.sample import encoded_tasks, plan, trained_weights
from cl_sweep.data.batches import scoring_batches
from cl_sweep.train.build import build_runner
from cl_sweep.train.loop import Runner

STREAMS = ("standard_cl", "long_seq", "superni")
TABLE1_METHODS = 3
# The test files of the label streams hold up to 500 examples of each label; in superni, test equals dev.
TEST_EXAMPLES_A_LABEL = 500


@dataclass
class StageTimes:
    step: float
    probe: float
    scored_example: float


def measure_streams(overrides: Sequence[str], streams: Sequence[str], repeats: int, project: bool) -> None:
    hours = 0.0
    for stream in streams:
        run = plan(*overrides, f"stream={stream}", "method=gate")
        assert run.model_folder is not None
        encoder, tasks = encoded_tasks(run)
        runner = build_runner(run.settings, encoder, tasks, run.model_folder)
        for index, stage in enumerate(runner.stages):
            runner.stages.begin(index)
            runner.memory.extend(runner.memory.balanced_sample(stage))
        runner.learner.set_weights(trained_weights(run))
        _time_stage(runner, 1, 1, score=False)  # warms up
        times = [_time_stage(runner, index, repeats, project) for index in range(len(tasks))]

        calibration, interval = run.settings.clock.calibration_steps, run.settings.probe.interval
        pairs = list(zip(runner.stages, times, strict=True))
        training = sum(stage.steps * spent.step for stage, spent in pairs)
        probing = sum((1 + (stage.steps - calibration) // interval) * spent.probe for stage, spent in pairs)
        print(f"{stream}: the gate's probes take {probing / training:.1%} of the training time", flush=True)
        if project:
            replay = scoring = 0.0
            for index, stage in enumerate(runner.stages):
                passes = 1 + math.floor(math.log2(max(1, stage.steps / calibration))) + 1  # one more for the cues
                steps = passes * run.settings.replay.epochs * math.ceil(len(stage.memory) / stage.train.batch_size)
                replay += steps * fmean(spent.step for spent in times[: index or 1])
                task = tasks[index]
                size = len(task.scored) if stream == "superni" else TEST_EXAMPLES_A_LABEL * len(task.labels)
                scoring += (len(tasks) - index) * size * times[index].scored_example
            # Two of the three methods probe.
            order = TABLE1_METHODS * (training + replay + scoring) + 2 * probing
            hours += len(run.settings.stream.orders) * order / 3600
    if project and set(streams) == set(STREAMS):
        print(f"Table 1, projected from order 1 of each stream, with no first task reused: {hours:.1f} hours")


def _time_stage(runner: Runner, index: int, repeats: int, score: bool) -> StageTimes:
    stage, learner, prober = runner.stages[index], runner.learner, runner.prober
    optimizer = learner.new_optimizer()

    def train(step: int) -> None:
        learner.update(*learner.gradient(stage.batch(step), dropout_seed=0), optimizer, lr=0.0)

    step = fmean(_seconds(partial(train, step)) for step in range(1, repeats + 1))
    prober.use(stage.probes)
    # The snapshot does a measurement's work but for six answers' logits, so on a CPU it saves half the time here.
    first = _seconds(prober.take_snapshot)
    probe = fmean(_seconds(prober.measure) for _ in range(repeats)) if stage.probes and repeats > 1 else first
    examples = runner.tasks[index].scored if score else ()
    scoring = sum(
        _seconds(partial(learner.generate, [examples[row] for row in rows]))
        for rows in scoring_batches(examples, learner.score_tokens)
    )
    return StageTimes(step, probe, scoring / max(1, len(examples)))


def _seconds(action: Callable[[], object]) -> float:
    """Every action ends by reading its result, which waits for a GPU."""
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
