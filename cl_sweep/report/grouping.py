"""Which runs may stand in one table, which in one row, and which are missing or there twice."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cl_sweep.report.clock_study import row_rank
from cl_sweep.report.runs import ROW, folded, listed, records
from cl_sweep.store.differences import differing_keys, flatten

STREAM_ORDER = ("standard_cl", "long_seq", "superni")
TOLD_THE_TASK = "told the task"
MAX_SETS_OF_TABLES = 12  # a sweep gets a set for each setting, until there would be too many to read


@dataclass
class Group:
    """Runs that share their tables, in the tables' order."""

    name: str
    runs: pd.DataFrame
    rows: list[Any]  # the first run of each method on each stream
    copies: pd.DataFrame  # also has the further copies of a run, which may have other held-out tasks
    tuned_keys: list[str]  # the tunable settings in which the rows differ, unless their labels already say so
    problems: list[str]


def make_groups(runs: pd.DataFrame) -> list[Group]:
    runs = _join_plugins(runs)
    # Runs with equal settings stay together, even if they reached them under other names.
    runs["setting_name"] = runs.groupby(["setting", "training"])["setting_name"].transform("first")
    parts = []
    for _, alike in runs.groupby(["setting_name", "setting"], sort=False):
        parts += [alike] if _may_share_tables(alike) else [part for _, part in alike.groupby("training", sort=False)]
    names = distinct_names([(part["setting_name"].iloc[0], _common_settings(part)) for part in parts])
    return sorted(map(_group, names, parts), key=lambda group: group.name)


def _join_plugins(runs: pd.DataFrame) -> pd.DataFrame:
    """Gives one checksum to the copies of a plug-in that differ in their comments only."""
    first: dict[str, str] = {}
    for checksum, code in sorted({entry for own in runs["plugin_code"] for entry in own.items()}):
        for column in ("method_settings", "reference", "setting", "held_out_checksums"):
            runs[column] = runs[column].str.replace(checksum, first.setdefault(code, checksum))
    return runs


def _may_share_tables(runs: pd.DataFrame) -> bool:
    """In a plain sweep, some training setting has all methods. After tuning none has, so all share their tables."""
    together = runs.groupby(["stream", "training"])["method_settings"].nunique().groupby("stream").max()
    is_tuned = (together < runs.groupby("stream")["method_settings"].nunique()).any()
    return bool(is_tuned) or runs["training"].nunique() > MAX_SETS_OF_TABLES


def _common_settings(runs: pd.DataFrame) -> dict[str, Any]:
    return json.loads(runs["setting"].iloc[0]) | _common_training(runs)


def _common_training(runs: pd.DataFrame) -> dict[str, Any]:
    trainings = [json.loads(training) for training in runs["training"].unique()]
    return trainings[0] | dict.fromkeys(differing_keys(trainings), "several")


