"""A task's rows, with an account of the columns and the rows that were not read."""

from collections.abc import Iterator

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.console import counted
from cl_sweep.data.own.known_shapes import BOOKKEEPING, MAYBE_TEXT, belongs_in_a_prompt, choose_shape
from cl_sweep.data.own.records import TaskSource
from cl_sweep.data.own.remarks import Remarks, listing
from cl_sweep.data.own.shapes import Row, Shape
from cl_sweep.data.own.values import is_missing
from cl_sweep.errors import UserError

SAMPLED_VALUES = 1000


class TaskRows:
    def __init__(self, source: TaskSource, settings: OwnTaskSettings, remarks: Remarks) -> None:
        self.source, self.settings, self.remarks = source, settings, remarks
        self.first_shapes: dict[str, Shape] = {}  # by split
        self.read_columns: dict[str, None] = {}
        self.unread_columns: dict[str, None] = {}  # that hold something
        self.samples: dict[str, dict[str, str]] = {}  # of unread columns that may be text, by row
        self.left_out: dict[str, list[str]] = {}

    def of(self, split: str) -> Iterator[Row]:
        left_out: list[str] = []
        # Decided for each set of keys, since the objects of a JSON file need not all have the same.
        shapes: dict[tuple[str, ...], tuple[Shape, list[str]]] = {}
        for where, record in self.source.records(split):
            if (keys := tuple(record)) not in shapes:
                shapes[keys] = self._shape(split, keys, where)
            shape, others = shapes[keys]
            for column in others:
                if not (column in self.unread_columns or is_missing(record[column]) or record[column] in ("", [], {})):
                    self.unread_columns[column] = None
                if column in self.samples and len(self.samples[column]) < SAMPLED_VALUES:
                    self.samples[column][where] = str(record[column])
            row = shape.read(record, where)
            if row.references:
                yield row
            elif self.source.is_published:
                left_out.append(where)
            else:
                raise UserError(f"{where}: '{shape.output}' is empty. Fill it in, or delete the row.")
        self.left_out[split] = left_out

    def describe_columns(self) -> str:
        unread = f" (not {listing(list(self.unread_columns))})" if self.unread_columns else ""
        return "/".join(self.read_columns) + unread

    def remark_on_unread(self, answers_are_letters: bool) -> None:
        """A user who has named the input hears only of columns that seem to belong in it; with a template, of none."""
        unread = [column for column in self.unread_columns if not self._is_bookkeeping(column)]
        if self.settings.input and not answers_are_letters:
            unread = list(filter(belongs_in_a_prompt, unread))
        if unread and self.settings.template is None:
            self.remarks.warn(
                f"does not read {'the column' if len(unread) == 1 else 'the columns'} {listing(unread)}. "
                f"Name all that the model should see in {self.remarks.key('template')}="
            )
        for split, places in self.left_out.items():
            if places:
                self.remarks.note(
                    f"leaves out {counted(len(places), 'row')} of {split} with no answer, the first at {places[0]}"
                )

    def _is_bookkeeping(self, column: str) -> bool:
        values = self.samples.get(column, {}).values()
        return bool(BOOKKEEPING.fullmatch(column)) and len(set(values)) <= max(1, len(values) / 2)

    def _shape(self, split: str, columns: tuple[str, ...], where: str) -> tuple[Shape, list[str]]:
        shape = choose_shape(columns, self.settings, where)
        self.first_shapes.setdefault(split, shape)
        self.read_columns |= dict.fromkeys(column for column in shape.columns if column in columns)
        others = [column for column in columns if column and column not in shape.columns]
        for column in filter(MAYBE_TEXT.fullmatch, others):
            self.samples.setdefault(column, {})
        return shape, others
