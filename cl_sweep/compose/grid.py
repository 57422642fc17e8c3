"""From the arguments to every config of the grid that they describe, each validated."""

import logging
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from omegaconf import ListConfig

from cl_sweep.compose import method_files
from cl_sweep.compose.composer import Composed, Composer, validate
from cl_sweep.compose.overrides import MAX_COMBINATIONS, SPLIT_THE_GRID, Choice, parse_axes
from cl_sweep.config.run import RunSettings
from cl_sweep.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

Axes = dict[str, list[Choice]]


@dataclass(frozen=True)
class Point:
    choices: tuple[Choice, ...]
    composed: Composed
    resolved: dict[str, Any]
    settings: RunSettings
    reference: "Point | None"  # the run whose passes this one matches
    command: str


@dataclass(frozen=True)
class Grid:
    points: list[Point]
    is_sweep: bool
    warnings: list[str]


@dataclass(frozen=True)
class Block:
    """Every combination of some axes."""

    axes: Axes
    params: list[str]  # those of hydra.sweeper.params, which are among the axes
    is_named: bool  # a file asks for a sweep, so --multirun need not


def expand(composer: Composer, arguments: list[str], multirun: bool | None) -> Grid:
    """With `multirun=None`, several values make a sweep by themselves."""
    typed = parse_axes(arguments, composer.options)
    sources = product(*(typed[key] for key in ("experiment", "sweep") if key in typed))
    blocks = [block for source in sources for block in _blocks(composer, typed, source)]
    swept = [key for key, axis in typed.items() if len(axis) > 1 or (key, axis[0].value) == ("order", "all")]
    is_sweep = (bool(swept) if multirun is None else multirun) or any(block.is_named for block in blocks)
    if swept and not is_sweep:
        values = ",".join(choice.text for choice in typed[swept[0]])
        raise UserError(f"{swept[0]}={values} asks for several runs. Add --multirun.")

    check_size(sum(_size(composer, block.axes) for block in blocks))
    points: list[Point] = []
    used: set[str] = set()
    for block in blocks:
        for choices in _combinations(composer, block.axes):
            points.append(compose_point(composer, choices, used, is_sweep))
            if points[-1].composed.params != block.params:
                raise UserError("A file that the sweep chooses has hydra.sweeper.params. Put them in an experiment.")
    # An experiment's own method keys lose their point when another method is typed.
    asked = typed.keys() if "method" in typed else {key for block in blocks for key in block.axes}
    if unused := sorted(asked - used):
        raise _unknown_key(unused[0], points)
    acting = {point.resolved["method"]["name"] for point in points if not method_files.is_replaced(point.resolved)}
    for point in points if "method" in typed else ():
        if (name := point.resolved["method"]["name"]) not in acting:
            raise UserError(
                f"method={name} only times replay passes, and schedule={point.resolved['schedule']['name']} would "
                "take its place. Leave out one of the two."
            )
    return Grid(points, is_sweep, list(dict.fromkeys(composer.warnings)))


def check_size(combinations: int) -> None:
    if combinations > MAX_COMBINATIONS:
        raise UserError(
            f"This grid has {combinations:,} combinations, and one command takes {MAX_COMBINATIONS:,}. {SPLIT_THE_GRID}"
        )
    if combinations > MAX_COMBINATIONS // 10:
        log.info("Checking %s combinations, which takes a while.", f"{combinations:,}")


