"""The data files of a plug-in: those that its source or its settings name, unless it writes them."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cl_sweep.plugins.sources import parse_source

WRITES_ITSELF = ("write_text", "write_bytes", "touch")  # of a path
WRITES_ITS_FIRST_ARGUMENT = re.compile(r"save\w*|to_(csv|json|parquet|pickle)|\w*FileHandler")
WRITES_ITS_SECOND_ARGUMENT = ("torch.save", "save_file", "safetensors.torch.save_file")
LOOKS_ABOVE = re.compile(r"\.parent\.parent\b|\.parents\[1\]")  # its own folder
WRITING_MODE = re.compile(r"[wax][bt+]*")


def data_files(source: Path, uses: list[dict[str, Any]]) -> list[Path]:
    """A name is looked for beside the source, in the working folder, and in the folders that are named there."""
    tree = parse_source(source)
    outputs = _outputs(tree)
    names = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names |= {text for use in uses for key, value in use.items() if key not in outputs for text in _texts(value)}
    paths = {name: os.path.expanduser(name) for name in sorted(names) if not name.endswith(".py")}  # noqa: PTH111
    above = [source.parent.parent] if LOOKS_ABOVE.search(ast.unparse(tree)) else []
    folders = [base / name for base in (source.parent, Path.cwd(), *above) for name in ("", *paths.values())]
    # Unlike Path's, these tests take any text.
    folders = list(filter(os.path.isdir, folders))
    found = filter(
        os.path.isfile, (folder / paths[name] for name in paths if name not in outputs for folder in folders)
    )
    return list(dict.fromkeys(Path(os.path.normpath(path)) for path in found))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _outputs(tree: ast.Module) -> set[str]:
    """The texts, variables and fields from which the path of a written file is made."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for function in functions:
        _rename_locals(function)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    words = {word for call in calls for word in _words(_written_path(call))}
    assignments = [
        (_words(node.targets[0] if isinstance(node, ast.Assign) else node.target), _words(node.value))
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign)
    ]
    for call in calls:
        called = ast.unparse(call.func).rpartition(".")[2]
        assignments += [pair for it in functions if it.name == called for pair in _arguments(it, call)]
    while more := {word for target, value in assignments if target & words for word in value} - words:
        words |= more
    return words


def _rename_locals(function: ast.FunctionDef) -> None:
    """So that one function's `path` is not taken for another's."""
    parameters = [node for node in ast.walk(function) if isinstance(node, ast.arg) and node.arg != "self"]
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    own = {node.arg for node in parameters} | {node.id for node in names if isinstance(node.ctx, ast.Store)}
    for parameter in parameters:
        parameter.arg = f"{function.lineno}:{parameter.arg}"
    for name in names:
        name.id = f"{function.lineno}:{name.id}" if name.id in own else name.id


def _arguments(function: ast.FunctionDef, call: ast.Call) -> Iterator[tuple[set[str], set[str]]]:
    """A call of one of the module's own functions assigns to its parameters."""
    parameters = {it.arg.rpartition(":")[2]: it.arg for it in function.args.args if it.arg != "self"}
    given = dict(zip(parameters, call.args, strict=False)) | {str(it.arg): it.value for it in call.keywords}
    yield from (({parameters[name]}, _words(given[name])) for name in parameters.keys() & given.keys())


def _written_path(call: ast.Call) -> ast.AST | None:
    function, owner = ast.unparse(call.func), getattr(call.func, "value", None)
    name, arguments = function.rpartition(".")[2], [*call.args, *(word.value for word in call.keywords), None, None]
    if name == "open":
        modes = [WRITING_MODE.fullmatch(str(getattr(node, "value", ""))) for node in arguments]
        return (owner if modes[0] else arguments[0]) if any(modes) else None
    if function in WRITES_ITS_SECOND_ARGUMENT:
        return arguments[1]
    if name in WRITES_ITSELF:
        return owner
    return arguments[0] if WRITES_ITS_FIRST_ARGUMENT.fullmatch(name) else None


def _words(node: ast.AST | None) -> set[str]:
    found = (getattr(part, key, None) for part in (ast.walk(node) if node else ()) for key in ("id", "attr", "value"))
    return {word for word in found if isinstance(word, str)} - {"self"}
