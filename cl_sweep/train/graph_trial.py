"""Whether compute.cuda_graphs works here, and pays. `doctor` asks last: a failure can spoil the GPU's state."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cl_sweep.data.encoding import Example
from cl_sweep.errors import first_line
from cl_sweep.findings import Finding
from cl_sweep.model.learner import Learner
from cl_sweep.model.packed import PackedEngine

WORTHWHILE_SPEED_UP = 1.1
DECODED_TOKENS = 16


def try_graphs(learner: Learner, batches: Sequence[Sequence[Example]], tolerance: float) -> Finding:
    is_on = learner.compute.cuda_graphs
    keep_off = "Set compute.cuda_graphs=false" if is_on else "Leave compute.cuda_graphs off"
    eager_seconds, expected = _work(learner, batches, graphs=False)
    try:
        seconds, found = _work(learner, batches, graphs=True)
    except RuntimeError as error:
        return Finding("FAILED" if is_on else "note", f"they fail here ({first_line(error)}). {keep_off}.")
    errors = [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(found, expected, strict=True)]
    if not all(error <= tolerance for error in errors):
        return Finding(
            "FAILED" if is_on else "note", f"they give other numbers here. {keep_off}, and please report this."
        )
    speed_up = eager_seconds / seconds
    pays = speed_up >= WORTHWHILE_SPEED_UP
    advice = ("Keep them on" if is_on else "Turn them on with compute.cuda_graphs=true") if pays else keep_off
    return Finding("ok" if pays == is_on else "note", f"the same numbers, at {speed_up:.1f} times the speed. {advice}.")


def _work(learner: Learner, batches: Sequence[Sequence[Example]], graphs: bool) -> tuple[float, list[Tensor]]:
    """The seconds and the results of a second round, which only replays what the first one recorded."""
    engine = learner.engine
    assert isinstance(engine, PackedEngine)
    engine.compute = replace(learner.compute, cuda_graphs=graphs)
    # Any token will do, if it is the same both times and does not stop.
    token = int(learner.stop_token == 0)
    results: list[Tensor] = []

    def choose(logits: Tensor, rows: Sequence[int]) -> Tensor:
        results.append(logits.float() - logits.float().mean(-1, keepdim=True))
        return logits.new_full((len(rows),), token).long()

    for seed in range(2):
        results.clear()
        started = time.perf_counter()
        for batch in batches:
            results.append(learner.gradient(batch, dropout_seed=seed)[1])
        with torch.no_grad():
            engine.generate([replace(example, max_new_tokens=DECODED_TOKENS) for example in batches[seed]], choose)
    engine.compute = learner.compute
    return time.perf_counter() - started, results
