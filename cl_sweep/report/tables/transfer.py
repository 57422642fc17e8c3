"""What training does to tasks that it has not reached: forward transfer, and the change on held-out tasks."""

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from cl_sweep.report.clock_study import PER_TASK
from cl_sweep.report.collect import bunch, listed
from cl_sweep.report.finished import Run, mean_of_all
from cl_sweep.report.groups import Group
from cl_sweep.report.names import distinct_names
from cl_sweep.report.rows import BLOCKS_NOTE, SPREAD_NOTE, Measure, Row, headings_of, make_blocks, value_of
from cl_sweep.report.table import Table, number, with_spread
from cl_sweep.report.tuning import training_key

Compared = Sequence[tuple[Row, Row]]
References = dict[tuple[str, str], Row]  # by the stream and label of the row that each serves

TITLES = {
    "untrained": "Untrained",
    "fwt": "FWT, zero-shot",
    "fwt_raw": "FWT, raw",
    "fwt_per_task": "FWT, against per-task",
}
DEFINITIONS = {
    "untrained": "Untrained is the mean score over all tasks before any training.",
    "fwt": "Zero-shot FWT is a task's score just before it is trained, less the untrained model's, averaged over all "
    "tasks but the first.",
    "fwt_raw": "Raw FWT is a task's score just before it is trained, averaged over all tasks but the first.",
    "fwt_per_task": "FWT against per-task is a task's score just after it is trained, less that of an adapter trained "
    "on it alone with the same seed, averaged over all tasks.",
}


def forward_transfer_table(group: Group, compared: Compared) -> Table | None:
    references = _per_task_rows(group)
    against_per_task = partial(_against_per_task, references)
    measures: dict[str, Measure] = {key: key for key in TITLES} | {"fwt_per_task": against_per_task}
    measures = {key: how for key, how in measures.items() if any(value_of(run, how) is not None for run in group.runs)}
    if not measures:
        return None
    rows = [
        _fullest_runs(row)
        for row in group.rows
        if any(value_of(run, how) is not None for run in row.runs for how in measures.values())
    ]
    # Where the reference lacks a seed, a row is shown again on the runs that the two share.
    partly = [row for row in rows if (row.stream, row.label) in references and math.isnan(row.mean(against_per_task))]
    blocks = make_blocks(rows, [*compared, *((row, references[row.stream, row.label]) for row in partly)])
    records = [_transfer_record(row, measures, block.number) for block in blocks for row in block.rows]
    lines = [
        [
            record["stream"],
            record["method"],
            *(with_spread(record[key], None if key == "untrained" else record[f"{key}_std"]) for key in measures),
            str(record["runs"]),
        ]
        for record in records
    ]
    headings = headings_of(blocks)
    notes = [" ".join(DEFINITIONS[key] for key in measures), SPREAD_NOTE, *([BLOCKS_NOTE] if headings else [])]
    header = ["Stream", "Method", *(TITLES[key] for key in measures), "Runs"]
    return Table("transfer", "Forward transfer", header, lines, 2, pd.DataFrame(records), notes, headings)


def _fullest_runs(row: Row) -> Row:
    """Some of a method's runs may have been evaluated on less of the matrix."""
    counts = bunch(row.runs, lambda run: sum(run.measured[key] is not None for key in ("fwt", "fwt_raw")))
    return Row(counts[max(counts)], row.all_runs)


def _transfer_record(row: Row, measures: dict[str, Measure], block: int) -> dict[str, Any]:
    record: dict[str, Any] = {"stream": row.stream, "method": row.name}
    for key, measure in measures.items():
        record |= {key: row.mean(measure), f"{key}_std": row.spread(measure)}
    return record | {"runs": len(row.runs), "block": block}


