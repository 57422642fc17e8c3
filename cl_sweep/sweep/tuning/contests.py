"""A contest for each method: its candidates, each with its trials on the holdout and its final runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from cl_sweep.errors import UserError
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.compose import Composer
from cl_sweep.sweep.grid import Grid, Point, compose_point
from cl_sweep.sweep.overrides import Choice
from cl_sweep.sweep.plan import plan_each
from cl_sweep.sweep.swept import as_typed
from cl_sweep.sweep.tuning.entries import Choices, Entry, TuneOptions, distinct, entries_of, spelling, training_of

HOLDOUT_ROWS = 64


@dataclass(frozen=True)
class Candidate:
    values: dict[str, Any]  # of the keys in which the candidates differ
    trials: list[PlannedRun]  # none if it has no rival
    finals: list[PlannedRun]

    @property
    def name(self) -> str:
        return " ".join(f"{key}={as_typed(value)}" for key, value in self.values.items())


@dataclass(frozen=True)
class Contest:
    name: str
    candidates: list[Candidate]

    @property
    def trials(self) -> list[PlannedRun]:
        return [run for candidate in self.candidates for run in candidate.trials]

    @property
    def finals(self) -> list[PlannedRun]:
        return [run for candidate in self.candidates for run in candidate.finals]


@dataclass(frozen=True)
class _Entrant:
    """A candidate before its runs are planned."""

    values: dict[str, Any]
    trials: list[Point]
    finals: list[Point]


def plan_contests(composer: Composer, grid: Grid, options: TuneOptions) -> list[Contest]:
    points = grid.points
    entries = entries_of(composer, points, options)
    points_of = _Points(composer, points, options)
    entrants = [_entrants(entry, points_of) for entry in entries]
    to_plan = [point for own in entrants for entrant in own for point in (*entrant.trials, *entrant.finals)]
    runs = dict(zip(map(id, to_plan), plan_each(to_plan, download=not points[0].settings.dry_run), strict=True))

    def runs_of(points: Sequence[Point]) -> list[PlannedRun]:
        return distinct([runs[id(point)] for point in points], id)

    contests = [
        Contest(entry.name, [Candidate(one.values, runs_of(one.trials), runs_of(one.finals)) for one in own])
        for entry, own in zip(entries, entrants, strict=True)
    ]
    _check_controls(contests)
    return contests


def _check_controls(contests: Sequence[Contest]) -> None:
    """A control's winner brings its own reference, which would stand in the tables beside that method's winner."""
    for control, other in permutations(contests, 2):
        references = {id(run.reference) for run in control.finals if run.reference}
        rivals = set(map(id, other.finals))
        if references & rivals and (len(other.candidates) > 1 or references - rivals):
            raise UserError(
                f"{control.name} takes its passes from {other.name}, so the two cannot be tuned apart.\n"
                f"Tune {other.name} without it, and then run the control with the winning settings."
            )


class _Points:
    """Composes the runs of the candidates."""

    def __init__(self, composer: Composer, typed: Sequence[Point], options: TuneOptions) -> None:
        self.composer, self.holdout = composer, options.holdout
        self.known = {spelling(point.choices): point for point in typed}
        methods = [each.settings.method for point in typed for each in (point, point.reference) if each]
        self.has_heldout_probes = any(method.probe and method.probe.source == "heldout" for method in methods)

    def final(self, choices: Choices) -> Point:
        if spelling(choices) not in self.known:
            self.known[spelling(choices)] = compose_point(self.composer, choices, set(), True)
        return self.known[spelling(choices)]

    def trial(self, choices: Choices) -> Point:
        settings = self.final(choices).settings
        rows = self.holdout or settings.data.holdout or HOLDOUT_ROWS
        values = {"eval.split": "holdout", "eval.matrix": "ends", "data.holdout": rows}  # `ends` is all that OP needs
        values["study"] = f"{settings.study}-holdout"
        if self.has_heldout_probes and (settings.eval.limit or rows) >= rows:
            values["eval.limit"] = max(1, rows // 2)  # for every method alike; the probes get the rest
        kept = [choice for choice in choices if choice.key not in values]
        own = [Choice("", key, str(value), value) for key, value in values.items()]
        return compose_point(self.composer, (*kept, *own), set(), True)


def _entrants(entry: Entry, points: _Points) -> list[_Entrant]:
    candidates = distinct(entry.candidates, lambda choices: training_of(points.final(choices + entry.repeats[0])))
    values = [{choice.key: choice.value for choice in choices} for choices in candidates]
    differing = {key for own in values for key in own if any(other.get(key) != own[key] for other in values)}
    ranked_on = entry.ranked_on if len(candidates) > 1 else []
    return [
        _Entrant(
            values={key: value for key, value in own.items() if key in differing},
            trials=[points.trial(choices + repeat) for repeat in ranked_on],
            finals=[points.final(choices + repeat) for repeat in entry.repeats],
        )
        for choices, own in zip(candidates, values, strict=True)
    ]