def distinct_names(named: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
    """Where different settings share a name, each name gets the values in which they differ."""
    names, namesakes = [name for name, _ in named], defaultdict(list)
    for at, name in enumerate(names):
        namesakes[folded(name)].append(at)
    for places in namesakes.values():
        settings = [flatten(named[at][1]) for at in places]
        keys = sorted(differing_keys(settings, absent_is_null=True))
        for at, own in zip(places, settings, strict=True):
            if differences := dict.fromkeys(f"{_short_key(key)}={short_value(own.get(key))}" for key in keys):
                names[at] += f" [{', '.join(differences)}]"
    # Shortened keys or checksums could still coincide.
    keys = list(map(folded, names))
    return [f"{name} #{at + 1}" if keys.count(keys[at]) > 1 else name for at, name in enumerate(names)]


def _short_key(key: str) -> str:
    return ".".join(key.split(".")[-2:]).removeprefix("algorithm.")  # a class's fields are typed without it


def short_value(value: Any) -> str:
    if isinstance(value, str):
        return re.sub(r"^([0-9a-f]{8})(?:[0-9a-f]{32}|[0-9a-f]{56})$", r"\1", value)  # a checksum
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _group(name: str, runs: pd.DataFrame) -> Group:
    # The first run keeps its stream's name, so a trial on a few of the tasks comes last.
    runs = runs.sort_values("stages", key=lambda stages: -stages.map(len), kind="stable")
    problems = _join_streams(runs) + _join_orders(runs) + _separate_streams(runs) + _settle_labels(runs)
    runs = runs.assign(trial="order " + runs["order"] + " seed " + runs["seed"], block=1, heading="")
    runs["all_runs"] = runs.groupby(ROW)["trial"].transform("nunique")
    # A method with an advantage is a point of reference, and is not ranked.
    is_joint = runs["stages"].map(len) < runs["tasks"].map(len)
    is_told = runs.groupby(ROW)["told_the_task"].transform("max") > 0
    runs["advantage"] = np.select([is_joint, is_told], ["all tasks at once", TOLD_THE_TASK], "")
    of_raw_text = list(runs.filter(like="perplexity on ").columns)  # which any copy of a run may have held out
    runs[of_raw_text] = runs.groupby([*ROW, "trial"])[of_raw_text].transform("first")
    copies = runs.loc[[run.Index for run in sorted(records(runs), key=_table_order)]]
    runs, rows = copies.drop_duplicates([*ROW, "trial"]), records(copies.drop_duplicates(ROW))
    tuned_keys = [
        key
        for key in differing_keys([row.tunable for row in rows])
        if any(f"{key}={short_value(row.tunable[key])}" not in row.label for row in rows if key in row.tunable)
    ]
    problems += _duplicates(copies) + _missing(runs) + _several_devices(runs)
    return Group(name, runs, rows, copies, tuned_keys, problems)


def _join_streams(runs: pd.DataFrame) -> list[str]:
    """A stream is named after its folder, and a folder may be renamed in the middle of a study."""
    first_names: dict[tuple[str, str], str] = {}
    renamed: dict[str, str] = {}
    for run in records(runs[runs["checksums"] != "{}"]):
        first = first_names.setdefault((run.order, run.checksums), run.stream)
        if first != run.stream and first not in renamed:
            renamed[run.stream] = first
    runs["stream"] = [renamed.get(name, name) for name in runs["stream"]]
    return [f"Joined: {name} has the data and order of {first}, and is shown as it." for name, first in renamed.items()]


def _join_orders(runs: pd.DataFrame) -> list[str]:
    """Two studies may list one sequence of tasks under different numbers."""
    sequences = [alike for _, alike in runs[runs["checksums"] != "{}"].groupby(["stream", "checksums"], sort=False)]
    taken, problems = set(), []
    # A sequence that has a choice of numbers leaves the others theirs.
    for alike in sorted(sequences, key=lambda alike: alike["order"].nunique()):
        stream, numbers = alike["stream"].iloc[0], sorted(alike["order"].unique(), key=int)
        chosen = next((number for number in numbers if (stream, number) not in taken), numbers[0])
        taken.add((stream, chosen))
        runs.loc[alike.index, "order"] = chosen
        if len(numbers) > 1:
            problems.append(f"Joined: orders {' and '.join(numbers)} of {stream} are one, shown as order {chosen}.")
    return problems


def _separate_streams(runs: pd.DataFrame) -> list[str]:
    """Two streams with one name but other data, tasks or orders get a row each."""
    versions: dict[str, dict[str, dict[Any, Any]]] = defaultdict(dict)  # by stream and version, all that is known of it
    names, problems = [], []
    for run in records(runs):
        facts = {("order", run.order): run.tasks, ("tasks",): sorted(run.tasks)} | json.loads(run.checksums)
        known = versions[run.stream]
        # A version fits if it contradicts none of the run's facts.
        name = next((name for name, own in known.items() if own | facts == facts | own), None)
        if name is None and known:
            name = f"{run.stream} (version {len(known) + 1})"
            problems.append(f"Kept apart as {name}: runs with other data or tasks, such as {run.source}.")
        names.append(name or run.stream)
        known.setdefault(names[-1], {}).update(facts)
    runs["stream"] = names
    return problems


def _settle_labels(runs: pd.DataFrame) -> list[str]:
    """Gives all runs of a method one label, which no other method or setting has."""
    # A method that was tuned for each stream stays one method. One with several settings on one stream does not.
    trainings = runs.groupby(["stream", "method_settings"])["training"].transform("nunique")
    is_swept = trainings.groupby(runs["method_settings"]).transform("max") > 1
    methods = runs.groupby(["method_settings", runs["training"].where(is_swept, "{}")], sort=False)
    named, problems, swept_labels = [], [], set(runs["label"][is_swept].map(folded))
    for key, members in methods:
        _, label = max(zip(members["labelled"], members["label"], strict=True))
        training = _common_training(members) if folded(label) in swept_labels else {}
        named.append((label, json.loads(str(key[0])) | training))
        if members["label"].nunique() > 1:
            problems.append(f"Joined: {listed(members['label'], '; ')} are one method, shown by its newest label.")
    runs["label"] = methods.ngroup().map(dict(enumerate(distinct_names(named))))
    return problems


def _table_order(run: Any) -> tuple[Any, ...]:
    """Of two copies of a run, the one with more scores, or with its predictions, comes first: it serves more tables."""
    stream = folded(run.stream)
    place = STREAM_ORDER.index(stream) if stream in STREAM_ORDER else len(STREAM_ORDER)
    lacks = np.isnan(run.scores[:, : len(run.tasks)]).sum(), -len(run.held_out), not run.has_predictions
    return place, run.stream, row_rank(run), run.label, run.order.zfill(20), run.seed.zfill(20), lacks


def _duplicates(copies: pd.DataFrame) -> list[str]:
    problems = []
    for _, alike in copies[copies.duplicated([*ROW, "trial"], keep=False)].groupby([*ROW, "trial"], sort=False):
        adds_held_out = alike["held_out"].map(bool) & ~alike.duplicated("held_out_checksums")
        first, *others = records(alike)
        for other in others:
            is_equal = np.array_equal(first.scores[-1, : len(first.tasks)], other.scores[-1, : len(other.tasks)])
            note = "" if is_equal else " Their final scores differ."
            if note or not adds_held_out[other.Index]:
                problems.append(f"Duplicate: {other.source} is the run {first.source}, which alone counts.{note}")
    return problems


def _missing(runs: pd.DataFrame) -> list[str]:
    """An order and seed that one method of a stream has, and another lacks."""
    problems = []
    for stream, members in runs.groupby("stream", sort=False):
        has, lacking = set(zip(members["label"], members["trial"], strict=True)), defaultdict(list)
        for label in runs["label"].unique():
            if trials := [trial for trial in members["trial"].unique() if (label, trial) not in has]:
                lacking[listed(trials)].append(label)
        problems += [f"Missing on {stream}, for {listed(labels, '; ')}: {which}." for which, labels in lacking.items()]
    return problems


def _several_devices(runs: pd.DataFrame) -> list[str]:
    """Differences are taken within an order and seed, so the device may change from one of those to the next."""
    mixed = runs[runs.groupby(["stream", "trial"])["device"].transform("nunique") > 1]
    if mixed.empty:
        return []
    devices = ", ".join(f"{number} on {device}" for device, number in mixed["device"].value_counts().items())
    where = listed(mixed["stream"] + " " + mixed["trial"])
    return [f"Several devices within {where}: {devices}. They round differently, which alone can move a score."]
