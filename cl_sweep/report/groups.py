"""Which runs may stand in one table, which in one row, and which are missing or there twice."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from cl_sweep.report import tuning
from cl_sweep.report.clock_study import row_rank
from cl_sweep.report.collect import bunch, flattened, listed
from cl_sweep.report.finished import Run
from cl_sweep.report.names import distinct_names, folded, short_value
from cl_sweep.report.rows import Row
from cl_sweep.report.streams import settle_streams

STREAM_ORDER = ("standard_cl", "long_seq", "superni")


@dataclass
class Group:
    """Runs with one model, recipe, split and precision, in the tables' order."""

    name: str
    runs: list[Run]
    problems: list[str]
    other_held_out: list[Run]  # further copies of the runs, which were evaluated on other held-out tasks

    @cached_property
    def rows(self) -> list[Row]:
        return [Row(runs, len(runs)) for runs in bunch(self.runs, lambda run: (run.stream, run.label)).values()]

    @cached_property
    def tuned_keys(self) -> list[str]:
        """The tunable settings in which the rows differ, unless their labels already say so."""
        found = [(key, short_value(value), row.label) for row in self.rows for key, value in row.settings.items()]
        return [
            key
            for key, cells in bunch(found, lambda cell: cell[0]).items()
            if len({value for _, value, _ in cells}) > 1
            and not all(f"{key}={value}" in label for _, value, label in cells)
        ]


def make_groups(runs: Sequence[Run]) -> list[Group]:
    _join_plugins(runs)
    settings = bunch(runs, lambda run: json.dumps(run.setting, sort_keys=True)).values()
    tables: list[list[Run]] = []
    for alike in bunch(settings, lambda members: _fixed_key(members[0])).values():
        tables += [[run for members in alike for run in members]] if tuning.may_share_tables(alike) else alike
    names = distinct_names([(members[0].setting_name, _common_setting(members)) for members in tables])
    return [_group(name, members) for name, members in sorted(zip(names, tables, strict=True), key=lambda x: x[0])]


def _join_plugins(runs: Sequence[Run]) -> None:
    """Gives one checksum to the copies of a plug-in that differ in their comments only."""
    codes = {checksum: code for run in runs for checksum, code in run.plugin_code.items()}
    for first, *others in bunch(sorted(codes), codes.__getitem__).values():
        for other, run in product(others, runs):
            text = json.dumps([run.method_settings, run.setting])
            run.method_settings, run.setting = json.loads(text.replace(other, first))


def _fixed_key(run: Run) -> str:
    return json.dumps([run.setting_name, tuning.fixed_settings(run)], sort_keys=True)


def _common_setting(runs: Sequence[Run]) -> dict[str, Any]:
    first, *others = [flattened(members[0].setting) for members in bunch(runs, tuning.training_key).values()]
    return {
        ".".join(path[-2:]): value if all(other.get(path) == value for other in others) else "several"
        for path, value in first.items()
    }


def _group(name: str, runs: list[Run]) -> Group:
    problems = settle_streams(runs) + _settle_labels(runs)
    kept, other_held_out = [], []
    for copies in bunch(runs, lambda run: (run.stream, run.label, run.trial)).values():
        first, *others = sorted(copies, key=_fullness, reverse=True) if len(copies) > 1 else copies
        kept.append(first)
        held_out_sets = [first.held_out_set]
        for other in others:
            if other.held_out_set and other.held_out_set not in held_out_sets:
                held_out_sets.append(other.held_out_set)
                other_held_out.append(other)
                if other.scores[-1] == first.scores[-1]:
                    continue
            differs = "" if other.scores[-1] == first.scores[-1] else " Their final scores differ."
            problems.append(
                f"Duplicate: {other.source} is the same run as {first.source}, which alone counts.{differs}"
            )
    kept.sort(key=_table_order)
    return Group(name, kept, problems + _missing(kept) + _several_devices(kept), other_held_out)


def _settle_labels(runs: Sequence[Run]) -> list[str]:
    """Gives all runs of a method one label, which no other method or setting has."""
    swept = tuning.swept_methods(runs)

    def settings_of(run: Run) -> dict[str, Any]:
        return run.method_settings | (tuning.training_settings(run) if tuning.method_key(run) in swept else {})

    methods = list(bunch(runs, lambda run: json.dumps(settings_of(run) or run.label, sort_keys=True)).values())
    named, problems = [], []
    for members in methods:
        labels = list(dict.fromkeys(run.label for run in members))
        newest = max(members, key=lambda run: (run.labelled, run.label))
        named.append((newest.label, settings_of(newest)))
        if len(labels) > 1:
            problems.append(
                f"Joined: {listed(labels, '; ')} are one method, shown by its newest label, {newest.label}."
            )
    for label, members in zip(distinct_names(named), methods, strict=True):
        for run in members:
            run.label = label
    return problems


def _fullness(run: Run) -> tuple[int, int, bool]:
    """Of two copies of a run, the one with more scores, or with its predictions, serves more tables."""
    rows = [*run.scores, run.zero_shot or []]
    return sum(score is not None for row in rows for score in row), len(run.held_out_scores), run.has_predictions


def _table_order(run: Run) -> tuple[Any, ...]:
    stream = folded(run.stream)
    place = STREAM_ORDER.index(stream) if stream in STREAM_ORDER else len(STREAM_ORDER)
    return place, run.stream, row_rank(run), run.label, run.order.zfill(20), run.seed.zfill(20)


def _missing(runs: Sequence[Run]) -> list[str]:
    """An order and seed that one method of a stream has, and another lacks."""
    problems, labels = [], dict.fromkeys(run.label for run in runs)
    for stream, members in bunch(runs, lambda run: run.stream).items():
        trials = {label: {run.trial for run in own} for label, own in bunch(members, lambda run: run.label).items()}
        if absent := [label for label in labels if label not in trials]:
            problems.append(f"Missing: {stream} has no run of {listed(absent, '; ')}.")
        everywhere = dict.fromkeys(run.trial for run in members)
        for has, methods in bunch(trials.items(), lambda method: frozenset(method[1])).items():
            if lacks := [f"order {order} seed {seed}" for order, seed in everywhere if (order, seed) not in has]:
                names = listed((label for label, _ in methods), "; ")
                verb = "lacks" if len(methods) == 1 else "lack"
                problems.append(f"Missing: {names} on {stream} {verb} {listed(lacks)}.")
    return problems


def _several_devices(runs: Sequence[Run]) -> list[str]:
    """Differences are taken within an order and seed, so the device may change from one of those to the next."""
    paired = bunch([run for run in runs if run.device], lambda run: (run.stream, run.trial)).values()
    mixed = [members for members in paired if len({run.device for run in members}) > 1]
    if not mixed:
        return []
    where = listed("{} order {} seed {}".format(members[0].stream, *members[0].trial) for members in mixed)
    devices = Counter(run.device for members in mixed for run in members)
    shares = ", ".join(f"{number} on {device}" for device, number in devices.most_common())
    return [
        f"Several devices within {where}: {shares}. "
        "They round differently, which alone can move a score; nor do seconds compare."
    ]
