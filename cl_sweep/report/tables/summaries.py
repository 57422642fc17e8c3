"""The tables of means with a row for each stream and method: Table 1, learning, resources and costs."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import pandas as pd

from cl_sweep.report.collect import bunch
from cl_sweep.report.groups import Group
from cl_sweep.report.names import folded, short_value
from cl_sweep.report.rows import BLOCKS_NOTE, SPREAD_NOTE, Block, Row, headings_of
from cl_sweep.report.table import NO_VALUE, Table, count, number, with_spread

COSTS = {
    "passes": "Passes",
    "replay_tokens": "Replay tokens",
    "replay_seconds": "Replay s",
    "probe_tokens": "Probe tokens",
    "probe_seconds": "Probe s",
    "train_tokens": "Training tokens",
    "train_seconds": "Training s",
    "first_task_seconds": "First task s",
    "later_seconds": "Later tasks s",
    "other_tokens": "Other tokens",
    "other_seconds": "Other s",
    "penalty_seconds": "Penalty set-up s",
    "cache_seconds": "Cache s",
}
PUBLISHED_NOTE = "Published rows are other people's figures for Qwen3-0.6B, and were not measured here."
RESOURCES = ("examples_kept", "bytes_kept", "trainable_weights", "extra_tokens", "told_the_task")
TOLD_THE_TASK = "‡"
NEVER_LEARNED = "†"

Record = dict[str, Any]  # a row of a CSV file
Line = tuple[Record, list[str]]  # with the cells that are shown


def table1(group: Group, blocks: Sequence[Block], published: bool) -> Table:
    keys, needs_headings = group.tuned_keys, bool(headings_of(blocks))
    lines: list[Line] = []
    headings = {}
    for stream, of_stream in bunch(blocks, lambda block: block.stream).items():
        parts = [(block.heading, [_measured(row, block, keys) for row in block.rows]) for block in of_stream]
        if published:
            parts.append((f"{stream}, as published", _published(stream, keys)))
        for heading, more in parts:
            if more and needs_headings:
                headings[len(lines)] = heading
            lines += more

    notes = [SPREAD_NOTE, "Learned is the mean score of a task just after training on it. Passes are for one run."]
    if published:
        notes.append(PUBLISHED_NOTE)
    if any(row.is_told_the_task for row in group.rows):
        notes.append(f"{TOLD_THE_TASK} Told the task at test time, which the other methods are not.")
    if needs_headings:
        notes.append(BLOCKS_NOTE)
    for stream, rows in bunch(group.rows, lambda row: row.stream).items():
        if tasks := never_learned(rows):
            notes.append(
                f"{NEVER_LEARNED} In some runs on {stream}, these tasks were at chance level or near 0 even just after "
                f"training, so BWT flatters: {', '.join(tasks)}."
            )
    header = ["Stream", "Method", *keys, "OP", "BWT", "Learned", "Passes", "Orders", "Runs"]
    title = "Table 1: overall performance and backward transfer"
    values = pd.DataFrame([record for record, _ in lines])
    return Table("table1", title, header, [cells for _, cells in lines], 2 + len(keys), values, notes, headings)


def never_learned(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(task for row in rows for run in row.runs for task in run.never_learned()))


def tuned_values(row: Row, keys: Sequence[str]) -> dict[str, str]:
    """For those of the keys that its method has."""
    return {key: short_value(row.settings[key]) for key in keys if key in row.settings}


def score_cells(record: Record) -> list[str]:
    return [with_spread(record["op"], record["op_std"]), with_spread(record["bwt"], record["bwt_std"])]


def _measured(row: Row, block: Block, keys: Sequence[str]) -> Line:
    record = {
        "stream": row.stream,
        "method": row.name,
        **row.summary("op", "bwt"),
        "learned": row.mean("learned"),
        "passes": row.mean("passes"),
        "orders": len(row.orders),
        "runs": len(row.runs),
        "source": "measured",
        "block": block.number,
        **tuned_values(row, keys),
    }
    method = row.name + (TOLD_THE_TASK if row.is_told_the_task else "")
    return record, _table1_cells(record, method, keys, NEVER_LEARNED if never_learned([row]) else "")


def published_figures(stream: str) -> list[Any]:
    with files("cl_sweep.report").joinpath("published.csv").open(encoding="utf-8") as file:
        figures = pd.read_csv(file).rename(columns={"replay_passes": "passes"})
    figures["source"] = "published: " + figures["source"]
    return figures[figures["stream"] == folded(stream)].assign(stream=stream).to_dict("records")


def _published(stream: str, keys: Sequence[str]) -> list[Line]:
    records = [{key: value for key, value in it.items() if key != "alpha"} for it in published_figures(stream)]
    return [(record, _table1_cells(record, f"{record['method']} ({record['source']})", keys)) for record in records]


def _table1_cells(record: Record, method: str, keys: Sequence[str], learned_mark: str = "") -> list[str]:
    return [
        record["stream"],
        method,
        *(record.get(key, NO_VALUE) for key in keys),
        *score_cells(record),
        number(record.get("learned")) + learned_mark,
        *(count(record.get(key)) for key in ("passes", "orders", "runs")),
    ]


def learning(group: Group) -> Table:
    measures = {"learned": "Learned", "forgetting": "Forgetting", "average": "Average", "invalid": "Invalid labels, %"}
    notes = [
        "Forgetting is the mean fall of the earlier tasks from their best score since they were learned. Average is "
        "the mean, over the stages, of the tasks seen so far. Both need eval.matrix=full or all. Invalid labels are "
        "those of the final evaluation."
    ]
    values = _means(group, list(measures))
    return _plain("learning", "Learning and forgetting", values, measures, dict.fromkeys(measures, 2), notes)


def costs(group: Group) -> Table | None:
    values, measures = _means(group, list(COSTS)), dict(COSTS)
    if values["passes"].isna().all():
        return None
    for rare in ("penalty_seconds", "cache_seconds"):
        if not (values[rare] >= 0.05).any():
            del measures[rare], values[rare]
    is_split = values["later_seconds"].notna().all()
    for hidden in ["train_seconds"] if is_split else ["first_task_seconds", "later_seconds"]:
        del measures[hidden]
    digits = {measure: 0 if measure.endswith("tokens") else 1 for measure in measures}
    notes = [
        "Means for one run. Tokens count whole examples; seconds compare only between runs on one machine.",
        "Replay is every gradient on an old task's examples or on the memory. Other is all else that a method does, "
        "such as a teacher's passes, generation, or a penalty's set-up.",
    ]
    if is_split:
        notes.append("A first task that runs share has the seconds of the one that trained it.")
    if "cache_seconds" in measures:
        notes.append("Cache is the time for frozen layers that no earlier run had computed, and is in no other column.")
    return _plain("costs", "What each method costs", values, measures, digits, notes)


def resources(group: Group) -> Table | None:
    values = _means(group, [*RESOURCES, "train_tokens"])
    if values["trainable_weights"].isna().all():
        return None
    values["extra_share"] = 100 * values["extra_tokens"] / values.pop("train_tokens")
    rows = [
        [
            row["stream"],
            row["method"],
            count(row["examples_kept"]),
            number(row["bytes_kept"] / 1000, 1),
            number(row["trainable_weights"], 0),
            number(row["extra_tokens"], 0),
            number(row["extra_share"], 0),
            NO_VALUE if pd.isna(row["told_the_task"]) else "yes" if row["told_the_task"] else "no",
        ]
        for row in values.to_dict("records")
    ]
    header = [
        "Stream",
        "Method",
        "Examples kept",
        "kB kept",
        "Trainable weights",
        "Extra tokens",
        "Extra, %",
        "Told the task",
    ]
    notes = [
        "Kept is the most at the start or end of any task, beside the trainable weights: "
        "examples at 4 bytes a token, frozen adapters, and every tensor of the method's.",
        "Extra tokens are all that went through the model beyond training and evaluation, also as a share of training.",
        "A method is told the task if it evaluates tasks with different weights.",
    ]
    return Table("resources", "What makes a comparison unequal", header, rows, 2, values, notes)


def _plain(
    name: str, title: str, values: pd.DataFrame, measures: dict[str, str], digits: dict[str, int], notes: list[str]
) -> Table:
    rows = [
        [row["stream"], row["method"], *(number(row[key], digits[key]) for key in measures), count(row["runs"])]
        for row in values.to_dict("records")
    ]
    return Table(name, title, ["Stream", "Method", *measures.values(), "Runs"], rows, 2, values, notes)


def _means(group: Group, measures: Sequence[str]) -> pd.DataFrame:
    rows = [[row.stream, row.label, *map(row.mean, measures), len(row.runs)] for row in group.rows]
    return pd.DataFrame(rows, columns=["stream", "method", *measures, "runs"])
