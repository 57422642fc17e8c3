"""What the gate's probes cost on each stream, and a projection of Table 1 from the same timings."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from benchmarks.sample import encoded_tasks, plan, trained_weights, warm_ups
from cl_sweep.cli import main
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
        _time_stage(runner, 1, 1, 0, score=False)  # warms up
        times = [_time_stage(runner, index, repeats, warm_ups(run), project) for index in range(len(tasks))]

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
            shares = f"training {training:.0f}, probes {probing:.0f}, replay {replay:.0f}, scoring {scoring:.0f}"
            print(f"{stream}: seconds of a run of the gate, projected: {shares}", flush=True)
    if project and set(streams) == set(STREAMS):
        print(f"Table 1, projected from order 1 of each stream, with no first task reused: {hours:.1f} hours")


def measure_run(overrides: Sequence[str]) -> None:
    """A whole run as a user starts it, against which the projection can be held."""
    words = [*overrides, "method=gate"]
    started, code = time.perf_counter(), main(words)
    if code:
        raise SystemExit(code)
    costs = plan(*words).folder.read_result()["cost"]
    spent = [
        f"{kind} {cost['seconds']:.0f} s in {cost['steps']} steps" for kind, cost in costs.items() if cost["steps"]
    ]
    print(f"a run of the gate took {time.perf_counter() - started:.0f} s: {', '.join(spent)}")


def _time_stage(runner: Runner, index: int, repeats: int, unmeasured: int, score: bool) -> StageTimes:
    stage, learner, prober = runner.stages[index], runner.learner, runner.prober
    optimizer = learner.new_optimizer()

    def train(step: int) -> None:
        learner.update(*learner.gradient(stage.batch(step), dropout_seed=0), optimizer, lr=0.0)

    for number in list(range(1, repeats + 1)) * unmeasured:
        train(number)
    step = fmean(_seconds(partial(train, step)) for step in range(1, repeats + 1))
    prober.use(stage.probes)
    # The snapshot does a measurement's work but for six answers' logits, so on a CPU it saves half the time here.
    first = _seconds(prober.take_snapshot)
    for _ in range(unmeasured if stage.probes else 0):
        prober.measure()
    probe = _seconds(prober.measure) if stage.probes and unmeasured else first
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
