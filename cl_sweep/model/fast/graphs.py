"""CUDA graphs: the kernels of a pass are recorded once for a shape of its inputs, and from then on launched as one.

A graph runs the same kernels as the plain call. It is kept only if it gives the same result in less time, so which
shapes have one never shows in a run's numbers.
"""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from cl_sweep.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)
Function = Callable[..., Tensor]

# Recording and checking take several passes, which a rare shape would not earn back.
CALLS_BEFORE_RECORDING = 4
MAX_GRAPHS = 32
# Graphs that had to give up their memory this often stay off.
MAX_RELEASES = 3
# Attention's backward pass sums in no fixed order, so in bf16 two plain calls differ as well.
GRADIENT_TOLERANCE = 0.03


class Graphs:
    """They share their memory, so one's result, and its backward pass, must be used up before another runs."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.recorded: dict[Hashable, Recording] = {}  # the one used last comes last
        self.calls: Counter[Hashable] = Counter()
        self.releases = 0
        # Their own: when a graph is freed, torch frees the cuBLAS workspace of all that its stream has recorded.
        # That is harmless only while the workspace lies in these graphs' memory (pytorch/pytorch#193402).
        self.stream: Any = None
        self.speed_ups: list[float] = []  # of each graph that was tried

    def __call__(self, function: Function, inputs: Sequence[Tensor], variant: Hashable) -> Tensor:
        """`variant` stands for all else that the function depends on, such as the addresses of other tensors."""
        key = variant, *(tensor.shape for tensor in inputs)
        if self.is_on and key not in self.recorded:
            self.calls[key] += 1
            if self.calls[key] == CALLS_BEFORE_RECORDING + 1:
                self._try_to_record(key, function, inputs)
        if key not in self.recorded:
            return function(*inputs)
        self.recorded[key] = self.recorded.pop(key)
        return self.recorded[key](*inputs)

    def release(self) -> bool:
        """When memory has run out. True if that frees some."""
        had_graphs = bool(self.recorded)
        self.recorded, self.calls, self.releases = {}, Counter(), self.releases + had_graphs
        self.is_on &= self.releases < MAX_RELEASES
        return had_graphs

    def _try_to_record(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> None:
        plain_seconds, expected = _timed(function, inputs)
        self.stream = torch.cuda.Stream(inputs[0].device) if self.stream is None else self.stream
        pool = next((other.forward.pool() for other in self.recorded.values()), None)
        try:
            recording = Recording(function, inputs, self.stream, pool)
            _timed(recording, inputs)  # the first launch also uploads the graph
            seconds, found = _timed(recording, inputs)
            if not _agree(found, expected):
                raise RuntimeError("one gave another result than the plain call")
        except RuntimeError as error:
            if not is_out_of_memory(error):  # which is no reason to give up smaller shapes
                log.warning("Going on more slowly, without CUDA graphs: %s.", first_line(error))
                self.is_on, self.recorded = False, {}
            return
        self.speed_ups.append(plain_seconds / seconds)
        if seconds < plain_seconds:
            self.recorded[key] = recording
        if len(self.recorded) > MAX_GRAPHS:
            oldest = next(iter(self.recorded))
            del self.recorded[oldest], self.calls[oldest]


def address(tensor: Tensor) -> Hashable:
    """What a graph remembers of a tensor that is not among its inputs."""
    return tensor.data_ptr(), tensor.shape


class Recording:
    """Later inputs are copied to where the recorded ones are. Any other tensor has to stay where it is."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], stream: Any, pool: Any) -> None:
        self.inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with _capturing(self.forward, stream, pool):
            output = function(*self.inputs)
        self.output, self.slope = output.detach(), torch.empty_like(output)
        if output.requires_grad:
            with _capturing(self.backward, stream, self.forward.pool()):
                self.gradients = _gradients(output, self.inputs, self.slope)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return _Replay.apply(self, *inputs)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *inputs: Tensor) -> Tensor:
        ctx.recording = recording
        for recorded, given in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(given)
        recording.forward.replay()
        return recording.output.detach()

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        ctx.recording.slope.copy_(slopes[0])
        ctx.recording.backward.replay()
        gradients = iter(ctx.recording.gradients)
        return tuple(next(gradients).detach() if is_needed else None for is_needed in ctx.needs_input_grad)


@contextmanager
def _capturing(graph: Any, stream: Any, pool: Any) -> Iterator[None]:
    """Unlike torch.cuda.graph, it keeps the allocator's cache. The stream's GPU is the current one meanwhile."""
    collects = gc.isenabled()
    gc.disable()  # freeing an earlier run's graph is forbidden during a capture
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
    finally:
        if collects:
            gc.enable()


def _gradients(output: Tensor, inputs: Sequence[Tensor], slope: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(output, [tensor for tensor in inputs if tensor.requires_grad], slope)


def _timed(function: Function, inputs: Sequence[Tensor]) -> tuple[float, list[Tensor]]:
    """The seconds of a call with its backward pass, and the output and any gradients."""
    torch.cuda.synchronize(inputs[0].device)
    started = perf_counter()
    output = function(*inputs)
    gradients = _gradients(output, inputs, output.detach().flip(-1)) if output.requires_grad else ()
    torch.cuda.synchronize(inputs[0].device)
    return perf_counter() - started, [output.detach(), *gradients]


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    tolerance = 0 if torch.are_deterministic_algorithms_enabled() else GRADIENT_TOLERANCE
    return found[0].equal(expected[0]) and all(
        (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()
        for ours, theirs in zip(found[1:], expected[1:], strict=True)
    )
