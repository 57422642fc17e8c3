"""Checkpoints: all that a runner needs to go on. A file is a SHA-256, then a torch file that loads no code."""

import hashlib
import logging
import pickle
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from cl_sweep.errors import UserError
from cl_sweep.files import replacing
from cl_sweep.store.costs import Cost
from cl_sweep.store.folder import FORMAT_VERSION, RunFolder, check_format
from cl_sweep.train.loop import Runner
from cl_sweep.train.position import Cursor, Record

log = logging.getLogger(__name__)
State = dict[str, Any]
DIGEST_BYTES = 32
ANNOUNCED_BYTES = 10**8


def save_state(path: Path, state: State) -> None:
    """Straight to the file, so that memory holds no copy of the state."""
    with replacing(path) as file:
        file.seek(DIGEST_BYTES)
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:
            raise error.__context__ or error from None  # closing its archive fails too, and hides a full disk
        checksum = _checksum(file)
        file.seek(0)
        file.write(checksum)


def _checksum(file: Any) -> bytes:
    file.seek(DIGEST_BYTES)
    return hashlib.file_digest(file, "sha256").digest()


def load_state(path: Path) -> State | None:
    """None if the file is damaged."""
    with path.open("rb") as file:
        if file.read(DIGEST_BYTES) != _checksum(file):
            return None
        file.seek(DIGEST_BYTES)
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} holds objects that only running code could restore. "
                "A plug-in's state_dict may hold numbers, text, tensors, lists and dicts."
            ) from error
    check_format(state.get("format_version"), path)
    return state


def save_checkpoint(folder: RunFolder, state: State) -> None:
    """The last two are kept, so that one damaged file costs minutes and not the run."""
    earlier = folder.checkpoint_paths()
    number = int(earlier[0].stem.rpartition("-")[2]) + 1 if earlier else 1
    save_state(folder.path / f"checkpoint-{number:08d}.ckpt", state)
    for path in earlier[1:]:
        path.unlink()


def load_checkpoint(folder: RunFolder, from_all: Callable[[Any], list[Any]] = lambda own: [own]) -> State | None:
    """The newest that is whole, in a sharded run for every process."""
    for path in folder.path.glob(".checkpoint-*.partial"):  # of a process that was killed while it wrote
        path.unlink()
    paths = folder.checkpoint_paths()
    names = from_all({path.name for path in paths})
    state, whole = None, ""
    for name in sorted(set.intersection(*names), reverse=True):
        if all(from_all((state := load_state(folder.path / name)) is not None)):
            whole = name
            break
    # A kill may come between two processes' first checkpoints.
    if not whole and (set.intersection(*names) or set.union(*names) - {"checkpoint-00000001.ckpt"}):
        raise UserError(
            f"{folder.path / max(set.union(*names))} is damaged, and no earlier checkpoint is whole.\n"
            "Restore it from a backup, or delete this run's checkpoint files to start the run again."
        )
    for newer in (path for path in paths if path.name > whole):
        log.warning("%s is damaged; going on from the checkpoint before it.", newer.name)
        newer.unlink()
    return state


def check_disk(folder: RunFolder, runner: Runner) -> None:
    """Beside the last two checkpoints, a third is being written. What a method keeps comes on top."""
    adapter, moments = runner.learner.adapter, 2 * (1 + bool(runner.replay))
    each = 4 * len(adapter.weights) * (1 + moments) + sum(tensor.nbytes for tensor in adapter.frozen)
    copies = 1 + len(runner.stages) * runner.settings.checkpoint.keep_adapters
    kept = 4 * copies * (len(adapter.weights) if adapter.has_pairs else adapter.backbone.num_parameters())
    free = shutil.disk_usage(folder.path).free + sum(path.stat().st_size for path in folder.path.rglob("*.ckpt"))
    needs = f"This run needs {3 * each / 1e9:.1f} GB for checkpoints, and its result keeps {kept / 1e9:.1f} GB"
    if 3 * each + kept > free:
        raise UserError(f"{needs}, but {free / 1e9:.1f} GB are free. Make room, or choose another output_dir.")
    if each > ANNOUNCED_BYTES:
        log.info("%s. The disk has %.0f GB free.", needs, free / 1e9)


def state_of(runner: Runner) -> State:
    stage = None if runner.finished or runner.cursor.phase in ("zero_shot", "start") else runner.stage
    stream = {"memory": list(runner.memory), "draws": runner.memory.draws, "stage": stage}
    state = {
        "cursor": asdict(runner.cursor),
        "record": asdict(runner.record),
        "costs": {account: asdict(cost) for account, cost in runner.costs.items()},
        "weights": runner.learner.weights.detach(),
        "frozen": runner.learner.adapter.frozen,
        "held": runner.learner.adapter.held,
        "evaluated_weights": runner.evaluated_weights,
        "parts": {name: part.state_dict() for name, part in _stateful_parts(runner).items()},
        "attributes": runner.attributes.dump(beside=stream),
    }
    return runner.learner.adapter.for_checkpoint(state)


def restore(runner: Runner, state: State) -> None:
    state = runner.learner.adapter.from_checkpoint(state)
    runner.learner.adapter.held = state["held"]
    runner.cursor, runner.record = Cursor(**state["cursor"]), Record(**state["record"])
    runner.costs = {account: Cost(**cost) for account, cost in state["costs"].items()}
    runner.learner.set_weights(state["weights"])
    runner.evaluated_weights = dict(state["evaluated_weights"])
    for name, part in _stateful_parts(runner).items():
        part.load_state_dict(state["parts"][name])
    if state["attributes"]:
        runner.learner.adapter.set_frozen(state["frozen"])
        stream = runner.attributes.load(state["attributes"])  # after a load_state_dict, which may have missed one
        runner.memory[:], runner.memory.draws = stream["memory"], stream["draws"]
        if stream["stage"]:
            runner.enter(stream["stage"])


def _stateful_parts(runner: Runner) -> dict[str, Any]:
    parts = {"schedule": runner.schedule, "prober": runner.prober, "average": runner.average, **runner.optimizers}
    return {name: part for name, part in parts.items() if part is not None}
