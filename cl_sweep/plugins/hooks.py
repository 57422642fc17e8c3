"""Finds what a plug-in defines that nothing will ever call or read: most often, a hook under a wrong name."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

from cl_sweep.methods import Method
from cl_sweep.plugins.sources import is_built_in, parse_source
from cl_sweep.replay import Cue, Schedule

# `model.update(...)` is no call of an `update` that the plug-in defines.
ARGUMENTS = {"model", "task", "stage", "step", "prober", "reading", "memory"}


def unknown_hooks(part: Any, files: Iterable[Path]) -> list[str]:
    """A message for each. `files` are the researcher's own, in which a helper would be called."""
    role = next(role for role in (Method, Schedule, Cue) if isinstance(part, role))
    if is_built_in(type(part)):
        return []
    files = {*files, Path(inspect.getfile(type(part)))}
    own = [cls for cls in type(part).__mro__ if Path(getattr(inspect.getmodule(cls), "__file__", "")) in files]
    inherited = {name for cls in type(part).__mro__ if cls not in own for name in vars(cls)}
    known = {*dir(role), *inspect.get_annotations(role), *inherited}
    hooks = sorted(name for name in dir(role) if not name.startswith("_"))
    used = {name for path in files for name in _names_used(parse_source(path), inside=())}
    used |= {field.name for field in fields(part)} if is_dataclass(part) else set()

    messages = [*_wrong_signatures(part), *_hidden_hooks(type(part))] if role is Method else []
    for cls in own:
        for name, value in vars(cls).items():
            if name in known or name in used or name.startswith("__"):
                continue
            is_public_function = inspect.isroutine(value) and not name.startswith("_")
            close = get_close_matches(name, hooks, n=1, cutoff=0.7 if is_public_function else 0.85)
            if close:
                messages.append(f"{cls.__name__}.{name} is unknown, and would be ignored. Did you mean '{close[0]}'?")
            elif is_public_function:
                choices = ", ".join(hook for hook in hooks if inspect.isfunction(getattr(role, hook)))
                messages.append(
                    f"{cls.__name__}.{name} is no hook, and nothing calls it. The hooks are {choices}. "
                    "If it is a helper, start its name with _."
                )
    return messages


def _wrong_signatures(method: Method) -> Iterator[str]:
    for name, hook in vars(Method).items():
        if not inspect.isfunction(hook) or name.startswith("_"):
            continue
        _, *expected = inspect.signature(hook).parameters
        try:
            signature = inspect.signature(getattr(method, name))
            signature.bind(*expected)
            fits = all(
                given == wanted or given not in expected
                for given, wanted in zip(signature.parameters, expected, strict=False)
            )
        except TypeError:  # also where an attribute hides the hook
            fits = False
        if not fits:
            yield f"{type(method).__name__}.{name} should be defined as {name}(self, {', '.join(expected)})."


def _hidden_hooks(cls: type) -> Iterator[str]:
    """Of two methods that a class inherits from, the first hides the other's hooks unless it calls super()."""
    bases = [base for base in cls.__mro__ if issubclass(base, Method) and base is not Method]
    for name in (name for name, hook in vars(Method).items() if inspect.isfunction(hook)):
        for first, second in pairwise(base for base in bases if name in vars(base)):
            if "super" in getattr(getattr(vars(first)[name], "__code__", None), "co_names", ()):
                continue
            if not issubclass(first, second):
                yield (
                    f"{cls.__name__} inherits {name} from {first.__name__}, which hides that of {second.__name__}. "
                    "To combine two methods, type their names with a plus, as in method=olora+lwf."
                )
            break


def _names_used(node: ast.AST, inside: tuple[str, ...]) -> Iterator[str]:
    """A function's mention of itself, as in a call to super(), does not count."""
    name = None
    if isinstance(node, ast.FunctionDef):
        inside = (*inside, node.name)
    elif isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] not in ARGUMENTS:
        name = node.attr
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # for getattr
        name = node.value
    if name and name not in inside:
        yield name
    for child in ast.iter_child_nodes(node):
        yield from _names_used(child, inside)
