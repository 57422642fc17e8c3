"""Which columns are the input and the answer, and how a record becomes an example."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.data.delimited import column_key
from cl_sweep.data.templates import ANSWER_MARK
from cl_sweep.errors import UserError

MAX_EXAMPLE_BYTES = 1_000_000
KNOWN_SHAPES = (
    ("input", "output"),
    ("prompt", "answer"),
    ("text", "label"),
    ("sentence", "label"),
    ("question", "answer"),
    ("prompt", "completion"),
)
PLACEHOLDER = re.compile(r"\{\{|\}\}|(?<!\$)\{([^{}]+)\}")
NAME_THEM = "stream.input=COLUMN and stream.output=COLUMN, or give a stream.template"


@dataclass(frozen=True)
class Shape:
    inputs: tuple[str, ...]
    output: str
    instruction: str | None = None
    template: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (*([self.instruction] if self.instruction else []), *self.inputs, self.output)

    def read(self, record: Mapping[str, Any], where: str) -> tuple[str, str, tuple[str, ...]]:
        """The row's own instruction, its input and its references."""
        if self.template is None:
            text = _text(record, self.inputs[0], where, required=self.instruction is None)
        else:
            text = PLACEHOLDER.sub(lambda m: _text(record, column_key(m[1]), where) if m[1] else m[0][0], self.template)
        # Some files hold whole prompts; the template adds this mark itself.
        text = text.removesuffix(ANSWER_MARK)
        instruction = _text(record, self.instruction, where, required=False) if self.instruction else ""
        if not (text or instruction):
            raise UserError(f"{where}: '{self.inputs[0]}' is empty. Fill it in, or delete the row.")

        answer = record.get(self.output)
        if isinstance(answer, list):
            references = tuple(filter(None, (_text({self.output: item}, self.output, where) for item in answer)))
        else:
            answer = _text(record, self.output, where)
            references = (answer,) if answer else ()
        size = len(instruction) + len(text) + sum(map(len, references))
        if 4 * size > MAX_EXAMPLE_BYTES and len("".join((instruction, text, *references)).encode()) > MAX_EXAMPLE_BYTES:
            raise UserError(f"{where}: the example is over 1 MB, which is the limit. Shorten it, or delete the row.")
        return instruction, text, references


def fitting_shapes(columns: Collection[str], task: OwnTaskSettings) -> list[Shape]:
    if task.template is not None:
        given = tuple(dict.fromkeys(column_key(m[1]) for m in PLACEHOLDER.finditer(task.template) if m[1]))
        if not given:
            raise UserError(f"The template {task.template!r} names no column. Write one in braces, as in {{text}}.")
    else:
        given = (column_key(task.input),) if task.input else ()
    output = column_key(task.output) if task.output else None
    pairs = dict.fromkeys(
        (given or (known_input,), output or known_output) for known_input, known_output in KNOWN_SHAPES
    )
    instruction = "instruction" if "instruction" in columns and not given and output != "instruction" else None
    shapes = [
        Shape(inputs, answer, instruction, task.template)
        for inputs, answer in pairs
        if answer not in inputs and all(column in columns for column in (*inputs, answer))
    ]
    if not shapes and instruction and set(columns) - {"id", ""} == {instruction, output or "output"}:
        return [Shape(("input",), output or "output", instruction)]  # Alpaca leaves out an empty input
    return shapes


def choose_shape(columns: Collection[str], task: OwnTaskSettings, where: str) -> Shape:
    shapes = fitting_shapes(columns, task)
    if not shapes:
        raise UserError(f"{where} lacks a column: it has {', '.join(list(columns)[:20])}.\n{wanted_columns(task)}")
    if len(shapes) > 1:
        options = " or as ".join("/".join(shape.columns) for shape in shapes)
        raise UserError(f"{where} could be read as {options}. Choose with {NAME_THEM}.")
    return shapes[0]


def wanted_columns(task: OwnTaskSettings) -> str:
    if named := [f"{key} {getattr(task, key)!r}" for key in ("input", "template", "output") if getattr(task, key)]:
        return f"The task is set to read {' and '.join(named)}; name its columns with {NAME_THEM}."
    return f"Call the columns input and output, prompt and answer, or text and label; or name them with {NAME_THEM}."


def _text(record: Mapping[str, Any], column: str, where: str, required: bool = True) -> str:
    value = record.get(column)
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise UserError(f"{where}: '{column}' holds half of an escaped character (a lone surrogate). Remove it.")
        return value.strip()
    if value is None or value != value:  # NaN is how pandas saves a missing value
        if required:
            raise UserError(f"{where}: '{column}' is missing. Fill it in, or delete the row.")
        return ""
    if isinstance(value, list | dict | bytes):
        raise UserError(
            f"{where}: '{column}' holds a {type(value).__name__}, not text. Name another column, or flatten it."
        )
    return str(value).lower() if isinstance(value, bool) else str(value)
