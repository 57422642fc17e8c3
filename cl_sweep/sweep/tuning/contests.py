"""From a grid to a contest for each method: its candidates, each with its trials on the holdout and its final runs.

A key of the grid has one of three roles. The stream, the order and the seed repeat a candidate. A key that changes the
method itself, or what its score means, makes a contest for each value. All others are tuned.
"""

import logging
import shlex
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations, product
from typing import Any, TypeVar

from cl_sweep.compose.composer import Composer
from cl_sweep.compose.grid import Point, check_size, compose_point
from cl_sweep.compose.method_files import key_meant
from cl_sweep.compose.overrides import Choice, parse_axes
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.plugins.strategy import Strategy
from cl_sweep.store.differences import as_typed, differing_keys
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.plan import plan_each
from cl_sweep.sweep.tuning.axes import learning_rates, step_beyond

log = logging.getLogger(__name__)

T = TypeVar("T")
Choices = tuple[Choice, ...]
Slot = tuple[Point, list[PlannedRun]]  # a point, and the list that its run belongs in

HOLDOUT_ROWS = 64
EXTENSIONS = 3
METHOD_KEYS = ("method", "schedule", "method.match", "schedule.match", "adapter")


@dataclass(frozen=True)
class TuneOptions:
    each: Sequence[str] = ()  # keys that get a winner for each of their values
    add_defaults: bool = False
    rank_on_all: bool = False
    holdout: int | None = None
    extensions: int = EXTENSIONS


@dataclass(frozen=True)
class Candidate:
    choices: Choices
    values: dict[str, Any]  # of the keys in which the candidates differ
    trials: list[PlannedRun] = field(default_factory=list)  # none if it has no rival
    finals: list[PlannedRun] = field(default_factory=list)


@dataclass
class Contest:
    name: str
    composer: Composer
    repeats: list[Choices]
    ranked: list[Choices]  # the repeats that have trials
    trial_of: Callable[[Point], Point]
    extensions: int  # how many more its grid may have
    candidates: list[Candidate] = field(default_factory=list)

    def add(self, choices: Choices, keys: Container[str]) -> list[Slot]:
        self.candidates.append(new := Candidate(choices, {it.key: it.value for it in choices if it.key in keys}))
        finals = [_compose(self.composer, choices + repeat) for repeat in self.repeats]
        trials = [self.trial_of(finals[self.repeats.index(repeat)]) for repeat in self.ranked]
        return [(point, new.finals) for point in finals] + [(point, new.trials) for point in trials]

    def beyond(self, winner: Candidate) -> dict[str, float]:
        """The next value of each key in which the winner lies at an edge, if the key allows one."""
        found = {}
        for key, edge in winner.values.items():
            tried = [one.values[key] for one in self.candidates if type(one.values.get(key)) in (int, float)]
            if type(edge) in (int, float) and (step := step_beyond(edge, tried)):
                # Only its type tells whether a key that was given whole numbers takes no others.
                values = [step, round(step)] if type(edge) is int and round(step) not in (0, *tried) else [step]
                if edge < 1 < step:  # a share, such as a decay, goes on toward 1
                    values.append(round(1 - (step_beyond(1 - edge, [1 - it for it in tried]) or 0), 12))
                if key == "lora.layers":  # which counts blocks from 1 up, and is a share of the depth below
                    values = [value for value in values if (value < 1) == (edge < 1)]
                if allowed := [value for value in values if self._allows(_with(winner.choices, key, value))]:
                    found[key] = allowed[0]
        return found

    def extend(self, winner: Candidate) -> list[Slot]:
        """By a step in each of those keys, with every value of the others."""
        if not (self.extensions and (steps := self.beyond(winner))):
            return []
        [again] = plan_each([self.trial_of(_compose(self.composer, winner.choices + self.ranked[0]))], download=False)
        if again.folder != winner.trials[0].folder:
            raise UserError(f"The data, model or code of {self.name} has changed since its grid ran. Tune it again.")
        self.extensions -= 1
        slots = []
        for key, value in steps.items():
            log.info("%s: its best setting lies at an edge, so the grid gains %s=%s.", self.name, key, as_typed(value))
            for one in [one for one in self.candidates if one.values.get(key) == winner.values[key]]:
                if self._allows(choices := _with(one.choices, key, value)):
                    slots += self.add(choices, one.values)
        return slots

    def _allows(self, choices: Choices) -> bool:
        try:
            settings = _compose(self.composer, choices + self.repeats[0]).settings
            return bool(Strategy.of(settings))
        except UserError:
            return False


