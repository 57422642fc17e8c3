"""What a training step of each method costs, as a multiple of a step of `none` on the same batch."""

import gc
import time
from collections.abc import Sequence

from benchmarks.sample import encoded_tasks, plan
from cl_sweep.compose.composer import Composer
from cl_sweep.train.build import build_runner
from cl_sweep.train.loop import Runner

BATCH_SIZE = 8
# Less work between tasks, which changes nothing in a step.
SHORTCUTS = {"ewc": ["method.samples=2"], "ssr": ["method.candidates=1", "method.keep_unfinished=true"]}


def method_names() -> list[str]:
    """Those with a step of their own. A schedule's step and joint training's are plain ones."""
    composer = Composer()
    return ["none", *sorted({*composer.options("method")} - {*composer.options("schedule"), "joint"})]


def measure_methods(overrides: Sequence[str], steps: int) -> None:
    """In the last of four tasks, where the memory and any frozen adapters are largest. The two take turns."""
    # As with 1,000 rows and 2%, the memory has 20 examples of each task.
    sizes = (f"train.limit={steps * BATCH_SIZE}", f"memory.fraction={20 / (steps * BATCH_SIZE)}", "train.epochs=1")
    settings = ("recipe=small", *overrides, *sizes, "train.warmup_steps=0", "eval.limit=1", "schedule=none")
    plain = at_the_last_task([*settings, "method=none"])
    for name in method_names():
        runner, seconds = at_the_last_task([*settings, f"method={name}", *SHORTCUTS.get(name, [])]), [0.0, 0.0]
        plain.cursor.step, plain.cursor.phase = 0, "train"
        for _ in range(steps):
            for at, contender in enumerate((runner, plain)):
                started = time.perf_counter()
                contender.advance()
                seconds[at] += time.perf_counter() - started
        print(f"a step of {name} takes {seconds[0] / seconds[1]:.2f} times a step of none", flush=True)
        del runner
        gc.collect()


def at_the_last_task(settings: Sequence[str]) -> Runner:
    """The earlier tasks get their first and last step only. A method's work between tasks is not timed."""
    run = plan(*settings)
    assert run.model_folder is not None
    runner = build_runner(run.settings, *encoded_tasks(run), run.model_folder)
    last = len(runner.stages) - 1
    while (runner.cursor.stage, runner.cursor.phase) != (last, "train"):
        runner.advance()
        if runner.cursor.phase == "train" and runner.cursor.stage < last:
            _hurry(runner)
    return runner


def _hurry(runner: Runner) -> None:
    runner.advance()  # the first step, in which a method may begin a cycle
    runner.cursor.step = runner.stage.steps - 1
    runner.advance()
