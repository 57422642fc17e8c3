"""The tables of means and of comparisons. None of them knows a particular method."""

import math
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from cl_sweep.report.comparisons import Question, rank
from cl_sweep.report.grouping import TOLD_THE_TASK, Group, distinct_names, short_value
from cl_sweep.report.render import NO_VALUE, Table, count, number, with_spread
from cl_sweep.report.runs import folded, listed, means, records
from cl_sweep.report.statistics import CANNOT_TELL, MAX_PAIRS, MIN_PAIRS, POWER
from cl_sweep.store.folder import slug

SPREAD = "the standard deviation over orders, each averaged over its seeds first, or over the seeds of a single order"
SPREAD_NOTE = f"A cell is the mean ± {SPREAD}."
BLOCKS_NOTE = "The methods do not all have the same orders and seeds, so compare means only under one heading."
PUBLISHED_NOTE = "Published rows are other people's figures for Qwen3-0.6B, and were not measured here."
MAX_TASKS_WITH_SPREAD = 8  # more would not fit on a page
TOKEN_TOLERANCE = 0.05


def of_means(name: str, title: str, rows: pd.DataFrame, cells: dict[str, Any], notes: list[str]) -> Table:
    """A table with a line for each row of `means`."""
    shown = pd.DataFrame({"Stream": rows["stream"], "Method": rows["method"], **cells, "Runs": rows["runs"].map(count)})
    table = Table(name, title, rows.drop(columns=["label", "heading", "advantage"]), shown, 2, notes)
    if (rows["block"] > 1).any():
        table.headings, table.notes = list(rows["heading"]), [*notes, BLOCKS_NOTE]
    return table


def published_rows(streams: pd.Series) -> pd.DataFrame:
    with files("cl_sweep.report").joinpath("published.csv").open(encoding="utf-8") as file:
        figures = pd.read_csv(file).rename(columns={"replay_passes": "passes"})
    figures["source"] = "published: " + figures["source"]
    return pd.concat(
        figures[figures["stream"] == folded(name)].assign(stream=name, heading=f"{name}, as published")
        for name in streams.unique()
    )


def table1(group: Group, blocks: pd.DataFrame, published: bool) -> Table:
    shown = [{key: short_value(value) for key, value in own.items()} for own in blocks["tunable"]]
    tuned = pd.DataFrame(shown, columns=group.tuned_keys)
    blocks = blocks.assign(tasks_never_learned=blocks["never_learned"].map(len), source="measured").join(tuned)
    rows = means(blocks, ["op", "bwt", "learned", "passes", "tasks_never_learned"], by=["source", *group.tuned_keys])
    notes = [SPREAD_NOTE, "Learned is the mean score of a task just after training on it. Passes are for one run."]
    if published and not (theirs := published_rows(rows["stream"])).empty:
        streams = pd.concat([rows, theirs]).groupby("stream", sort=False)
        rows = pd.concat([of_stream for _, of_stream in streams], ignore_index=True)
        notes.append(PUBLISHED_NOTE)
    if (is_told := rows["advantage"] == TOLD_THE_TASK).any():
        notes.append("‡ Told the task at test time, which the other methods are not.")
    if tasks := listed(group.runs["never_learned"].explode().dropna(), most=30):
        notes.append(f"† In some runs, a task was near chance even just after training, so BWT flatters: {tasks}.")
    source = (" (" + rows["source"] + ")").replace(" (measured)", "")
    cells = {
        "Method": rows["method"] + source + is_told.map({True: "‡", False: ""}),
        **{key: rows[key].fillna(NO_VALUE) for key in group.tuned_keys},
        "OP": with_spread(rows, "op"),
        "BWT": with_spread(rows, "bwt"),
        "Learned": rows["learned"].map(number) + (rows["tasks_never_learned"] > 0).map({True: "†", False: ""}),
        "Passes": rows["passes"].map(count),
        "Orders": rows["orders"].map(count),
    }
    return of_means("table1", "Table 1: overall performance and backward transfer", rows, cells, notes)


def paper_tables(group: Group, blocks: pd.DataFrame, question: Question, tested: Sequence[Any]) -> Iterator[Table]:
    """Tables as papers print them: a row for each method, and a column for each stream, order or task."""

    def column(title: str, runs: pd.DataFrame, measure: str, unit: str = question.unit) -> pd.DataFrame:
        return runs.assign(column=title, value=runs[measure], measure=measure, unit=unit)

    def table(name: str, title: str, columns: Sequence[pd.DataFrame], shows_spread: bool = True) -> Table:
        runs = pd.concat(own.assign(place=place) for place, own in enumerate(columns) if own["value"].notna().any())
        cells = means(runs, ["value"], by=["place", "column", "measure", "unit"])
        cells["mark"] = rank(runs, cells, question.margin, tested)
        cells["text"] = with_spread(cells, "value") if shows_spread else cells["value"].map(number)
        return _side_by_side(name, title, cells, [SPREAD_NOTE, *differ_note(group)])

    streams = [runs for _, runs in blocks.groupby("stream", sort=False)]
    columns = [column(key.upper(), runs, key) for runs in streams for key in ("op", "bwt", "fwt")]
    yield table("by_stream", "Results by method", columns)

    if any(runs["order"].nunique() > 1 and runs[question.measure].notna().any() for runs in streams):
        columns = []
        for runs in streams:
            for order in sorted(runs["order"].unique(), key=lambda order: order.zfill(20)):
                columns.append(column(f"Order {order}", runs[runs["order"] == order], question.measure, unit="pair"))
            columns.append(column("Mean", runs, question.measure))
        yield table("by_order", f"{question.measure.upper()} by task order", columns)

    file_names = distinct_names([(f"by_task-{slug(stream)}", {}) for stream in blocks["stream"].unique()])
    for name, runs in zip(file_names, streams, strict=True):
        tasks, listing = runs["tasks"].iloc[0], records(runs)
        finals = {task: [run.scores[-1, run.tasks.index(task)] for run in listing] for task in tasks}
        columns = [column(task, runs.assign(final=finals[task]), "final") for task in tasks]
        columns.append(column("OP", runs, "op"))
        if len(tasks) > 1:
            yield table(name.replace(" #", "-"), "Final score by task", columns, len(tasks) <= MAX_TASKS_WITH_SPREAD)