def plan_contests(composer: Composer, points: Sequence[Point], options: TuneOptions) -> list[Contest]:
    if any(point.settings.eval.split == "holdout" for point in points):
        raise UserError("`tune` turns to the holdout by itself. eval.split is where the winners run: dev or test.")
    keys = {choice.key for point in points for choice in point.choices}
    for key in set(options.each) - keys:
        raise UserError(f"--each {key} names no key of this grid.{did_you_mean(key, keys)} Add {key}=A,B.")
    probes = [each.settings.schedule.probe for point in points for each in (point, point.reference) if each]
    has_probes = any(probe and probe.source == "heldout" for probe in probes)

    trial_of = partial(_trial, composer, holdout=options.holdout, has_probes=has_probes)
    contests, slots = [], []
    groups = _grouped(points, lambda point: _contest_of(point, options.each))
    for name, group in zip(_names(groups), groups, strict=True):
        # Every candidate gets every repeat, even if the lines of an experiment would give them different ones.
        repeats = _distinct((tuple(filter(_is_repeat, point.choices)) for point in group), _spelling)
        firsts = _distinct(repeats, lambda repeat: _spelling(it for it in repeat if it.key not in ("order", "seed")))
        on_first = _candidates(composer, name, group, repeats[0], options.add_defaults)
        grid = [tuple(it for it in point.choices if it not in repeats[0]) for point in on_first]
        ranked = [] if len(grid) == 1 else repeats if options.rank_on_all else firsts
        contests.append(contest := Contest(name, composer, repeats, ranked, trial_of, options.extensions))
        for choices in grid:
            slots += contest.add(choices, {it.key for it in choices if any(it not in other for other in grid)})
    fill(slots, download=not points[0].settings.dry_run)
    _check_controls(contests)
    return contests


def fill(slots: Sequence[Slot], download: bool) -> None:
    runs = plan_each([point for point, _ in slots], download)
    for run, (_, own) in zip(runs, slots, strict=True):
        if run not in own:
            own.append(run)


def _contest_of(point: Point, each: Sequence[str] = ()) -> Hashable:
    settings, chosen = point.settings, _spelling(it for it in point.choices if it.key in (*METHOD_KEYS, *each))
    # By what the settings come to, since a group's file may change them too.
    apart = [settings.method.name, settings.adapter, settings.model, settings.eval, settings.data]
    return chosen, repr([*apart, settings.study_dir])


def _names(groups: Sequence[Sequence[Point]]) -> list[str]:
    """The method, and the other values that set its contest apart."""
    constant = []
    for first, *others in groups:
        shared = [it for it in first.choices if all(it in other.choices for other in others)]
        acting = [it for it in shared if it.value is not None or it.key not in METHOD_KEYS]
        acting = [it for it in acting if first.reference or not it.key.endswith(".match")]
        constant.append({"method": first.settings.method.name} | {it.key: as_typed(it.value) for it in acting})
        if first.settings.adapter != "lora":  # a file may have set it
            constant[-1]["adapter"] = first.settings.adapter
    names = []
    for own in constant:
        apart = differing_keys([other for other in constant if other["method"] == own["method"]], absent_is_null=True)
        names.append(" ".join(f"{key}={value}" for key, value in own.items() if key in (*METHOD_KEYS, *apart)))
    return names


