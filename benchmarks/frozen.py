"""A run with the adapter on all layers, against one on the last few whose study has the others' output in its cache."""

import tempfile
import time
from collections.abc import Sequence

from benchmarks.sample import plan
from cl_sweep.metrics import backward_transfer, overall_performance
from cl_sweep.train.build import load_runner

LAYERS = "lora.layers=6"


class Run:
    """Timed from reading the data and loading the model to the last score."""

    def __init__(self, *overrides: str) -> None:
        planned, started = plan(*overrides), time.perf_counter()
        self.runner = load_runner(planned)[1]
        self.seconds = time.perf_counter() - started

    def advance(self, pieces: int) -> None:
        started = time.perf_counter()
        for _ in range(pieces):
            if not self.runner.finished:
                self.runner.advance()
        self.seconds += time.perf_counter() - started

    def __str__(self) -> str:
        scores = self.runner.record.scores
        return f"{self.seconds:.0f} s (OP {overall_performance(scores):.2f}, BWT {backward_transfer(scores):.2f})"


def measure_frozen_layers(overrides: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        common = (*overrides, "recipe=small", f"output_dir={folder}")
        cold = Run(*common, LAYERS, "method=none", "seed=1")
        while not cold.runner.finished:
            cold.advance(1)
        warm, whole = Run(*common, LAYERS, "method=gate"), Run(*common, "method=gate")
        # They take turns, so that a busy machine slows both alike.
        while not (warm.runner.finished and whole.runner.finished):
            for run in (warm, whole):
                run.advance(10)
        size = sum(path.stat().st_size for path in plan(*common).settings.study_dir.rglob("*.bin"))
    print(f"{LAYERS}, method=none, filling a cache of {size / 1e9:.2f} GB: {cold}")
    print(f"{LAYERS}, method=gate with another seed: {warm}")
    print(f"all layers, method=gate: {whole}, or {whole.seconds / warm.seconds:.2f} times as long", flush=True)
