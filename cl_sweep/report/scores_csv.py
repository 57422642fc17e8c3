"""Scores as a CSV file, out and in: one row for each task after each stage, in training order."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cl_sweep.errors import UserError, first_line
from cl_sweep.report.clock_study import read_label
from cl_sweep.report.render import unguarded
from cl_sweep.report.runs import UNTRAINED, Run, folded, listed, records

NAMES = ["stream", "method", "order", "seed", "after_task", "task"]
COLUMNS = [*NAMES, "score"]
SETTING_COLUMNS = ["model", "recipe", "split", "precision"]  # a file may have these too
NOT_SCORED = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–")
HELD_OUT = " (held out)"  # after a task's name


def scores_frame(runs: pd.DataFrame) -> pd.DataFrame:
    cells = [
        (run.stream, run.label, run.order, run.seed, stage, task, score)
        for run in records(runs)
        for stage, scores in zip([UNTRAINED, *run.stages], run.scores, strict=True)
        for task, score in zip([*run.tasks, *(name + HELD_OUT for name in run.held_out)], scores, strict=True)
    ]
    return pd.DataFrame(cells, columns=COLUMNS).dropna(subset="score")


def read_score_files(paths: Sequence[Path], encoding: str) -> tuple[list[Run], list[str]]:
    """The runs of files that are to share their tables, and a line on each doubt."""
    cells = _in_one_spelling(pd.concat([_read_cells(path, encoding) for path in paths], ignore_index=True))
    name, files = paths[0].name if len(paths) == 1 else "merged CSV files", listed(map(str, paths))
    runs, problems = [], []
    for key, of_run in cells.groupby(["file", *NAMES[:4], *SETTING_COLUMNS], sort=False):
        source = "{} ({}, {}, order {}, seed {})".format(*key)
        try:
            run = _as_run(of_run, source, name, files)
        except ValueError as error:
            problems.append(f"Left out: {source}: {error}.")
            continue
        runs.append(run)
        if 0 < np.nanmax(run.scores) <= 1:
            problems.append(f"Warning: no score of {source} is above 1. They are read as points, not as fractions.")
        # In a full square of scores, only the order of the rows tells the order of training.
        if len(run.stages) > 1 and run.scores[1, len(run.tasks) - 1] >= 0 and list(run.stages) == sorted(run.stages):
            problems.append(f"Warning: the stages of {source} are in alphabetical order. Were its rows sorted?")

    for stream, stages in dict.fromkeys((run.stream, run.stages) for run in runs if len(run.stages) > 1):
        if len(orders := {run.order for run in runs if (run.stream, run.stages) == (stream, stages)}) > 1:
            problems.append(
                f"Warning: in {files}, orders {listed(sorted(orders))} of {stream} list their tasks in the same "
                "sequence. If rows were sorted, OP and BWT are wrong; if it is one order, it counts twice."
            )
    whole, kinds = [], {(run.setting, run.stream, run.order, run.stages): run for run in runs}.values()
    for run in runs:
        alike = [other for other in kinds if (other.setting, other.stream) == (run.setting, run.stream)]
        # A run that stopped early looks like a whole run of a shorter stream.
        if longer := [set(other.tasks) for other in alike if set(run.tasks) < set(other.tasks)]:
            problems.append(f"Left out: {run.source}: it lacks {listed(sorted(max(longer, key=len) - {*run.tasks}))}.")
        else:
            whole.append(_with_the_orders_sequence(run, alike) if len(run.stages) == 1 else run)
    return whole, problems


def _with_the_orders_sequence(joint: Run, alike: Sequence[Run]) -> Run:
    """Joint training may list its tasks in any sequence, and that must not pass for another version of the order."""
    for run in alike:
        if run.order == joint.order and sorted(run.stages) == sorted(joint.tasks):
            columns = [*map(joint.tasks.index, run.tasks), *range(len(run.tasks), joint.scores.shape[1])]
            return replace(joint, tasks=run.tasks, scores=joint.scores[:, columns])
    return joint


def _read_cells(path: Path, encoding: str) -> pd.DataFrame:
    wanted = f"A scores file has commas between its cells, and {','.join(COLUMNS)} in its first row."
    try:
        # If pandas knows that there is a header, it takes a row with one cell too many to have an index.
        rows = pd.read_csv(path, header=None, dtype=str, na_filter=False, skip_blank_lines=False, encoding=encoding)
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding}. Give its encoding, as in --encoding cp1252.") from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}.\n{wanted}") from error
    rows = rows.map(lambda cell: " ".join(unguarded(cell.strip()).split()))
    header = [folded(title).replace(" ", "_") for title in rows.iloc[0]]
    if faulty := [name for name in COLUMNS if name not in header] + [n for n in header if n and header.count(n) > 1]:
        raise UserError(f"{path} should have the column '{faulty[0]}' once.\n{wanted}")
    rows = rows.set_axis(header, axis="columns").iloc[1:]
    cells = pd.DataFrame({name: rows.get(name, "") for name in [*COLUMNS, *SETTING_COLUMNS]})
    cells = cells[(cells != "").any(axis="columns")]
    if cells.empty:
        raise UserError(f"{path} has a header and no scores.")

    scores = pd.to_numeric(cells["score"], errors="coerce").astype(float)
    is_faulty = ~scores.between(0, 100) & ~cells["score"].str.casefold().isin(NOT_SCORED)
    faults = {f"'{name}' is empty. Fill it in, or delete the row": cells[name] == "" for name in NAMES}
    for fault, found in (faults | {"the score is not a number from 0 to 100, such as 60.5": is_faulty}).items():
        if found.any():
            raise UserError(f"{path}, row {cells.index[found][0] + 1}: {fault}.")
    return cells.assign(score=scores, file=str(path), row=cells.index + 1)


def _in_one_spelling(cells: pd.DataFrame) -> pd.DataFrame:
    """A name typed again in another case is the same name. Each kind of name keeps its own first spelling."""
    for columns in [*([name] for name in [*NAMES[:4], *SETTING_COLUMNS]), ["after_task", "task"]]:
        first = {UNTRAINED: UNTRAINED}
        spelling = {name: first.setdefault(folded(name), name) for name in pd.unique(cells[columns].to_numpy().ravel())}
        cells[columns] = cells[columns].map(spelling.get)
    cells["task"] = cells["task"].str.replace(r"(?i) \(held out\)$", HELD_OUT, regex=True)
    for name in ("order", "seed"):  # a spreadsheet or pandas may have turned 42 into 42.0
        cells[name] = cells[name].str.replace(r"^(\d+)\.0+$", r"\1", regex=True)
    place = ["file", *NAMES, *SETTING_COLUMNS]
    cells = cells.drop_duplicates([*place, "score"])
    for cell in records(cells[cells.duplicated(place)]):
        raise UserError(f"{cell.file}, row {cell.row}: a second, different score for this task and stage. Keep one.")
    return cells


def _as_run(cells: pd.DataFrame, source: str, name: str, files: str) -> Run:
    first = cells.iloc[0]
    stages = [stage for stage in cells["after_task"].unique() if stage != UNTRAINED]
    held_out = [task for task in cells["task"].unique() if task.endswith(HELD_OUT)]
    scored = [task for task in cells["task"].unique() if task not in held_out]
    if not stages or not scored:
        raise ValueError("it has no score of a task after training")
    is_joint = len(stages) == 1 and stages[0] not in scored
    tasks = scored if is_joint else stages
    if unlearned := [task for task in scored if task not in tasks]:
        raise ValueError(f"{unlearned[0]} is scored, but is never the after_task")
    matrix = cells.pivot(index="after_task", columns="task", values="score")
    scores = matrix.reindex(index=[UNTRAINED, *stages], columns=[*tasks, *held_out]).to_numpy()
    known = ~np.isnan(scores[1:, : len(stages)])
    if np.triu(known & ~known.T, 2 if known.diagonal(1).all() else 1).any():  # that diagonal is forward transfer
        raise ValueError("its rows are not in training order")
    return Run(
        **read_label(first["method"]),
        source=source,
        stream=first["stream"],
        order=first["order"],
        seed=first["seed"],
        label=first["method"],
        tasks=tuple(tasks),
        held_out=tuple(task.removesuffix(HELD_OUT) for task in held_out),
        held_out_checksums=json.dumps({task.removesuffix(HELD_OUT): None for task in sorted(held_out)}),
        stages=tuple(stages),
        scores=scores,
        setting_name=", ".join(filter(None, [name, *first[SETTING_COLUMNS]])),
        setting=json.dumps({"file": files, **first[SETTING_COLUMNS]}),
        method_settings=json.dumps({"name": first["method"]}),
    )
