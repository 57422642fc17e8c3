"""Which code and libraries produced a result."""

import hashlib
import platform
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

from cl_sweep.version import __version__

PACKAGE = Path(__file__).parent
LIBRARIES = ("torch", "transformers", "peft", "tokenizers", "rouge-score", "nltk", "numpy")


def source_files() -> list[Path]:
    return sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".toml"))


@cache
def code_version() -> str:
    """The release and a checksum of the source: the same for a checkout, a wheel and a job's frozen copy."""
    checksum = hashlib.sha256()
    for path in source_files():
        checksum.update(path.relative_to(PACKAGE).as_posix().encode() + b"\0" + path.read_bytes())
    return f"{__version__}+{checksum.hexdigest()[:12]}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@cache
def library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
