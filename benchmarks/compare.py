"""Training and scoring, three ways. Each contender has a process of its own, and they take turns task by task."""

import multiprocessing
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.contenders import GROUPED, OURS, PADDING_FREE, USUAL, Contender, make_contender
from benchmarks.peak import matmul_peak, packed_flops
from benchmarks.sample import Sample, encoded_tasks, scoring_sample, trained_weights, training_sample, warm_ups
from cl_sweep.console import aligned
from cl_sweep.store.planned import PlannedRun

_contender: Contender


@dataclass
class Timing:
    load_seconds: float
    seconds: list[float] = field(default_factory=list)  # for each turn
    peak_bytes: int = 0
    outputs: dict[str, str] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return sum(self.seconds)


def compare(run: PlannedRun, train_batches: int, score_batches: int, score_batch_size: int, rounds: int) -> None:
    encoder, tasks = encoded_tasks(run)
    tunings = (GROUPED,) if encoder.has_encoder else (GROUPED, PADDING_FREE)  # transformers cannot flatten for T5
    samples = {
        "train": [training_sample(task, run.settings.train.batch_size, train_batches) for task in tasks],
        "score": [scoring_sample(task, score_batch_size, score_batches) for task in tasks],
    }
    peak = matmul_peak(run)
    training = _race(run, "train", (USUAL, *tunings, OURS), samples["train"] * rounds, score_batch_size)
    scoring = _race(run, "score", (USUAL, GROUPED, OURS), samples["score"] * rounds, score_batch_size)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        weights = worker.submit(trained_weights, run).result().clone()
    later = _race(run, "score", (USUAL, GROUPED, OURS), samples["score"] * rounds, score_batch_size, weights)
    peak = max(peak, matmul_peak(run))

    tuned = min(tunings, key=lambda name: training[name].total)
    columns = {"(a) usual": (USUAL, USUAL), "(b) tuned": (tuned, GROUPED), OURS: (OURS, OURS)}
    trained, scored = [training[name] for name, _ in columns.values()], [scoring[name] for _, name in columns.values()]

    def whole_run_hours(training: Timing, scoring: Timing) -> float:
        """Each task's pace, over all its epochs and all its scorings, without replay."""
        seconds = training.load_seconds
        for at, task in enumerate(tasks):
            for phase, timing, examples in (
                ("train", training, run.settings.train.epochs * len(task.train)),
                ("score", scoring, (len(tasks) - at) * len(task.scored)),
            ):
                seconds += fmean(timing.seconds[at :: len(tasks)]) * examples / len(samples[phase][at].shuffled)
        return seconds / 3600

    figures = {
        "training, s": [timing.total for timing in trained],
        "scoring, s": [timing.total for timing in scored],
        "scoring a trained adapter, s": [timing.total for timing in later.values()],
        "load, train and score, s": [a.load_seconds + a.total + b.total for a, b in zip(trained, scored, strict=True)],
        "a whole run, projected, h": [whole_run_hours(a, b) for a, b in zip(trained, scored, strict=True)],
        "peak memory in training, GB": [timing.peak_bytes / 1e9 for timing in trained],
        "peak memory in scoring, GB": [timing.peak_bytes / 1e9 for timing in scored],
    }
    rows = [["", *columns, "(a)/ours", "(b)/ours"]]
    rows += [[name, *(f"{x:.2f}" for x in (a, b, ours, a / ours, b / ours))] for name, (a, b, ours) in figures.items()]
    print("\n".join(aligned(rows)))
    print(f"(b) trains {tuned}: " + ", ".join(f"{name} {training[name].total:.1f} s" for name in tunings))
    for phase, timings in (("train", trained), ("score", scored)):
        ours = timings[-1]
        for name, other in zip(("(a)", "(b)"), timings, strict=False):
            ratios = [theirs / mine for theirs, mine in zip(other.seconds, ours.seconds, strict=True)]
            print(f"{phase}: {name}/ours by turn: {', '.join(f'{ratio:.2f}' for ratio in ratios)}")
        flops = rounds * packed_flops(run, samples[phase], backward=phase == "train") / ours.total
        count = sum(len(sample.shuffled) for sample in samples[phase])
        print(
            f"{phase}: {count} examples; {flops / 1e9:.0f} GFLOP/s, "
            f"{flops / peak:.0%} of the matmul peak of {peak / 1e9:.0f}"
        )
    references = {example.id: example for sample in samples["score"] for example in sample.shuffled}
    for adapter, race in (("untrained", scoring), ("trained", later)):
        outputs = race[OURS].outputs
        same = sum(output == race[USUAL].outputs[key] for key, output in outputs.items())
        score = fmean(references[key].score(output) for key, output in outputs.items())
        print(f"{adapter}: {same} of {len(outputs)} greedy outputs equal those of (a); they score {score:.1f}")


def _race(
    run: PlannedRun,
    phase: str,
    names: Sequence[str],
    samples: list[Sample],
    batch_size: int,
    weights: torch.Tensor | None = None,
) -> dict[str, Timing]:
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        timings = {
            name: Timing(worker.submit(_load, name, run, batch_size, weights).result())
            for name, worker in workers.items()
        }
        # The longest examples, so that no turn pays for memory that a real run takes once.
        longest = sorted((item for sample in samples for item in sample.grouped), key=lambda item: -item.length)[:8]
        for worker in workers.values():
            worker.submit(_turn, phase, Sample("warm-up", longest, longest)).result()
        for sample in samples * warm_ups(run) if phase == "train" else ():
            workers[OURS].submit(_turn, phase, sample).result()
        for turn, sample in enumerate(samples):
            print(f"{phase}: turn {turn + 1} of {len(samples)}", file=sys.stderr, flush=True)
            for name in names if turn % 2 else reversed(names):
                seconds, timings[name].peak_bytes, outputs = workers[name].submit(_turn, phase, sample).result()
                timings[name].seconds.append(seconds)
                timings[name].outputs |= outputs
    return timings


def _load(name: str, run: PlannedRun, batch_size: int, weights: torch.Tensor | None) -> float:
    global _contender
    started = time.perf_counter()
    _contender = make_contender(name, run, batch_size)
    if weights is not None:
        _contender.set_weights(weights)
    return time.perf_counter() - started


def _turn(phase: str, sample: Sample) -> tuple[float, int, dict[str, str]]:
    started, outputs = time.perf_counter(), {}
    if phase == "train":
        started += _contender.train(sample)
    else:
        outputs = _contender.score(sample)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        return time.perf_counter() - started, torch.cuda.max_memory_allocated(), outputs
    # Linux only. getrusage would not do: a child inherits its parent's peak.
    peak_kb = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return time.perf_counter() - started, 1024 * int(peak_kb), outputs
