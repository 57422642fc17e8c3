"""Small helpers for collections of runs, settings and names."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def bunch(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    bunches: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        bunches[key(item)].append(item)
    return dict(bunches)


def flattened(settings: dict[str, Any], path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    flat: dict[tuple[str, ...], Any] = {}
    for key, value in settings.items():
        flat |= flattened(value, (*path, key)) if isinstance(value, dict) else {(*path, key): value}
    return flat


def listed(names: Iterable[str], separator: str = ", ", most: int = 8) -> str:
    """Each name once, and only the number of those past the first `most`."""
    distinct = list(dict.fromkeys(names))
    more = [f"and {len(distinct) - most} more"] if len(distinct) > most else []
    return separator.join([*distinct[:most], *more])