def _size(composer: Composer, axes: Axes) -> int:
    """Without composing each combination. How many orders `all` stands for depends on the stream alone."""
    streams = {key: axis if key.partition(".")[0] in ("stream", "order") else axis[:1] for key, axis in axes.items()}
    others = math.prod(len(axis) // len(streams[key]) for key, axis in axes.items())
    return others * sum(1 for _ in _combinations(composer, streams))


def compose_point(
    composer: Composer, choices: tuple[Choice, ...], used: set[str], is_sweep: bool, is_reference: bool = False
) -> Point:
    """Adds to `used` the keys that found a place."""
    composed = composer.compose(choices, is_sweep)
    used |= {choice.key for choice in choices if choice not in composed.unused}
    resolved = composer.resolve(composed)
    settings = validate(resolved)
    schedule, reference = settings.schedule, None
    group = "schedule" if resolved.get("schedule") else "method"  # the one that times the passes
    if is_reference and (schedule.match or not schedule.algorithm):
        why, name = "is itself matched" if schedule.match else "makes no replay passes", resolved[group]["name"]
        raise UserError(f"{group}.match={name} cannot be used, as that {group} {why}. Try {group}.match=gate.")
    if schedule.match and composer.files.is_composed:
        raise UserError(f"{composer.files.primary} is a matched control, and lacks its reference. Repeat its command.")
    if schedule.match:
        # The reference gets every setting but those that describe the control.
        own = {group, "method.passes", "method.match", *(f"{group}.{key}" for key in method_files.FILE_KEYS)}
        shared = [choice for choice in choices if ".".join(choice.key.split(".")[:2]) not in own]
        reference = compose_point(composer, (*shared, Choice.of(group, schedule.match)), used, is_sweep, True)
    return Point(choices, composed, method_files.without_advice(resolved), settings, reference, composer.command)


def _unknown_key(key: str, points: list[Point]) -> UserError:
    files = [(group, file) for point in points for group in method_files.GROUPS if (file := point.resolved.get(group))]
    known = {f"{group}.{name}" for group, file in files for name in file}
    known |= {f"method.{part}.{name}" for _, file in files for part in file.get("combines", ()) for name in file[part]}
    chosen, name = " ".join(dict.fromkeys(f"{group}={file['name']}" for group, file in files)), key.partition(".")[2]
    if name in ("passes", "match"):
        return UserError(f"{key} would have no effect, as {chosen} spends no budget. Try schedule=uniform.")
    if key in known:
        return UserError(f"{key} would have no effect, as schedule= replaces the method's timing. Use schedule.KEY.")
    namesakes = [other for other in known if other.partition(".")[2] == name]
    hint = f" Did you mean '{namesakes[0]}'?" if namesakes else did_you_mean(key, known)
    return UserError(f"Unknown key '{key}' for {chosen}.{hint} See all keys with --cfg job.")


def _blocks(composer: Composer, typed: Axes, source: tuple[Choice, ...]) -> list[Block]:
    """For one key, what was typed goes before a line of `sweep`, and that before hydra.sweeper.params."""
    typed = typed | {choice.key: [choice] for choice in source}
    fixed = [axis[0] for axis in typed.values() if len(axis) == 1]
    files = composer.compose([it for it in fixed if composer.names_a_file(it) or it.key in ("hydra.mode", "sweep")])
    lines, where = files.config.sweep, source[-1] if source else composer.files.primary
    if not isinstance(lines, ListConfig) or not all(isinstance(line, str) for line in lines):
        raise UserError(f"`sweep` of {where} should be a list of lines such as '- method=none,gate order=all'.")
    try:
        grids = [parse_axes([*files.params, *shlex.split(line)], composer.options) for line in lines or [""]]
    except ValueError as error:
        raise UserError(f"A line of `sweep` in {where} has a quote that is not closed.") from error
    is_named = bool(lines or files.params or files.hydra_settings.get("hydra.mode") == "MULTIRUN")
    return [Block(axes | typed, files.params, is_named) for axes in grids]


def _combinations(composer: Composer, axes: Axes) -> Iterator[tuple[Choice, ...]]:
    for choices in product(*axes.values()):
        others = tuple(choice for choice in choices if (choice.key, choice.value) != ("order", "all"))
        if len(others) == len(choices):
            yield choices
        else:
            orders = validate(composer.resolve(composer.compose(others))).stream.orders
            yield from ((*others, Choice.of("order", order)) for order in range(1, len(orders) + 1))
