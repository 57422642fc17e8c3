"""python -m benchmarks.operations: what a step, a probe and a decoded token ask of a GPU, counted on a simulated one.

The model has Qwen3-0.6B's layers and heads, but is narrow, which changes no count. Views and allocations launch
nothing, and attention, RMSNorm and a CUDA graph count as one launch each way.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.methods import SHORTCUTS, at_the_last_task, method_names
from benchmarks.qwen3 import SHAPE, save_random_qwen3
from benchmarks.simulated import Device, simulated_gpu
from cl_sweep.console import aligned
from cl_sweep.model.fast.engine import PackedEngine
from cl_sweep.model.fast.graphs import Graphs
from cl_sweep.model.tiny import VOCABULARY, tiny_folder

NARROW = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
SETTINGS = ["stream=demo", "stream.orders=[[mood,place]]", "recipe=smoke", "compute.device=cuda", "eval.limit=1"]
SETTINGS += ["memory.fraction=0.5", "eval.max_new_tokens=1"]


class Counts(NamedTuple):
    launches: float
    waits: float
    copies: float  # to the device


class Counter:
    def __init__(self, device: Device, settings: Sequence[str]) -> None:
        self.device, self.settings = device, settings

    def step(self, method: str, graphs: bool) -> Counts:
        """The mean of four in the second task, with dropout, the clip and the optimiser."""
        runner = self._runner(graphs, f"method={method}", "schedule=none", *SHORTCUTS.get(method, []))
        return self._mean(runner.advance, times=4)

    def probe(self, cue: str, graphs: bool) -> Counts:
        """With one token to decode, where the cue needs outputs."""
        prober = self._runner(graphs, "method=fixed", f"cue={cue}").prober
        prober.use([replace(probe, max_new_tokens=1) for probe in prober.probes])
        return self._mean(prober.measure)

    def token(self, graphs: bool) -> Counts:
        runner = self._runner(graphs, "method=none")
        runner.learner.stop_token = -1

        def decoding(tokens: int) -> Counts:
            batch = [replace(example, max_new_tokens=tokens) for example in runner.stage.batch(1)]
            return self._mean(lambda: runner.learner.generate_tokens(batch))

        return Counts(*(more - fewer for more, fewer in zip(decoding(3), decoding(2), strict=True)))

    def _runner(self, graphs: bool, *overrides: str) -> Any:
        # Without graphs on the way, since recording is slow here.
        runner: Any = at_the_last_task([*self.settings, *overrides, "compute.cuda_graphs=false"])
        if isinstance(engine := runner.learner.engine, PackedEngine):
            engine.training_graphs.is_on = engine.inference_graphs.is_on = graphs
        return runner

    def _mean(self, work: Callable[[], object], times: int = 1) -> Counts:
        """As in the middle of a long run: each shape has its graph, and recording it is not counted."""
        device, record = self.device, Graphs._try_to_record

        def uncounted(*arguments: Any) -> None:
            before = device.launches.copy(), device.waits.copy()
            record(*arguments)
            device.launches, device.waits = before

        with (
            patch("cl_sweep.model.fast.graphs.CALLS_BEFORE_RECORDING", 0),
            patch.object(Graphs, "_try_to_record", uncounted),
        ):
            work()  # the first step also makes the optimiser's state
            for count in (device.launches, device.waits, device.copies):
                count.clear()
            for _ in range(times):
                work()
        return Counts(device.launches.total() / times, device.waits.total() / times, len(device.copies) / times)


@contextmanager
def counting(*overrides: str, layers: int = SHAPE["num_hidden_layers"]) -> Iterator[Counter]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_random_qwen3(tiny_folder(folder), folder / "qwen3", **NARROW, num_hidden_layers=layers)
        with simulated_gpu() as device:
            yield Counter(device, [*SETTINGS, f"model.path={folder / 'qwen3'}", f"output_dir={folder}", *overrides])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for a run, such as lora.layers=6")
    parser.add_argument("--method", action="append", help="whose step is counted (default: all)")
    options = parser.parse_intermixed_args()
    rows = [["", "launches", "without graphs", "waits", "copies to the device"]]

    def add(name: str, count: Callable[..., Counts], *arguments: str) -> None:
        usual, plain = count(*arguments, graphs=True), count(*arguments, graphs=False)
        rows.append([name, f"{usual.launches:.0f}", f"{plain.launches:.0f}", f"{usual.waits:g}", f"{usual.copies:g}"])

    with counting(*options.overrides) as counter:
        for method in options.method or method_names():
            add(f"a step of {method}", counter.step, method)
        for cue in ("kl", "perf"):
            add(f"a probe of the {cue} cue", counter.probe, cue)
        add("a decoded token", counter.token)
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
