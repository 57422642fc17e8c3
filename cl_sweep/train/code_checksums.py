"""Checksums of what source files do, without their comments and layout.

`python -m cl_sweep.train.code_checksums` records those of the built-in methods and schedules. One that differs from its
record has been edited in a clone, and its runs are new ones.
"""

import ast
import hashlib
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from cl_sweep.provenance import PACKAGE
from cl_sweep.train.plugins import imports_of, parse_source

RECORD = Path(__file__).with_suffix(".toml")
FOLLOWED = ("methods", "replay")
# These import the parts of many methods, of which a run uses only those that its settings name.
NOT_FOLLOWED = ("cl_sweep.replay", "cl_sweep.replay.released")


def code_checksum(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(_code(path, path.read_bytes()) for path in paths)).hexdigest()


@cache
def _code(path: Path, content: bytes) -> bytes:
    if path.suffix != ".py":
        return content
    return ascii(_outline(parse_source(path), keeps_docstrings=b"__doc__" in content)).encode()


def _outline(node: Any, keeps_docstrings: bool) -> Any:
    """Unlike ast.dump, it is the same in every version of Python, which add fields that are empty here."""
    if isinstance(node, list):
        return [_outline(item, keeps_docstrings) for item in node if keeps_docstrings or not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _outline(value, keeps_docstrings) for name, value in ast.iter_fields(node)}
    return type(node).__name__, [(name, value) for name, value in fields.items() if value not in (None, [])]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def edited_modules(used: Iterable[str]) -> dict[str, str]:
    """Among these names and the built-in modules that they import."""
    modules, waiting, edited, seen = _built_in_modules(), list(used), {}, set()
    while waiting:
        name = waiting.pop()
        name = name if name in modules else name.rpartition(".")[0]
        if name in modules and name not in seen:
            seen.add(name)
            checksum, imports = modules[name]
            waiting += imports if name not in NOT_FOLLOWED else ()
            if checksum != _recorded().get(name):
                edited[name] = checksum
    return edited


@cache
def _built_in_modules() -> dict[str, tuple[str, list[str]]]:
    """Read once, as they are imported once."""
    modules = {}
    for path in sorted(path for folder in FOLLOWED for path in (PACKAGE / folder).rglob("[!.]*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        imports = list(imports_of(path, package=".".join(parts[:-1])))
        modules[".".join(parts).removesuffix(".__init__")] = code_checksum([path])[:12], imports
    return modules


@cache
def _recorded() -> dict[str, str]:
    return tomllib.loads(RECORD.read_text(encoding="utf-8"))


def record() -> str:
    lines = [f'"{name}" = "{checksum}"\n' for name, (checksum, _) in _built_in_modules().items()]
    return "# Written by `make checksums`.\n" + "".join(lines)


if __name__ == "__main__":
    RECORD.write_text(record(), encoding="utf-8")
