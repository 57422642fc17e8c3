"""A grid, sorted into an entry for each contest: the choices of its candidates, and those that repeat them.

A key of the grid has one of three roles. The stream, the order and the seed repeat a candidate. A key that changes the
method itself, or what its score means, makes a contest for each value. All others are tuned.
"""

import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.sweep.compose import Composer
from cl_sweep.sweep.grid import Point, check_size, compose_point
from cl_sweep.sweep.overrides import Choice, parse_axes
from cl_sweep.sweep.swept import as_typed

log = logging.getLogger(__name__)

T = TypeVar("T")
Choices = tuple[Choice, ...]

REPEATING_SECTIONS = ("stream", "order", "seed")
METHOD_KEYS = ("method", "schedule", "method.match", "schedule.match")


@dataclass(frozen=True)
class TuneOptions:
    each: Sequence[str] = ()  # keys that get a winner for each of their values
    add_defaults: bool = False
    rank_on_all: bool = False
    holdout: int | None = None


@dataclass(frozen=True)
class Entry:
    """A contest before its runs are composed."""

    name: str
    candidates: list[Choices]
    repeats: list[Choices]
    ranked_on: list[Choices]


def entries_of(composer: Composer, points: Sequence[Point], options: TuneOptions) -> list[Entry]:
    _check(points, options)
    groups = list(_grouped(points, lambda point: _contest_of(point, options.each)).values())
    named = zip(_names(groups), groups, strict=True)
    entries = [_entry(composer, name, members, options) for name, members in named]
    check_size(sum(len(entry.candidates) * (len(entry.repeats) + len(entry.ranked_on)) for entry in entries))
    return entries


def _check(points: Sequence[Point], options: TuneOptions) -> None:
    if any(point.settings.eval.split == "holdout" for point in points):
        raise UserError("`tune` turns to the holdout by itself. eval.split is where the winners run: dev or test.")
    keys = {choice.key for point in points for choice in point.choices}
    for key in options.each:
        if key not in keys:
            raise UserError(f"--each {key} names no key of this grid.{did_you_mean(key, keys)} Add {key}=A,B.")


def _contest_of(point: Point, each: Sequence[str] = ()) -> Hashable:
    settings = point.settings
    chosen = sorted((choice.key, choice.text) for choice in point.choices if choice.key in (*METHOD_KEYS, *each))
    # By what the settings come to, since a group's file may change them too.
    return *chosen, repr([settings.method.name, settings.model, settings.eval, settings.data, settings.study_dir])


def _names(groups: Sequence[Sequence[Point]]) -> list[str]:
    """The method, and the other values that set its contest apart."""
    constant = []
    for first, *others in groups:
        typed = [(choice.key, as_typed(choice.value)) for choice in first.choices]
        rest = [{(choice.key, as_typed(choice.value)) for choice in other.choices} for other in others]
        shared = dict(pair for pair in typed if all(pair in pairs for pairs in rest))
        constant.append({"method": first.settings.method.name} | shared)
    names = []
    for own, (first, *_) in zip(constant, groups, strict=True):
        rivals = [other for other in constant if other["method"] == own["method"]]
        keys = [key for key in own if key in METHOD_KEYS or any(other.get(key) != own[key] for other in rivals)]
        if own.get("schedule") in (None, "null"):
            keys = [key for key in keys if not key.startswith("schedule")]
        if first.reference is None:
            keys = [key for key in keys if not key.endswith(".match")]
        names.append(" ".join(f"{key}={own[key]}" for key in keys))
    return names


def _entry(composer: Composer, name: str, points: Sequence[Point], options: TuneOptions) -> Entry:
    """Every candidate gets every repeat, even if the lines of an experiment would give them different ones."""
    repeats = distinct([_repeat_of(point) for point in points], spelling)
    typed = distinct(points, lambda point: spelling(_candidate_of(point)))
    candidates = list(map(_candidate_of, typed))
    first_repeat = [point for point in points if spelling(_repeat_of(point)) == spelling(repeats[0])]
    if len({(point.settings.stream.name, point.settings.tasks, point.settings.seed) for point in first_repeat}) > 1:
        raise UserError(
            f"A group in the grid of {name} changes the stream, the order or the seed, so scores would not compare. "
            "Keep its options apart with --each GROUP."
        )
    is_typed = len(set(map(training_of, first_repeat))) > 1
    taken = {choice.key for point in points for choice in point.choices}
    axes = {key: axis for key, axis in _default_grid(composer, points[0]).items() if key not in taken}
    if is_typed and axes and not options.add_defaults:
        log.info("%s: your grid replaces its default one. --add-defaults would tune %s too.", name, ", ".join(axes))
    else:
        candidates = [(*typed, *more) for typed in candidates for more in product(*axes.values())]

    def stream_of(repeat: Choices) -> Hashable:
        return spelling(choice for choice in repeat if choice.key not in ("order", "seed"))

    return Entry(name, candidates, repeats, repeats if options.rank_on_all else distinct(repeats, stream_of))


def _default_grid(composer: Composer, point: Point) -> dict[str, list[Choice]]:
    method, schedule = point.settings.method, point.resolved.get("schedule")
    try:
        words = shlex.split(method.default_grid or "")
        if schedule and schedule["name"] == method.name:  # the run is that schedule alone, and has its keys
            words = [f"schedule{word.removeprefix('method')}" if word.startswith("method.") else word for word in words]
        axes = parse_axes(words, composer.options)
        for key, axis in axes.items():
            others = [choice for choice in point.choices if choice.key != key]
            for choice in axis:
                used: set[str] = set()
                changed = compose_point(composer, (*others, choice), used, True)
                if key not in used and not schedule:  # which may have replaced the timing that it belongs to
                    raise UserError(f"The method has no key '{key}'.")
                if _repeats(choice) or _contest_of(changed) != _contest_of(point):
                    raise UserError(f"{key} cannot be tuned, as scores would not compare across its values.")
    except (UserError, ValueError) as error:
        raise UserError(f"In the default_grid of {method.name}: {error}") from error
    return axes


def training_of(point: Point) -> str:
    """Equal for candidates that differ only in keys which their method does not use."""
    settings = point.settings
    return repr([settings.method, settings.lora, settings.train, point.reference and training_of(point.reference)])


def _repeats(choice: Choice) -> bool:
    return choice.key.partition(".")[0] in REPEATING_SECTIONS


def _repeat_of(point: Point) -> Choices:
    return tuple(filter(_repeats, point.choices))


def _candidate_of(point: Point) -> Choices:
    return tuple(choice for choice in point.choices if not _repeats(choice))


def spelling(choices: Iterable[Choice]) -> frozenset[str]:
    return frozenset(map(str, choices))


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def distinct(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    return [group[0] for group in _grouped(items, key).values()]
