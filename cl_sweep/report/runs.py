"""The DataFrame on which all of the report works, with a row for each run, and the means over its rows."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from cl_sweep.console import counted
from cl_sweep.metrics import backward_transfer, forward_transfer, overall_performance
from cl_sweep.store.folder import RunFolder

ROW = ["stream", "label"]  # the runs that share these columns make one row of a table
UNTRAINED = "(untrained)"  # the name of stage 0
LEARNED_FLOOR = 5.0  # where there are no labels to give a chance level

Pair = tuple[str, str, str]  # a stream, and the labels of two methods that are compared on it


@dataclass(kw_only=True)
class Run:
    """Its fields and measures are the frame's columns. Settings and checksums are JSON, for pandas to group by."""

    source: str  # where it was read, for messages
    stream: str
    order: str
    seed: str
    method: str
    label: str
    tasks: tuple[str, ...]
    held_out: tuple[str, ...]
    stages: tuple[str, ...]
    scores: np.ndarray  # [k, i] is task i after k stages, or NaN. The held-out tasks follow the others.
    setting_name: str
    setting: str  # the model, data and evaluation, which no two runs of a table may differ in
    method_settings: str
    on_holdout: bool = False  # as a tuning's runs are evaluated
    schedule: str = ""  # its name, if there is one
    is_combined: bool = False  # the schedule was added to another method
    reference: str = ""  # for a control, the `method_settings` of the run whose passes it spends
    training: str = "{}"  # what may be tuned for each method, such as the learning rate
    tunable: dict[str, Any] = field(default_factory=dict)  # `training`, and the amount of replay
    checksums: str = "{}"  # by task, in training order
    held_out_checksums: str = "{}"
    chance: dict[str, float] = field(default_factory=dict)  # by task
    summary: dict[str, Any] = field(default_factory=dict)  # the schedule's
    recorded: dict[str, float] = field(default_factory=dict)  # costs and the like, of which each becomes a column
    plugin_code: dict[str, str] = field(default_factory=dict)  # by a plug-in's checksum, that without its comments
    warnings: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    labelled: str = ""  # when, if that is known
    device: str = ""
    hash: str = ""
    model: str = ""
    recipe: str = ""
    folder: RunFolder | None = None
    has_predictions: bool = False

    def __post_init__(self) -> None:
        shape = (1 + len(self.stages), len(self.tasks) + len(self.held_out))
        if self.scores.shape != shape or len(self.stages) not in (1, len(self.tasks)):
            raise ValueError("its scores do not have a row for each stage and a column for each task")
        if (self.scores < 0).any() or (self.scores > 100 + 1e-9).any():
            raise ValueError("it has a score outside 0 to 100")
        for at, task in enumerate(self.tasks):
            for stage in (min(at + 1, len(self.stages)), len(self.stages)):
                if np.isnan(self.scores[stage, at]):
                    raise ValueError(f"{task} has no score after {self.stages[stage - 1]}")

    def measures(self) -> dict[str, Any]:
        """A measure is NaN, or absent, where it is undefined or needs scores that were not taken."""
        untrained, scores = self.scores[0, : len(self.tasks)], self.scores[1:, : len(self.tasks)]
        # Joint training learns every task in its one stage.
        learned = dict(zip(self.tasks, scores.diagonal() if len(scores) > 1 else scores[0], strict=True))
        measures = {
            "op": overall_performance(scores.tolist()),
            "untrained": fmean(untrained),
            "learned": fmean(learned.values()),
            "just_learned": learned,
            "never_learned": [task for task in learned if learned[task] <= self.chance.get(task, LEARNED_FLOOR)],
        }
        if len(scores) == 1:
            return measures
        return measures | {
            "bwt": backward_transfer(scores.tolist()),
            "fwt": forward_transfer(scores.tolist(), untrained.tolist()),
            "fwt_raw": fmean(scores.diagonal(1)),
            "forgetting": fmean(scores[at:-1, at].max() - scores[-1, at] for at in range(len(scores) - 1)),
            "average": fmean(fmean(row[: at + 1]) for at, row in enumerate(scores)),
        }


def as_frame(runs: Iterable[Run]) -> pd.DataFrame:
    unknown = dict.fromkeys(["bwt", "fwt", "fwt_raw", "average", "replay_tokens", "told_the_task"], math.nan)
    return pd.DataFrame([unknown | run.recorded | vars(run) | run.measures() for run in runs])


