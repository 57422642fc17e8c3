"""The tables of all that is measured beside OP and BWT: learning, transfer, held-out tasks, resources and costs."""

import json
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import pandas as pd

from cl_sweep.report.clock_study import PER_TASK
from cl_sweep.report.grouping import Group, distinct_names
from cl_sweep.report.render import NO_VALUE, Table, count, number, with_spread
from cl_sweep.report.runs import ROW, Pair, in_blocks, means, records
from cl_sweep.report.tables import SPREAD_NOTE, of_means

LEARNING = {"learned": "Learned", "forgetting": "Forgetting", "average": "Average", "invalid": "Invalid labels, %"}
TRANSFER = {
    "untrained": "Untrained",
    "fwt": "FWT, zero-shot",
    "fwt_raw": "FWT, raw",
    "fwt_per_task": "FWT, against per-task",
}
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
    "cache_seconds": "Cache s",
}


def learning(blocks: pd.DataFrame) -> Table:
    rows = means(blocks, list(LEARNING))
    note = (
        "Forgetting is the mean fall of the earlier tasks from their best score before the last stage. Average is the "
        "mean, over the stages, of the tasks seen so far. Both need eval.matrix=full or all. Invalid labels are "
        "counted at the end."
    )
    cells = {title: rows[key].map(number) for key, title in LEARNING.items()}
    return of_means("learning", "Learning and forgetting", rows, cells, [note])


def perplexity(blocks: pd.DataFrame) -> Iterator[Table]:
    if columns := [key for key in blocks.columns if key.startswith("perplexity on ") and blocks[key].notna().any()]:
        rows = means(blocks, columns)
        cells = {key.removeprefix("perplexity "): with_spread(rows, key) for key in columns}
        note = "Lower is better. The other tables, OP and BWT use 100 / perplexity."
        yield of_means("perplexity", "Final perplexity of raw text", rows, cells, [note, SPREAD_NOTE])


def costs(blocks: pd.DataFrame) -> Table:
    rows = means(blocks, list(COSTS))
    shown = [key for key in COSTS if (rows[key] >= 0.05).any()]
    cells = {COSTS[key]: rows[key].apply(number, digits=0 if key.endswith("tokens") else 1) for key in shown}
    note = (
        "Means for one run; a column that is 0 or unknown for all is left out. Seconds compare only on one machine. "
        "Other is all that a method does beside training and replay, such as a teacher's passes."
    )
    return of_means("costs", "What each method costs", rows, cells, [note])


def resources(blocks: pd.DataFrame) -> Iterator[Table]:
    measures = ["examples_kept", "bytes_kept", "trainable_weights", "extra_tokens", "train_tokens", "told_the_task"]
    rows = means(blocks, measures)
    rows["extra_share"] = 100 * rows["extra_tokens"] / rows["train_tokens"]
    cells = {
        "Examples kept": rows["examples_kept"].map(count),
        "kB kept": (rows["bytes_kept"] / 1000).apply(number, digits=1),
        "Trainable weights": rows["trainable_weights"].apply(number, digits=0),
        "Extra tokens": rows["extra_tokens"].apply(number, digits=0),
        "Extra, %": rows["extra_share"].apply(number, digits=0),
        "Told the task": rows["told_the_task"].map(lambda told: NO_VALUE if pd.isna(told) else "yes" if told else "no"),
    }
    note = (
        "Kept is the most at the start or end of any task: examples at 4 bytes a token, frozen adapters, and the "
        "method's tensors. Extra tokens are those beyond training and evaluation, also as a share of training."
    )
    if rows["trainable_weights"].notna().any():
        yield of_means("resources", "What makes a comparison unequal", rows, cells, [note])


