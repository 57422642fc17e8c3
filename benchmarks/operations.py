"""python -m benchmarks.operations: what a step, a probe and a decoded token ask of a GPU, counted on a simulated one.

The model has Qwen3-0.6B's layers and heads, but is narrow, which changes no count. Views and allocations launch
nothing, and compiled kernels are not simulated, so their work is counted as torch's own operations.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.methods import SHORTCUTS, at_the_last_task, method_names
from benchmarks.qwen3 import SHAPE, save_random_qwen3
from benchmarks.simulated import Device, simulated_gpu
from cl_sweep.console import aligned
from cl_sweep.model.graphs import CALLS_BEFORE_RECORDING
from cl_sweep.model.tiny import VOCABULARY, tiny_folder

NARROW = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
SETTINGS = ["stream=demo", "stream.orders=[[mood,place]]", "recipe=smoke", "compute.device=cuda", "eval.limit=1"]
SETTINGS += ["train.epochs=4", "memory.fraction=0.5"]


class Counts(NamedTuple):
    launches: int
    waits: int
    copies: int  # to the device


class Counter:
    def __init__(self, device: Device, settings: Sequence[str]) -> None:
        self.device, self.settings = device, settings

    def step(self, method: str, graphs: bool) -> Counts:
        """The median of three, in the second task, with dropout, the clip and the optimiser."""
        runner = self._runner(graphs, f"method={method}", "schedule=none", *SHORTCUTS.get(method, []))
        return sorted(self._after_warming_up(runner.advance, graphs, times=3))[1]

    def probe(self, cue: str, graphs: bool) -> Counts:
        """With one token to decode, where the cue needs outputs."""
        prober = self._runner(graphs, "method=fixed", f"cue={cue}").prober
        prober.use([replace(probe, max_new_tokens=1) for probe in prober.probes])
        return self._after_warming_up(prober.measure, graphs)[0]

    def token(self, graphs: bool) -> Counts:
        runner = self._runner(graphs, "method=none")
        runner.learner.stop_token = -1

        def decoding(tokens: int) -> Counts:
            batch = [replace(example, max_new_tokens=tokens) for example in runner.stage.batch(1)]
            return self._after_warming_up(lambda: runner.learner.generate_tokens(batch), graphs)[0]

        return Counts(*(more - fewer for more, fewer in zip(decoding(3), decoding(2), strict=True)))

    def _runner(self, graphs: bool, *overrides: str) -> Any:
        return at_the_last_task([*self.settings, *overrides, f"compute.cuda_graphs={graphs}"])

    def _after_warming_up(self, work: Callable[[], object], graphs: bool, times: int = 1) -> list[Counts]:
        device, counts = self.device, []
        for _ in range((2 * CALLS_BEFORE_RECORDING if graphs else 1) + times):
            before = device.launches.total(), device.waits.total(), len(device.copies)
            work()
            after = device.launches.total(), device.waits.total(), len(device.copies)
            counts.append(Counts(*(now - then for now, then in zip(after, before, strict=True))))
        return counts[-times:]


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
        rows.append([name, *map(str, (usual.launches, plain.launches, usual.waits, usual.copies))])

    with counting(*options.overrides) as counter:
        for method in options.method or method_names():
            add(f"a step of {method}", counter.step, method)
        for cue in ("kl", "perf"):
            add(f"a probe of the {cue} cue", counter.probe, cue)
        add("a decoded token", counter.token)
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