def means(runs: pd.DataFrame, measures: Sequence[str], by: Sequence[str] = ()) -> pd.DataFrame:
    """A row for each method in each block, with each measure's mean, and its spread as NAME_std.

    Both are over the orders, each averaged over its seeds first, or over the seeds if there is one order. They are NaN
    if any run lacks the measure, since a mean of the others would be another thing.
    """
    keys = ["stream", "label", "block", "heading", "advantage", "all_runs", *by]
    runs = runs.reindex(columns=[*keys, "order", "seed", *measures]).reset_index(drop=True)
    row = runs.groupby(keys, sort=False, dropna=False).ngroup()
    sizes = runs["order"].groupby(row).agg(orders="nunique", runs="size")
    unit = runs["order"].where(row.map(sizes["orders"]) > 1, runs["seed"])
    units = runs[list(measures)].astype(float).groupby([row, unit]).agg(fmean).groupby(level=0)
    mean = units.agg(fmean)
    spread = units.std().where(mean.notna()).add_suffix("_std")
    rows = pd.concat([runs.loc[~row.duplicated(), keys].reset_index(drop=True), mean, spread, sizes], axis="columns")
    counts = zip(rows["label"], rows["runs"], rows.pop("all_runs"), strict=True)
    rows.insert(1, "method", [name if n == of else f"{name} ({n} of its {of} runs)" for name, n, of in counts])
    return rows


def in_blocks(runs: pd.DataFrame, compared: Iterable[Pair]) -> pd.DataFrame:
    """Each method with all of its runs, and each compared pair again with the runs that the two share.

    A block's methods have the same orders and seeds, so two means in it differ by just what their comparison reports.
    The column `block` numbers a stream's blocks from the largest, and `heading` describes them.
    """
    trials = {key: frozenset(of_row) for key, of_row in runs.groupby(ROW, sort=False)["trial"]}
    labels = defaultdict(set)
    for (stream, label), own in trials.items():
        labels[stream, own].add(label)
    for stream, first, second in compared:
        if shared := trials.get((stream, first), frozenset()) & trials.get((stream, second), frozenset()):
            labels[stream, shared] |= {first, second}
    blocks = []
    for stream, members in runs.groupby("stream", sort=False):
        found = [
            members[members["label"].isin(names) & members["trial"].isin(own)]
            for (name, own), names in labels.items()
            if name == stream
        ]
        found.sort(key=lambda block: (len(block), block["label"].nunique()), reverse=True)
        for number, block in enumerate(found, 1):
            blocks.append(block.assign(block=number, heading=f"{stream!s}, on {describe_trials(block)}"))
    return pd.concat(blocks, ignore_index=True)


def describe_trials(runs: pd.DataFrame) -> str:
    """Such as 'orders 1, 2 with seed 42; order 3 with seeds 1, 42'."""

    def numbered(noun: str, numbers: Sequence[str]) -> str:
        return f"{noun if len(numbers) == 1 else noun + 's'} {listed(numbers)}"

    alike = defaultdict(list)
    for order, seeds in runs.groupby("order", sort=False)["seed"]:
        alike[tuple(seeds.unique())].append(str(order))
    if len(alike) > 3:
        return f"{counted(runs['trial'].nunique(), 'run')} in {counted(runs['order'].nunique(), 'order')}"
    return "; ".join(f"{numbered('order', orders)} with {numbered('seed', seeds)}" for seeds, orders in alike.items())


def records(frame: pd.DataFrame) -> list[Any]:
    """The rows, with their columns and `Index` as attributes. `itertuples` is ten times as slow on a wide frame."""
    names, rows = list(frame.columns), zip(frame.index, frame.to_numpy(object), strict=True)
    return [SimpleNamespace(Index=index, **dict(zip(names, values, strict=True))) for index, values in rows]


def folded(name: str) -> str:
    """The same for names that differ only in case or spacing."""
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def listed(names: Iterable[str], separator: str = ", ", most: int = 8) -> str:
    """Each name once, and only the number of those past the first `most`."""
    distinct = list(dict.fromkeys(names))
    more = [f"and {len(distinct) - most} more"] if len(distinct) > most else []
    return separator.join([*distinct[:most], *more])
