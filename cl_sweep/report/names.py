"""Names that tell different settings apart, and names that are the same but for their spelling."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cl_sweep.report.collect import bunch, flattened


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def distinct_names(named: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
    """Where different settings share a name, each name gets the values in which they differ."""
    names = [name for name, _ in named]
    for namesakes in bunch(range(len(named)), lambda at: folded(names[at])).values():
        flat = [flattened(named[at][1]) for at in namesakes]
        keys = sorted({key for own in flat for key in own})
        differing = [key for key in keys if any(own.get(key) != flat[0].get(key) for own in flat)]
        for at, own in zip(namesakes, flat, strict=True):
            if differences := dict.fromkeys(f"{_short_key(key)}={short_value(own.get(key))}" for key in differing):
                names[at] += f" [{', '.join(differences)}]"

    # Shortened keys or checksums could still coincide.
    totals, numbered = Counter(map(folded, names)), Counter[str]()
    for at, name in enumerate([folded(name) for name in names]):
        if totals[name] > 1:
            numbered[name] += 1
            names[at] += f" #{numbered[name]}"
    return names


def short_value(value: Any) -> str:
    if isinstance(value, str):
        return re.sub(r"^([0-9a-f]{8})(?:[0-9a-f]{32}|[0-9a-f]{56})$", r"\1", value)  # a checksum
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _short_key(path: tuple[str, ...]) -> str:
    return ".".join(path[-2:]).removeprefix("algorithm.")  # a class's fields are typed without it
