"""Each of a GPU's options against Trainer with PEFT. All are in one process, and take turns task by task."""

import time
from collections.abc import Sequence
from itertools import product

from benchmarks.contenders import OURS, USUAL, Contender, make_contender
from benchmarks.sample import encoded_tasks, plan, scoring_sample, training_sample, warm_ups
from cl_sweep.console import aligned
from cl_sweep.data.encoding import EncodedTask
from cl_sweep.store.planned import PlannedRun

OPTIONS = ("compute.cuda_graphs=false", "compute.deterministic=false")
TRAINER = "Trainer with PEFT"


def compare_options(overrides: Sequence[str], steps: int, scored: int) -> None:
    """Both counts are for each task."""
    run = plan(*overrides)
    runs = {TRAINER: run, "the defaults": run} | {option: plan(*overrides, option) for option in OPTIONS}
    contenders = {name: make_contender(USUAL if name == TRAINER else OURS, it, scored) for name, it in runs.items()}
    _, tasks = encoded_tasks(run)
    training: dict[str, float] = dict.fromkeys(runs, 0.0)
    scoring = training.copy()
    # Scoring comes first, while all have the same weights, and so decode the same tokens.
    for task, name in product(tasks, runs):
        scoring[name] += _scoring_seconds(contenders[name], task, scored)
    for task, name in product(tasks, runs):
        training[name] += _training_seconds(contenders[name], task, steps, runs[name], name == TRAINER)
    rows = [["", "a step, ms", "times as fast", "scoring an example, ms", "times as fast"]]
    for name in runs:
        rows.append([name])
        for seconds, count in ((training, steps), (scoring, scored)):
            rows[-1] += [f"{1000 * seconds[name] / count / len(tasks):.2f}", f"{seconds[TRAINER] / seconds[name]:.2f}"]
    print("\n".join(aligned(rows)), flush=True)


def _scoring_seconds(contender: Contender, task: EncodedTask, count: int) -> float:
    contender.score(scoring_sample(task, 1, 8))
    sample, started = scoring_sample(task, 1, count), time.perf_counter()
    contender.score(sample)
    return time.perf_counter() - started


def _training_seconds(contender: Contender, task: EncodedTask, steps: int, run: PlannedRun, is_trainer: bool) -> float:
    sample = training_sample(task, run.settings.train.batch_size, steps)
    for _ in range(warm_ups(run) if run.settings.compute.cuda_graphs and not is_trainer else 1):
        contender.train(sample)
    started = time.perf_counter()
    started += contender.train(sample)
    return time.perf_counter() - started
