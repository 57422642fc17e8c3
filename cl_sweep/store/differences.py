"""How runs differ: in which settings, and where two finished ones that should be equal first part."""

import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cl_sweep.store.folder import RunFolder


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def differing_keys(settings: Sequence[Mapping[str, Any]], absent_is_null: bool = False) -> list[str]:
    """The keys that have more than one value, in the order in which they first appear.

    By default, a key is compared only among the settings that have it, since a method has no value for another's keys.
    """

    def differs(key: str) -> bool:
        values = (own.get(key) for own in settings if absent_is_null or key in own)
        return len({json.dumps(value, sort_keys=True, default=str) for value in values}) > 1

    return list(filter(differs, dict.fromkeys(key for own in settings for key in own)))


def first_difference(expected: RunFolder, found: RunFolder) -> str | None:
    no_event: dict[str, Any] = {}
    for ours, theirs in zip_longest(expected.read_trace(), found.read_trace(), fillvalue=no_event):
        if repr(ours) != repr(theirs):  # as text, so that NaN equals NaN
            return _describe(ours, theirs)
    for name in ("predictions", "adapter"):
        ours, theirs = _files(expected.path, name), _files(found.path, name)
        for path in sorted(ours.keys() | theirs.keys()):
            if ours.get(path) != theirs.get(path):
                return f"every step is the same, but {path} differs"
    ours, theirs = _totals(expected), _totals(found)
    for name, value in ours.items():
        if theirs[name] != value:
            return f"every step is the same, but {name} is {theirs[name]} and was {value}"
    return None


def _describe(expected: dict[str, Any], found: dict[str, Any]) -> str:
    if _name(expected) != _name(found):
        return f"{_name(found)} comes in place of {_name(expected)}"
    key = next(key for key in expected | found if repr(expected.get(key)) != repr(found.get(key)))
    return f"{_name(expected)} is the first to differ: its {key} is {found.get(key)} and was {expected.get(key)}"


def _name(event: dict[str, Any]) -> str:
    match event.get("event"):
        case "step":
            return f"step {event['step']} of {event['task']}"
        case "replay":
            return f"the replay after step {event['step']} of {event['task']}"
        case "score":
            return f"the evaluation of {event['scored']} after {event['task'] or 'no training'}"
        case "warning":
            return f"a warning in {event['task']}"
    return "the run's end"


def _files(folder: Path, name: str) -> dict[str, bytes]:
    paths = [path for path in (folder / name).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _totals(folder: RunFolder) -> dict[str, Any]:
    result = folder.read_result()
    costs = {f"cost.{kind}.{unit}": cost[unit] for kind, cost in result["cost"].items() for unit in ("steps", "tokens")}
    return costs | {"the schedule's summary": result["schedule"], "the list of warnings": result["warnings"]}