def forward_transfer(group: Group, compared: Sequence[Pair]) -> Iterator[Table]:
    references = dict(_per_task_references(group))
    gains = [_against_per_task(run, references.get((run.stream, run.label), [])) for run in records(group.runs)]
    runs = group.runs.assign(fwt_per_task=gains)
    if not (measures := [key for key in TRANSFER if runs[key].notna().any()]):
        return
    row = runs.groupby(ROW).ngroup()
    has_any = runs[measures].notna().any(axis="columns").groupby(row).transform("any")
    # Some of a method's runs may have been evaluated on less of the matrix.
    known = runs[["fwt", "fwt_raw"]].count(axis="columns")
    runs = runs[has_any & (known == known.groupby(row).transform("max"))]
    # Where the reference lacks a seed, a row is shown again on the runs that the two share.
    lacking = {(run.stream, run.label) for run in records(runs) if math.isnan(run.fwt_per_task)}
    pairs = [(*key, reference[0].label) for key, reference in references.items() if key in lacking]
    rows = means(in_blocks(runs, [*compared, *pairs]), measures)
    note = (
        "Raw FWT is a task's score just before it is trained, and zero-shot FWT that less the untrained model's. "
        "FWT against per-task is its score just after, less that of an adapter trained on it alone."
    )
    cells = {TRANSFER[key]: with_spread(rows, key) for key in measures}
    yield of_means("transfer", "Forward transfer", rows, cells, [note, SPREAD_NOTE])


def _per_task_references(group: Group) -> Iterator[tuple[tuple[str, str], list[Any]]]:
    """A stream's only per-task row serves all. Of several, each row gets the one that was trained as it was."""
    per_task = [row for row in group.rows if row.method == PER_TASK and not row.is_combined]
    runs = group.runs.groupby(ROW)
    for row in group.rows:
        candidates = [other for other in per_task if other.stream == row.stream and len(row.stages) == len(row.tasks)]
        fitting = [other for other in candidates if other.training == row.training] or candidates
        if len(fitting) == 1:
            yield (row.stream, row.label), records(runs.get_group((row.stream, fitting[0].label)))
        elif fitting:
            group.problems.append(f"No forward transfer against per-task for {row.label} on {row.stream}: several fit.")


def _against_per_task(run: Any, reference: Sequence[Any]) -> float:
    same_seed = [other for other in reference if other.seed == run.seed]
    if not same_seed:
        return math.nan
    # An adapter for one task does not depend on the order, so any order serves if this one was not run.
    alone = next((other for other in same_seed if other.order == run.order), same_seed[0])
    return fmean(score - alone.just_learned[task] for task, score in run.just_learned.items())


def held_out(group: Group, compared: Sequence[Pair]) -> Iterator[Table]:
    """Runs with other held-out tasks, or other data in them, stand under a heading of their own."""
    runs = group.copies[group.copies["held_out"].map(bool)].drop_duplicates([*ROW, "trial", "held_out_checksums"])
    changes = pd.DataFrame(map(_held_out_changes, records(runs)), index=runs.index)
    if changes.empty or changes["change"].isna().all():
        return
    runs = runs.assign(**changes)[changes["change"].notna()]
    sets = {checksums: json.loads(checksums) for checksums in runs["held_out_checksums"]}
    names = dict(zip(sets, distinct_names([(", ".join(tasks), tasks) for tasks in sets.values()]), strict=True))
    runs["held_out"] = runs["held_out_checksums"].map(names)
    blocks = pd.concat(in_blocks(alike, compared) for _, alike in runs.groupby("held_out", sort=False))
    rows = means(blocks, list(changes.columns), by=["held_out"])
    cells = {"Untrained": rows["untrained"].map(number), "Final": rows["final"].map(number)}
    cells["Change"] = with_spread(rows, "change")
    cells |= {key.removeprefix("change_").replace("_", " ", 1): rows[key].map(number) for key in changes.columns[3:]}
    note = "These tasks are never trained on, so a change below 0 is a loss of general ability."
    table = of_means("held_out", "Change on held-out tasks", rows, cells, [note, SPREAD_NOTE])
    table.headings = list(rows["heading"] + "; held out: " + rows["held_out"])
    yield table


def _held_out_changes(run: Any) -> dict[str, float]:
    first, last = run.scores[[0, -1], len(run.tasks) :]
    each = {f"change_on_{task}": change for task, change in zip(run.held_out, last - first, strict=True)}
    return {"untrained": fmean(first), "final": fmean(last), "change": fmean(last) - fmean(first)} | each