def _per_task_rows(group: Group) -> References:
    """A stream's only per-task row serves all. Of several, each row gets the one that was trained as it was."""
    per_task = [row for row in group.rows if row.first.method == PER_TASK and not row.first.added_schedule]
    references = {}
    for stream, candidates in bunch(per_task, lambda row: row.stream).items():
        by_training, undecided = bunch(candidates, lambda row: training_key(row.first)), []
        for row in group.rows:
            if row.stream == stream and row.first.is_sequential:
                fitting = by_training.get(training_key(row.first), candidates)
                if len(fitting) == 1:
                    references[stream, row.label] = fitting[0]
                else:
                    undecided.append(row.label)
        if undecided:
            group.problems.append(
                f"No forward transfer against per-task for {listed(undecided, '; ')} on {stream}: "
                f"it could be any of {listed((row.label for row in candidates), '; ')}."
            )
    return references


def _against_per_task(references: References, run: Run) -> float | None:
    if (run.stream, run.label) not in references:
        return None
    same_seed = [other for other in references[run.stream, run.label].runs if other.seed == run.seed]
    if not same_seed:
        return None
    # An adapter for one task does not depend on the order, so any order serves if this one was not run.
    alone = next((other for other in same_seed if other.order == run.order), same_seed[0]).just_learned()
    return mean_of_all([score - alone[task] for task, score in run.just_learned().items()])


def held_out_table(group: Group, compared: Compared) -> Table | None:
    """Runs with other held-out tasks, or other data in them, stand under a heading of their own."""
    runs = [run for run in (*group.runs, *group.other_held_out) if _held_out_change(run) is not None]
    sets = list(bunch(runs, lambda run: json.dumps(run.held_out_set, sort_keys=True)).values())
    if not sets:
        return None
    tasks = list(dict.fromkeys(task for run in runs for task in run.held_out_scores))
    names = distinct_names([(", ".join(sorted(first.held_out_scores)), first.held_out_set) for first, *_ in sets])
    all_runs = {(row.stream, row.label): row.all_runs for row in group.rows}
    records, headings = [], {}
    lines: list[list[str]] = []
    for name, members in zip(names, sets, strict=True):
        rows = [Row(own, all_runs[key]) for key, own in bunch(members, lambda run: (run.stream, run.label)).items()]
        for block in make_blocks(rows, compared):
            headings[len(lines)] = f"{block.heading}; held out: {name}"
            for row in block.rows:
                record = _held_out_record(row, name, tasks)
                records.append(record | {"block": block.number})
                lines.append(_held_out_cells(record, tasks))
    if len(headings) == len({run.stream for run in runs}) and len(sets) == 1:
        headings = {}  # the first column says as much
    notes = [
        "These tasks are never trained on. Untrained and Final are their mean score before training and at the end. "
        "Change is the difference, so one below 0 is a loss of general ability. Each task's own change follows.",
        SPREAD_NOTE,
    ]
    header = ["Stream", "Method", "Untrained", "Final", "Change", *tasks, "Runs"]
    return Table("held_out", "Change on held-out tasks", header, lines, 2, pd.DataFrame(records), notes, headings)


def _held_out_change(run: Run, task: str | None = None) -> float | None:
    if task is None:
        first, last = run.held_out_mean(0), run.held_out_mean(-1)
    else:
        first, *_, last = run.held_out_scores.get(task, [None, None])
    return None if first is None or last is None else last - first


def _held_out_record(row: Row, name: str, tasks: Sequence[str]) -> dict[str, Any]:
    return {
        "stream": row.stream,
        "method": row.name,
        "held_out": name,
        "untrained": row.mean(lambda run: run.held_out_mean(0)),
        "final": row.mean(lambda run: run.held_out_mean(-1)),
        "change": row.mean(_held_out_change),
        "change_std": row.spread(_held_out_change),
        **{f"change_on_{task}": row.mean(partial(_held_out_change, task=task)) for task in tasks},
        "runs": len(row.runs),
    }


def _held_out_cells(record: dict[str, Any], tasks: Sequence[str]) -> list[str]:
    return [
        record["stream"],
        record["method"],
        number(record["untrained"]),
        number(record["final"]),
        with_spread(record["change"], record["change_std"]),
        *(number(record[f"change_on_{task}"]) for task in tasks),
        str(record["runs"]),
    ]