def _side_by_side(name: str, title: str, cells: pd.DataFrame, notes: list[str]) -> Table:
    cells = cells.sort_values("block", kind="stable")
    cells["line"] = cells.groupby(["block", "label"], sort=False).ngroup()
    lines, columns = cells.groupby("line").first(), cells.groupby("place").first()
    shown, marks = (cells.pivot(index="line", columns="place", values=key) for key in ("text", "mark"))
    # Only if a method has the same share of its runs in each column can its name say so.
    names = lines["method"].where(cells.groupby("line")["method"].nunique() == 1, lines["label"])
    shown.insert(0, -1, names + (" (" + lines["advantage"] + ")").replace(" ()", ""))
    shown.columns = pd.MultiIndex.from_arrays([["", *columns["stream"]], ["Method", *columns["column"]]])
    if columns["stream"].nunique() == 1:
        shown, title = shown.droplevel(0, axis="columns"), f"{title} on {lines['stream'][0]}"
    values = cells[["stream", "label", "column", "value", "value_std", "runs", "mark", "block"]]
    values = values.rename(columns={"label": "method", "value": "mean", "value_std": "std"})
    table = Table(name, title, values, shown.fillna(NO_VALUE), 1, notes)
    table.marks = {(line, 1 + at): mark for (line, at), mark in np.ndenumerate(marks.fillna("")) if mark}
    if cells["block"].max() > 1:
        headings = cells.groupby("block")["heading"].unique().str.join(". ")
        table.headings, table.notes = list(headings[lines["block"]]), [*notes, BLOCKS_NOTE]
    return table


def differ_note(group: Group) -> list[str]:
    return [f"The methods also differ in {', '.join(group.tuned_keys)}, as Table 1 shows."] if group.tuned_keys else []


def against(tests: pd.DataFrame) -> str:
    """Such as 'OP against Replay baseline'."""
    labels = tests["against"].unique()
    name = labels[0] if len(labels) == 1 else f"{labels[0].partition(' [')[0]} with the same training settings"
    return f"{tests['measure'].iloc[0].upper()} against {name}"


def of_tests(name: str, title: str, tests: pd.DataFrame, more_notes: Sequence[str] = ()) -> Table:
    first, change = tests.iloc[0], tests["replayed_tokens_change"]
    unit = "one order with one seed, so a verdict is about these orders only" if first["unit"] == "pair" else "an order"
    notes = [
        f"Paired by order and seed. The unit of replication is {unit}. A test needs {MIN_PAIRS} units.",
        f"Both p values are Holm-corrected over this table; the intervals are not. The margin is ±{first['margin']:g}.",
        *more_notes,
    ]
    low, high = (tests[end].apply(number, sign="+") for end in ("low", "high"))
    cells = {
        **{key.title(): tests[key] for key in ("stream", "method", "verdict")},
        "Difference": tests["difference"].apply(number, sign="+"),
        "95% interval": ("[" + low + ", " + high + "]").where(tests["low"].notna(), NO_VALUE),
        "p": tests["p_holm"].map(_p_value),
        "p, equivalence": tests["p_equivalent_holm"].map(_p_value),
        "n": tests["pairs"].map(str),
    }
    if (is_open := (tests["verdict"] == CANNOT_TELL) & tests["p"].notna()).any():
        cells["Detectable"] = tests["detectable"].where(is_open).apply(number, digits=1)
        cells["More n"] = tests["more_pairs"].where(is_open).map(count).replace("inf", f"over {MAX_PAIRS:,}")
        notes.append(
            f"Detectable is the smallest true difference that these n units would show with {POWER:.0%} power, at the "
            f"corrected level of {first['level']:.2g}. More n would bring it down to the margin. Both are rough."
        )
    is_unequal = change.abs().round(12) > TOKEN_TOLERANCE
    shares = change.map(lambda share: NO_VALUE if pd.isna(share) else "more" if math.isinf(share) else f"{share:+z.1%}")
    cells["Replayed tokens"] = shares + is_unequal.map({True: " !", False: ""})
    if is_unequal.any():
        notes.append(f"! Replayed tokens differ by over {TOKEN_TOLERANCE:.0%}: the amount may explain a difference.")
    return Table(name, title, tests, pd.DataFrame(cells), 3, notes)


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else number(p, 3)


def of_variances(splits: pd.DataFrame) -> Table:
    total = splits["variance_examples"] + splits["variance_seeds"]
    share = 100 * splits["variance_examples"] / total.where(total > 1e-18)
    cells = {
        "Stream": splits["stream"],
        "Method": splits["method"],
        "Difference": splits["difference"].apply(number, sign="+"),
        "Standard error": (total**0.5).map(number),
        "Examples, %": share.apply(number, digits=0),
        "Seeds, %": (100 - share).apply(number, digits=0),
        "n": splits["pairs"].map(str),
    }
    note = "More examples would remove the one share of the variance, and only more seeds or orders the other."
    values = splits.assign(standard_error=total**0.5, examples_share=share)
    return Table("variance", f"The variance of {against(splits)}", values, pd.DataFrame(cells), 2, [note])