def _candidates(composer: Composer, name: str, points: Sequence[Point], repeat: Choices, add: bool) -> list[Point]:
    """On one repeat: the rates times the typed grid, the default one, or with `add` both. None trains like another."""
    choices = _distinct((tuple(it for it in point.choices if not _is_repeat(it)) for point in points), _spelling)
    grid = typed = [_compose(composer, own + repeat) for own in choices]
    taken = {choice.key for point in points for choice in point.choices}
    rates = [Choice.of("train.lr", rate) for rate in learning_rates(typed[0].settings.train.lr)]
    offered = {"train.lr": rates} | _default_grid(composer, points[0])
    meant = partial(key_meant, typed[0].composed.config)  # a method's key has several spellings
    taken |= set(filter(None, map(meant, taken)))
    axes = {key: axis for key, axis in offered.items() if (meant(key) or key) not in taken}
    if (others := [key for key in axes if key != "train.lr"]) and len(set(map(_training_of, typed))) > 1 and not add:
        log.info("%s: your grid replaces its default one. --add-defaults would tune %s too.", name, ", ".join(others))
        axes = {key: axis for key, axis in axes.items() if key not in others}
    if axes:
        used: set[str] = set()
        crossed = [own + repeat + more for own in choices for more in product(*axes.values())]
        check_size(len(crossed) * len(points) // len(choices))
        grid = [compose_point(composer, own, used, True) for own in crossed]
        if (unused := axes.keys() - used) and not grid[0].resolved.get("schedule"):  # which may have replaced them
            raise UserError(f"The default_grid of {name} has {min(unused)}, which is no key of that method.")
    bases = {(_contest_of(it), it.settings.stream.name, it.settings.tasks, it.settings.seed) for it in typed + grid}
    if len(bases) > 1:
        raise UserError(
            f"The grid of {name} changes the data, the seed or the evaluation, so its scores would not compare.\n"
            "Keep the options of a group apart with --each GROUP, and leave such keys out of a default_grid."
        )
    return _distinct(grid, _training_of)


def _default_grid(composer: Composer, point: Point) -> dict[str, list[Choice]]:
    method, schedule = point.settings.method, point.resolved.get("schedule")
    try:
        words = shlex.split(method.default_grid or "")
        if schedule and schedule["name"] == method.name:  # the run is that schedule alone, and has its keys
            words = [word.replace("method.", "schedule.", 1) for word in words]
        return parse_axes(words, composer.options)
    except (UserError, ValueError) as error:
        raise UserError(f"In the default_grid of {method.name}: {error}") from error


def _trial(composer: Composer, final: Point, holdout: int | None, has_probes: bool) -> Point:
    settings = final.settings
    rows = holdout or settings.data.holdout or HOLDOUT_ROWS
    values = {"eval.split": "holdout", "data.holdout": rows, "study": f"{settings.study}-holdout"}
    values["eval.matrix"] = "ends"  # which is all that OP needs
    if has_probes and (settings.eval.limit or rows) >= rows:
        values["eval.limit"] = max(1, rows // 2)  # for every method alike; the held-out probes get the rest
    kept = [choice for choice in final.choices if choice.key not in values]
    return _compose(composer, (*kept, *(Choice.of(key, value) for key, value in values.items())))


def _check_controls(contests: Sequence[Contest]) -> None:
    """A control's winner brings its own reference, which would stand in the tables beside that method's winner."""
    for control, other in permutations(contests, 2):
        references = {run.reference.folder for one in control.candidates for run in one.finals if run.reference}
        rivals = {run.folder for one in other.candidates for run in one.finals}
        if references & rivals and (len(other.candidates) > 1 or references - rivals):
            raise UserError(
                f"{control.name} takes its passes from {other.name}, so the two cannot be tuned apart.\n"
                f"Tune {other.name} without it, and then run the control with the winning settings."
            )


def _training_of(point: Point) -> str:
    settings = point.settings
    reference = point.reference and _training_of(point.reference)
    return repr(
        [settings.method, settings.schedule, settings.adapter != "full" and settings.lora, settings.train, reference]
    )


def _is_repeat(choice: Choice) -> bool:
    return choice.key.partition(".")[0] in ("stream", "order", "seed")


def _with(choices: Choices, key: str, value: float) -> Choices:
    return tuple(replace(it, text=str(value), value=value) if it.key == key else it for it in choices)


def _compose(composer: Composer, choices: Choices) -> Point:
    return compose_point(composer, choices, set(), True)


def _spelling(choices: Iterable[Choice]) -> frozenset[str]:
    return frozenset(map(str, choices))


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _distinct(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    return [group[0] for group in _grouped(items, key)]
