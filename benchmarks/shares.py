"""Where a CPU's time goes in training and in scoring, on the samples of the comparison."""

from collections import Counter

import torch

from benchmarks.contenders import Ours
from benchmarks.sample import encoded_tasks, scoring_sample, training_sample
from cl_sweep.store.planned import PlannedRun

KINDS = {"products": ("linear", "mm"), "attention": ("attention",), "dropout's draws": ("random", "::ge")}


def measure_profile(run: PlannedRun) -> None:
    ours, tasks = Ours(run), encoded_tasks(run)[1]
    phases = {
        "training": lambda: [ours.train(training_sample(task, run.settings.train.batch_size, 2)) for task in tasks],
        "scoring": lambda: [ours.score(scoring_sample(task, 16, 2)) for task in tasks],
    }
    for phase, work in phases.items():
        work()  # warms up
        with torch.profiler.profile() as profile:
            work()
        spent: Counter[str] = Counter()
        for event in profile.key_averages():
            kind = next((kind for kind, words in KINDS.items() if any(word in event.key for word in words)), "the rest")
            spent[kind] += event.self_cpu_time_total
        print(f"{phase}: " + ", ".join(f"{kind} {time / spent.total():.0%}" for kind, time in spent.most_common()))
