"""File locks that the kernel frees when their owner dies, however it dies.

They are POSIX (`fcntl`) locks, since some compute nodes refuse `flock`. `filelock` has only the latter, and `fasteners`
cannot look at a lock without creating its file, which `status` must do in a folder that it may not write to.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cl_sweep.errors import UserError

# A process gets its own POSIX lock again for the asking, and loses it by closing any descriptor of the file.
_held_here: set[Path] = set()


@contextmanager
def exclusive(path: Path, patience_seconds: float, refusal: str) -> Iterator[None]:
    path = path.resolve()
    if path in _held_here:
        raise UserError(refusal)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        deadline = time.monotonic() + patience_seconds
        while not _try_lock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise UserError(refusal)
            time.sleep(0.02)
        _held_here.add(path)
        try:
            yield
        finally:
            _held_here.remove(path)


def is_held(path: Path) -> bool:
    if path.resolve() in _held_here:
        return True
    try:
        with path.open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.lockf(file, mode | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # POSIX allows either for a lock that is taken
        return False
    except OSError as error:
        raise UserError(
            f"Cannot lock {file.name}: {error.strerror}. Choose an output_dir on a file system with POSIX locks."
        ) from error
    return True
