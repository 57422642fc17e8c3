"""Writing files so that a reader, or a crash, never sees half of one."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:20]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode())


def read_note(path: Path) -> dict[str, Any]:
    """For what only informs, such as state.json or job.json: a missing or damaged file says nothing."""
    try:
        note = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return note if isinstance(note, dict) else {}


def remembered(question: object, cache: Path, find: Callable[[], Any]) -> Any:
    """An answer that takes seconds to find, and that JSON can hold."""
    path = cache / "digests" / f"{hashlib.sha256(ascii(question).encode()).hexdigest()}.json"
    if (answer := read_note(path).get("answer")) is None:
        answer = find()
        with suppress(OSError):  # a read-only cache only costs time
            write_json(path, {"answer": answer})
    return answer


def user_path(text: str | Path) -> Path:
    """With ~ expanded. Unlike Path.expanduser, it leaves a ~name that is no user alone, as a shell does."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
