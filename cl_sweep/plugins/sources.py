"""The source files behind a `_target_`, and checksums of what they do."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from cl_sweep.errors import UserError, first_line
from cl_sweep.provenance import LIBRARIES

# Never followed, even where they are installed from a checkout. The result records their versions.
NOT_FOLLOWED = {"cl_sweep", *LIBRARIES}
IMPORT_FUNCTIONS = ("import_module", "__import__")


def locate(target: str) -> Any:
    try:
        return get_object(target)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot import the `_target_` {target}: {first_line(error.__cause__ or error)}.\n"
            "Its module must be in the --config-dir, or installed."
        ) from error


def is_built_in(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "cl_sweep"


def own_files(target: str) -> dict[Path, Path]:
    """The target's module and all that it imports, unless installed. Each is keyed by its path below sys.path."""
    part = locate(target)
    source = Path(inspect.getfile(part))
    folders = [Path(entry).absolute() for entry in sys.path]
    if not is_built_in(part):
        module_path = source.parent if source.stem == "__init__" else source
        folders.append(module_path.parents[part.__module__.count(".")])
    roots = [folder for folder in dict.fromkeys(folders) if not _is_installed(folder)]

    found: dict[Path, Path] = {}
    names = [target, part.__module__]
    while names:
        for place, path in _modules_along(names.pop(), roots):
            if place not in found:
                found[place] = path
                names += imports_of(path, package=".".join(place.parent.parts))
    return found


def _is_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or folder.is_relative_to(sysconfig.get_path("stdlib"))


def _modules_along(dotted_name: str, folders: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """The files of a, a.b and a.b.c, as Python would find them. A package need not have an __init__.py."""
    names = dotted_name.split(".")
    if names[0] in NOT_FOLLOWED or not all(names):
        return
    for depth, name in enumerate(names):
        candidates = [f"{name}/__init__.py", *(name + suffix for suffix in (*EXTENSION_SUFFIXES, ".py"))]
        files = [(folder, file) for folder in folders for file in candidates if (folder / file).is_file()]
        if files:
            folder, file = files[0]
            yield Path(*names[:depth], file), folder / file
            folders = [folder] if file == candidates[0] else []
        folders = [folder / name for folder in folders]


def parse_source(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes() if path.suffix == ".py" else b"")
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}.") from error


def imports_of(path: Path, package: str) -> Iterator[str]:
    for node in ast.walk(parse_source(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = _absolute("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORT_FUNCTIONS):
            names = [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
            yield from (_absolute(name, package) for name in names if isinstance(name, str))


def _absolute(name: str, package: str) -> str:
    try:
        return resolve_name(name, package)
    except ImportError:  # as in a `try: from . import helper` that falls back to a plain import
        return ""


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
