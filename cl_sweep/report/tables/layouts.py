"""Tables as papers print them: a row for each method, and a column for each stream, order or task."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Column:
    stream: str
    title: str
    measure: Measure
    order: str | None = None  # None: all of them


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
        return self._table("by_stream", "Methods by stream", columns, [*notes, SPREAD_NOTE])

    def _by_order(self, streams: dict[str, list[Row]]) -> Table:
        measure, columns = self.ranking.question.measure, []
        for stream, rows in streams.items():
            columns += [Column(stream, f"Order {order}", measure, order) for order in _orders(rows)]
            columns.append(Column(stream, "Mean", measure))
        notes = [
            "An order's cell is the mean ± sample standard deviation over its seeds. "
            "The last column has those over the orders."
        ]
        return self._table("by_order", f"{measure.upper()} by task order", columns, notes)

    def _by_task(self, name: str, stream: str, tasks: Sequence[str]) -> Table:
        columns = [*(Column(stream, task, _final_score(task)) for task in tasks), Column(stream, "OP", "op")]
        return self._table(name, "Final score by task", columns, [SPREAD_NOTE])

    def _table(self, name: str, title: str, columns: Sequence[Column], notes: list[str]) -> Table:
        streams, keys = list(dict.fromkeys(column.stream for column in columns)), self.group.tuned_keys
        header = ["Method", *keys, *(column.title for column in columns)]
        table = Table(name, title, header, [], 1 + len(keys), pd.DataFrame(), notes)
        if len(streams) > 1:
            table.spanners = [""] * table.text_columns + [column.stream for column in columns]
        else:
            table.title += f": {streams[0]}"

        blocks = [block for block in self.blocks if block.stream in streams]
        sections, records = bunch(blocks, lambda block: block.number), []
        for number, side_by_side in sorted(sections.items()):
            if len(sections) > 1:
                table.headings[len(table.rows)] = ". ".join(block.heading for block in side_by_side)
            rows_of = {block.stream: block.rows for block in side_by_side}
            cells = [self._cells(rows_of.get(column.stream, []), column) for column in columns]
            methods = bunch((row for block in side_by_side for row in block.rows), lambda row: row.label)
            for label, rows in methods.items():
                shown = [_method_cell(rows), *(_setting_cell(rows, key) for key in keys)]
                for column, of_column in zip(columns, cells, strict=True):
                    cell = of_column.get(label)
                    if cell:
                        place = {"stream": column.stream, "method": label, "column": column.title, "block": number}
                        records.append(place | vars(cell))
                        if cell.mark:
                            table.marks[len(table.rows), len(shown)] = cell.mark
                    shown.append(with_spread(cell.mean, cell.std) if cell else NO_VALUE)
                table.rows.append(shown)

        if len(sections) > 1:
            notes.append(BLOCKS_NOTE)
        if table.marks and any(advantage(row) for block in blocks for row in block.rows):
            notes.append("A method that has all tasks at once, or is told the task at test time, is not ranked.")
        return replace(table, values=pd.DataFrame(records))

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
