"""Tables as papers print them: a row for each method, and a column for each stream, order or task."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cl_sweep.report.collect import bunch
from cl_sweep.report.finished import Run
from cl_sweep.report.groups import Group
from cl_sweep.report.names import distinct_names
from cl_sweep.report.ranking import Ranking, advantage
from cl_sweep.report.rows import BLOCKS_NOTE, SPREAD_NOTE, Block, Measure, Row
from cl_sweep.report.table import NO_VALUE, Mark, Table, with_spread
from cl_sweep.report.tables.summaries import tuned_values
from cl_sweep.store.folder import slug

MAX_TASKS_WITH_SPREAD = 8  # more would not fit on a page


@dataclass(frozen=True)
class Column:
    stream: str
    title: str
    measure: Measure
    order: str | None = None  # None: all of them
    shows_spread: bool = True


@dataclass(frozen=True)
class Cell:
    mean: float
    std: float
    runs: int
    mark: Mark | None


@dataclass
class Layouts:
    group: Group
    blocks: Sequence[Block]
    ranking: Ranking

    def tables(self) -> list[Table]:
        streams = bunch(self.group.rows, lambda row: row.stream)
        found = [self._by_stream(streams)]
        if any(len(_orders(rows)) > 1 for rows in streams.values()):
            found.append(self._by_order(streams))
        names = distinct_names([(slug(stream), {}) for stream in streams])
        for name, (stream, rows) in zip(names, streams.items(), strict=True):
            if len(rows[0].first.tasks) > 1:
                found.append(self._by_task(f"by_task-{name.replace(' #', '-')}", stream, rows[0].first.tasks))
        return found

    def _by_stream(self, streams: dict[str, list[Row]]) -> Table:
        columns = [
            Column(stream, measure.upper(), measure)
            for stream, rows in streams.items()
            for measure in ("op", "bwt", "fwt")
            if not all(math.isnan(row.mean(measure)) for row in rows)
        ]
        notes = ["OP is the mean score over all tasks at the end, and BWT their mean change since they were learned."]
        if any(column.measure == "fwt" for column in columns):
            notes.append("FWT is zero-shot forward transfer.")
        return self._table("by_stream", "Results by method", columns, [*notes, SPREAD_NOTE])

    def _by_order(self, streams: dict[str, list[Row]]) -> Table:
        measure, columns = self.ranking.question.measure, []
        for stream, rows in streams.items():
            columns += [Column(stream, f"Order {order}", measure, order) for order in _orders(rows)]
            columns.append(Column(stream, "Mean", measure))
        notes = [
            "An order's cell is the mean ± sample standard deviation over its seeds. "
            "Mean has those over the orders, or over the seeds of a single order."
        ]
        return self._table("by_order", f"{measure.upper()} by task order", columns, notes)

    def _by_task(self, name: str, stream: str, tasks: Sequence[str]) -> Table:
        fits = len(tasks) <= MAX_TASKS_WITH_SPREAD
        columns = [Column(stream, task, _final_score(task), shows_spread=fits) for task in tasks]
        notes = [SPREAD_NOTE] if fits else [SPREAD_NOTE, "The CSV file has each task's standard deviation."]
        return self._table(name, "Final score by task", [*columns, Column(stream, "OP", "op")], notes)

    def _table(self, name: str, title: str, columns: Sequence[Column], notes: list[str]) -> Table:
        streams, keys = list(dict.fromkeys(column.stream for column in columns)), self.group.tuned_keys
        header = ["Method", *keys, *(column.title for column in columns)]
        table = Table(name, title, header, [], 1 + len(keys), pd.DataFrame(), notes)
        if len(streams) > 1:
            table.spanners = [""] * table.text_columns + [column.stream for column in columns]
        else:
            table.title += f" on {streams[0]}"

        blocks = [block for block in self.blocks if block.stream in streams]
        parts, records = bunch(blocks, lambda block: block.number), []
        for _, side_by_side in sorted(parts.items()):
            if len(parts) > 1:
                table.headings[len(table.rows)] = ". ".join(block.heading for block in side_by_side)
            records += self._add_rows(table, side_by_side, columns)
        table.values = pd.DataFrame(records)

        if len(parts) > 1:
            notes.append(BLOCKS_NOTE)
        if table.marks and any(advantage(row) for block in blocks for row in block.rows):
            notes.append("A method that has all tasks at once, or is told the task at test time, is not ranked.")
        return table

    def _add_rows(self, table: Table, blocks: Sequence[Block], columns: Sequence[Column]) -> list[dict[str, Any]]:
        """`blocks` has at most one for each stream. Returns a record of each cell, for the CSV file."""
        rows_of = {block.stream: block.rows for block in blocks}
        cells = [self._cells(rows_of.get(column.stream, []), column) for column in columns]
        records = []
        for label, rows in bunch((row for block in blocks for row in block.rows), lambda row: row.label).items():
            shown = [_method_cell(rows), *(_setting_cell(rows, key) for key in self.group.tuned_keys)]
            for column, of_column in zip(columns, cells, strict=True):
                if not (cell := of_column.get(label)):
                    shown.append(NO_VALUE)
                    continue
                if cell.mark:
                    table.marks[len(table.rows), len(shown)] = cell.mark
                shown.append(with_spread(cell.mean, cell.std if column.shows_spread else None))
                place = {"stream": column.stream, "method": label, "column": column.title}
                records.append(place | vars(cell) | {"block": blocks[0].number})
            table.rows.append(shown)
        return records

    def _cells(self, rows: Sequence[Row], column: Column) -> dict[str, Cell]:
        """By label."""
        unit = None
        if column.order:
            rows = [Row(row.orders[column.order], row.all_runs) for row in rows if column.order in row.orders]
            unit = "pair"  # within an order, only seeds replicate
        measure = column.measure
        marks = self.ranking.marks(rows, measure, unit)
        return {row.label: Cell(row.mean(measure), row.spread(measure), len(row.runs), marks.get(row)) for row in rows}


def _orders(rows: Sequence[Row]) -> list[str]:
    return sorted({order for row in rows for order in row.orders}, key=lambda order: order.zfill(20))


def _final_score(task: str) -> Callable[[Run], float | None]:
    return lambda run: run.scores[-1][run.tasks.index(task)]


def _method_cell(rows: Sequence[Row]) -> str:
    """`rows` are one method's, on each stream."""
    name = rows[0].name if len({row.name for row in rows}) == 1 else rows[0].label
    return f"{name} ({reason})" if (reason := advantage(rows[0])) else name


def _setting_cell(rows: Sequence[Row], key: str) -> str:
    values = {row.stream: tuned_values(row, [key]).get(key, NO_VALUE) for row in rows}
    if len(set(values.values())) == 1:
        return values[rows[0].stream]
    return ", ".join(f"{value} on {stream}" for stream, value in values.items())
