"""Checkpoints: a SHA-256, then a torch file that loads without running any code."""

import hashlib
import logging
import pickle
from pathlib import Path
from typing import Any

import torch

from cl_sweep.errors import UserError
from cl_sweep.files import replacing
from cl_sweep.store.folder import FORMAT_VERSION, RunFolder, check_format

log = logging.getLogger(__name__)
DIGEST_BYTES = 32


def save_state(path: Path, state: dict[str, Any]) -> None:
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


def load_state(path: Path) -> dict[str, Any] | None:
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


class Checkpoints:
    """The last two are kept, so that one damaged file costs minutes and not the run."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def save(self, state: dict[str, Any]) -> None:
        earlier = self.folder.checkpoint_paths()
        number = int(earlier[0].stem.rpartition("-")[2]) + 1 if earlier else 1
        save_state(self.folder.path / f"checkpoint-{number:08d}.ckpt", state)
        for path in earlier[1:]:
            path.unlink()

    def load(self) -> dict[str, Any] | None:
        damaged: list[Path] = []
        for path in self.folder.checkpoint_paths():
            if (state := load_state(path)) is not None:
                for newer in damaged:
                    log.warning("%s is damaged; going on from the checkpoint before it.", newer.name)
                    newer.unlink()
                return state
            damaged.append(path)
        if damaged:
            raise UserError(
                f"{damaged[0]} is damaged, and no earlier checkpoint is whole.\n"
                "Restore it from a backup, or delete this run's checkpoint files to start the run again."
            )
        return None
