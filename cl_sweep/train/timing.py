"""A short timing of a model: training steps, passes and decoding, each at two sizes, and the memory that they take."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from cl_sweep.data.batches import scoring_batches
from cl_sweep.data.encoding import EncodedTask, Encoder, Example
from cl_sweep.errors import UserError
from cl_sweep.model.graphs import CALLS_BEFORE_RECORDING
from cl_sweep.model.learner import Learner
from cl_sweep.store.planned import PlannedRun
from cl_sweep.store.timings import FrozenCache, Line, Pace, Timing, timing_on
from cl_sweep.train.build import build_learner, use_frozen_cache
from cl_sweep.train.result import describe_environment

Batch = Sequence[Example]
Sample = tuple[float, float]  # tokens, and seconds

REPEATS = 5
SECONDS_FOR_REPEATS = 2
LONGEST_CALL_SECONDS = 10  # a batch that would take longer is cut down
SHORT_TOKENS = 8
DECODED_TOKENS = 4


class Timer:
    """It changes the learner's weights a little, so no run can follow on that learner."""

    def __init__(self, learner: Learner, tasks: Sequence[EncodedTask]) -> None:
        self.learner, self.optimizer = learner, learner.new_optimizer()
        self.shares = learner.why_plain is None
        size = learner.train.batch_size
        trained = [task for task in tasks if task.train]
        batches = [task.train[at : at + size] for task in trained for at in range(0, len(task.train), size)]
        usual = statistics.fmean(map(self._computed, batches))
        self.usual_batch = min(batches, key=lambda batch: abs(self._computed(batch) - usual))
        longest = max(trained, key=lambda task: max(example.length for example in task.train))
        self.longest_batch = sorted(longest.train, key=lambda example: -example.length)[:size]
        scored = max((task.scored for task in tasks), key=lambda rows: max(len(row.prompt) for row in rows))
        self.scored_batch = [scored[row] for row in scoring_batches(scored, learner.score_tokens)[0]]

    def timing(self, run: PlannedRun, loading_seconds: float = 0.0) -> Timing:
        if not run.settings.lora.layers:
            return self._timing(loading_seconds)
        # Each batch is timed several times, and so with the frozen layers' output in the cache.
        with tempfile.TemporaryDirectory() as folder:
            use_frozen_cache(replace(run, settings=replace(run.settings, output_dir=Path(folder))), self.learner)
            timing = self._timing(loading_seconds)
            seconds, trained = self._filling_the_cache(self._step, Path(folder), marker=0)
            _, scored = self._filling_the_cache(self._read, Path(folder), marker=1)
        return replace(timing, frozen=FrozenCache(seconds, trained, scored) if trained else None)

    def _filling_the_cache(self, call: Callable[[Batch], object], folder: Path, marker: int) -> tuple[float, float]:
        """The seconds and the bytes for each token of examples that are new to it."""
        batch = [replace(example, prompt=(*example.prompt[:-1], marker)) for example in self.usual_batch[:4]]
        tokens, before = sum(example.length - example.shared for example in batch), _bytes_in(folder)
        seconds = _seconds(call, batch) - _seconds(call, batch)
        return max(0.0, seconds) / tokens, (_bytes_in(folder) - before) / tokens

    def _timing(self, loading_seconds: float) -> Timing:
        learner, short = self.learner, [_shortened(self.usual_batch[0])]
        if learner.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(learner.device)
        self._step(short)  # which warms up
        idle_bytes, least = self._peak_bytes(), self._sample(self._step, short)
        # Seconds for a token, at most: one whole example pays the fixed cost of a step alone.
        most = _seconds(self._step, self.usual_batch[:1]) / self.usual_batch[0].length
        training = _line(least, self._sample(self._step, self._affordable(self.usual_batch, most)))

        longest = self._affordable(self.longest_batch, training.per_token)
        self._step(longest)
        scored = self._affordable(self.scored_batch, training.per_token / 2)
        reading = _line(self._sample(self._read, short), self._sample(self._read, scored))
        decoding = _line(self._decoding(short), self._decoding([_shortened(example) for example in scored]))
        environment = describe_environment(learner)
        return Timing(
            pace=Pace(training, reading, decoding, learner.score_tokens, self.shares),
            device=environment["device"],
            threads=environment["threads"],
            taken_at=time.time(),
            loading_seconds=loading_seconds,
            trainable_weights=len(learner.weights),
            is_on_gpu=learner.device.type == "cuda",
            idle_bytes=idle_bytes,
            peak_bytes=self._peak_bytes(),
            peak_tokens=len(longest) * longest[0].length,
            total_bytes=self._total_bytes(),
        )

    def usual_step(self, timing: Timing) -> float:
        return timing.pace.training.seconds(1, self._computed(self.usual_batch))

    def _step(self, batch: Batch) -> None:
        learner = self.learner
        loss, length = learner.update(*learner.gradient(batch, dropout_seed=0), self.optimizer, lr=1e-6)
        if not math.isfinite(loss + length):
            raise UserError("The loss or its gradient is not finite. Try model.precision=fp32.")

    def _read(self, batch: Batch) -> None:
        self.learner.generate([replace(example, answer=example.answer[-1:], max_new_tokens=1) for example in batch])

    def _decoding(self, batch: Batch) -> Sample:
        longer = [replace(example, max_new_tokens=1 + DECODED_TOKENS) for example in batch]
        steps = max(2, *map(len, self.learner.generate_tokens(longer))) - 1  # a model may stop early
        seconds = self._sample(self.learner.generate, longer)[1] - self._sample(self._read, batch)[1]
        return len(batch), max(0.0, seconds) / steps

    def _sample(self, call: Callable[[Batch], object], batch: Batch) -> Sample:
        """The first calls of a shape may plan its kernels or record its graph, so they do not count."""
        for _ in range(CALLS_BEFORE_RECORDING if self.learner.device.type == "cuda" else 0):
            call(batch)
        times = [_seconds(call, batch)]
        while len(times) <= REPEATS and sum(times[1:]) < SECONDS_FOR_REPEATS:
            times.append(_seconds(call, batch))
        answers = sum(len(example.answer) - 1 for example in batch) if call == self._read else 0
        return self._computed(batch) - answers, statistics.median(times[1:])

    def _affordable(self, batch: Batch, seconds_per_token: float) -> Batch:
        while len(batch) > 1 and self._computed(batch) * seconds_per_token > LONGEST_CALL_SECONDS:
            batch = batch[:-1]
        return batch

    def _computed(self, batch: Batch) -> int:
        return sum(example.length for example in batch) - self.shares * sum(example.shared for example in batch[1:])

    def _peak_bytes(self) -> int:
        if self.learner.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.learner.device)
        # Unlike getrusage, this does not begin at the size of the process that started this one.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    def _total_bytes(self) -> int:
        if self.learner.device.type == "cuda":
            return torch.cuda.mem_get_info(self.learner.device)[1]
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def time_a_run(run: PlannedRun, encoder: Encoder, tasks: Sequence[EncodedTask]) -> Timing:
    assert run.model_folder is not None
    started = time.perf_counter()
    learner = build_learner(run.settings, encoder.tokenizer, run.model_folder)
    with learner.kernels():
        return Timer(learner, tasks).timing(run, loading_seconds=time.perf_counter() - started)


def earlier_timing(run: PlannedRun, learner: Learner) -> Timing | None:
    """By a dry run or by `doctor`, on a device like this one."""
    environment = describe_environment(learner)
    return timing_on(run, environment["device"], environment["threads"])


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _shortened(example: Example) -> Example:
    return replace(example, prompt=example.prompt[-SHORT_TOKENS:], shared=0, answer=example.answer[-1:])


def _seconds(call: Callable[[Batch], object], batch: Batch) -> float:
    """Each of these calls ends by fetching a result from the device."""
    started = time.perf_counter()
    call(batch)
    return time.perf_counter() - started


def _line(small: Sample, large: Sample) -> Line:
    """Through the larger sample, which is the more like real work, and with neither cost below 0."""
    slope = (large[1] - small[1]) / (large[0] - small[0]) if large[0] > small[0] else math.inf
    per_token = min(max(slope, 0.0), large[1] / large[0])
    return Line(large[1] - per_token * large[0], per_token)


def matmul_flops(size: int, device: torch.device, dtype: torch.dtype = torch.float32, tries: int = 5) -> float:
    matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype)
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
