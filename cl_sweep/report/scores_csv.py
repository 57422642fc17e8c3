"""Scores as a CSV file, out and in: one row for each task after each stage, in training order."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from cl_sweep.data.delimited import column_index, open_text, read_rows
from cl_sweep.errors import UserError
from cl_sweep.report.clock_study import read_label
from cl_sweep.report.collect import bunch
from cl_sweep.report.finished import Run
from cl_sweep.report.names import folded
from cl_sweep.report.render import as_csv, unguarded

COLUMNS = ("stream", "method", "order", "seed", "after_task", "task", "score")
NOT_SCORED = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–")

SETTING_COLUMNS = ("model", "recipe", "split", "precision")
UNTRAINED = "(untrained)"  # as the after_task
HELD_OUT = " (held out)"  # after a task's name

RunKey = tuple[str, ...]  # stream, method, order, seed, and the value of each setting column
Cells = dict[tuple[str, str], float | None]  # by after_task and task


class Spellings:
    """A name typed again in another case, or with other spaces, is the same name. Each kind of name has its own."""

    def __init__(self) -> None:
        self.first: dict[tuple[str, str], str] = {}
        self.of_cell: dict[tuple[str, str], str] = {}

    def of(self, kind: str, cell: str) -> str:
        if (kind, cell) not in self.of_cell:
            name = " ".join(unguarded(cell).split())
            self.of_cell[kind, cell] = self.first.setdefault((kind, folded(name)), name)
        return self.of_cell[kind, cell]

    def of_task(self, cell: str) -> str:
        if cell.casefold().endswith(HELD_OUT):
            return self.of("task", cell[: -len(HELD_OUT)]) + HELD_OUT
        return UNTRAINED if cell.casefold() == UNTRAINED else self.of("task", cell)


def scores_as_csv(runs: Sequence[Run]) -> str:
    rows = [
        (run.stream, run.label, run.order, run.seed, stage, task, score)
        for run in runs
        for stage, task, score in _cells_of(run)
        if score is not None
    ]
    return as_csv(pd.DataFrame(rows, columns=list(COLUMNS)))


def _cells_of(run: Run) -> Iterator[tuple[str, str, float | None]]:
    untrained = run.zero_shot or [None] * len(run.tasks)
    for at, (stage, scores) in enumerate(zip([UNTRAINED, *run.stages], [untrained, *run.scores], strict=True)):
        for task, score in zip(run.tasks, scores, strict=True):
            yield stage, task, score
        for task, held_out in run.held_out_scores.items():
            yield stage, task + HELD_OUT, held_out[at]


def read_score_files(paths: Sequence[Path], encoding: str, merge: bool) -> tuple[list[Run], list[str]]:
    """A file need not say which model it is from, so it gets tables of its own unless `merge`."""
    runs: list[Run] = []
    problems: list[str] = []
    for together in [paths] if merge else [[path] for path in paths]:
        spellings, found = Spellings(), []
        for path in together:
            found += _read_runs(path, encoding, merge, spellings, problems)
        problems += _orders_that_look_alike(found, together)
        runs += _whole_runs(found, problems)
    return runs, problems


def _read_runs(path: Path, encoding: str, merge: bool, spellings: Spellings, problems: list[str]) -> list[Run]:
    found = _read_cells(path, encoding, spellings)
    if not found:
        raise UserError(f"{path} has a header and no scores.")
    runs = []
    for key, cells in found.items():
        try:
            runs.append(_as_run(path, key, cells, merge))
        except ValueError as error:
            problems.append(f"Left out: {_name(path, key)}: {error}.")
            continue
        name, stages = runs[-1].source, runs[-1].stages
        if 0 < max(score or 0 for score in cells.values()) <= 1:
            problems.append(f"Warning: no score of {name} is above 1. They are read as points, not as fractions.")
        # In a full square of scores, only the order of the rows tells the order of training.
        if len(stages) > 1 and cells.get((stages[0], stages[-1])) is not None and stages == sorted(stages):
            problems.append(f"Warning: the stages of {name} are in alphabetical order. Were its rows sorted?")
    return runs


def _orders_that_look_alike(runs: Sequence[Run], paths: Sequence[Path]) -> Iterator[str]:
    for (stream, *stages), alike in bunch(runs, lambda run: (run.stream, *run.stages)).items():
        orders = dict.fromkeys(run.order for run in alike)
        if len(stages) > 1 and len(orders) > 1:
            yield (
                f"Warning: in {', '.join(map(str, paths))}, orders {', '.join(orders)} of {stream} list their tasks in "
                "the same sequence. If rows were sorted, OP and BWT are wrong; if it is one order, it counts twice."
            )


def _whole_runs(runs: Sequence[Run], problems: list[str]) -> list[Run]:
    """A run that stopped early looks like a whole run of a shorter stream."""
    task_sets = {(run.stream, frozenset(run.tasks)) for run in runs}
    whole = []
    for run in runs:
        if longer := [tasks for stream, tasks in task_sets if stream == run.stream and set(run.tasks) < tasks]:
            problems.append(
                f"Left out: {run.source}: it lacks {', '.join(sorted(max(longer, key=len) - set(run.tasks)))}."
            )
        else:
            whole.append(run)
    return whole


def _read_cells(path: Path, encoding: str, spellings: Spellings) -> dict[RunKey, Cells]:
    found: dict[RunKey, Cells] = defaultdict(dict)
    wanted = f"A scores file has the columns {', '.join(COLUMNS)}."
    places: list[int] = []
    with open_text(path, encoding, "--encoding ") as file:
        for line, header, row in read_rows(file, path, lambda header: set(COLUMNS) <= set(header), wanted):
            places = places or [column_index(header, name, path) for name in COLUMNS]
            where = f"{path}, row {line}"
            *names, text = (row[place].strip() if place < len(row) else "" for place in places)
            if not all(names):
                raise UserError(f"{where}: '{COLUMNS[names.index('')]}' is empty. Fill it in, or delete the row.")
            stream, method, order, seed = map(spellings.of, COLUMNS, names[:4])
            stage, task = map(spellings.of_task, names[4:])
            # A spreadsheet or pandas may have turned 42 into 42.0.
            key = (stream, method, *(re.sub(r"^(\d+)[.,]0+$", r"\1", number) for number in (order, seed)))
            by_name = dict(zip(header, row, strict=False))
            key += tuple(spellings.of(name, by_name.get(name, "")) for name in SETTING_COLUMNS)
            score = _score(text, where)
            if found[key].setdefault((stage, task), score) != score:
                raise UserError(f"{where}: a second, different score for {task} after {stage} in this run. Keep one.")
    return found


def _score(text: str, where: str) -> float | None:
    if text.casefold() in NOT_SCORED:
        return None
    try:
        # No score reaches 1,000, so a comma can only be a decimal one.
        score = float(text.removesuffix("%").replace(",", "."))
    except ValueError:
        score = math.nan
    if not 0 <= score <= 100:
        raise UserError(f"{where}: the score '{text}' is not a number from 0 to 100.")
    return score


def _as_run(path: Path, key: RunKey, cells: Cells, merge: bool) -> Run:
    stages = list(dict.fromkeys(stage for stage, _ in cells if stage != UNTRAINED))
    scored = list(dict.fromkeys(task for _, task in cells if not task.endswith(HELD_OUT)))
    held_out = dict.fromkeys(task for _, task in cells if task.endswith(HELD_OUT))
    if not stages or not scored:
        raise ValueError("it has no score of a task after training")
    is_joint = len(stages) == 1 and stages[0] not in scored
    tasks = scored if is_joint else stages
    if unlearned := [task for task in scored if task not in tasks]:
        raise ValueError(f"{unlearned[0]} is scored, but is never the after_task")
    scores = [[cells.get((stage, task)) for task in tasks] for stage in stages]
    for k in range(0 if is_joint else len(stages)):
        for i in range(k + 1, len(tasks)):
            if scores[k][i] is not None and scores[i][k] is None:
                raise ValueError(f"its rows are not in training order ({tasks[i]} seems to come before {stages[k]})")
    for at, task in enumerate(tasks):
        for stage in {min(at, len(stages) - 1), len(stages) - 1}:
            if scores[stage][at] is None:
                raise ValueError(f"{task} has no score after {stages[stage]}")
    stream, method, order, seed, *setting = key
    name, schedule = read_label(method)
    untrained = [cells.get((UNTRAINED, task)) for task in tasks]
    return Run(
        source=_name(path, key),
        stream=stream,
        order=order,
        seed=seed,
        method=name,
        label=method,
        tasks=tasks,
        stages=stages,
        scores=scores,
        setting={"file": None if merge else str(path), "columns": dict(zip(SETTING_COLUMNS, setting, strict=True))},
        setting_name=", ".join(filter(None, ["merged CSV files" if merge else path.name, *setting])),
        schedule=schedule,
        zero_shot=untrained if any(score is not None for score in untrained) else None,
        held_out_scores={
            task.removesuffix(HELD_OUT): [cells.get((stage, task)) for stage in (UNTRAINED, *stages)]
            for task in held_out
        },
    )


def _name(path: Path, key: RunKey) -> str:
    return "{} ({}, {}, order {}, seed {})".format(path, *key)
