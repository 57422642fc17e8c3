"""Which of a file's columns are the input and the answer: those that the user names, or a shape that we know."""

import re
from collections.abc import Collection
from dataclasses import replace

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.data.delimited import column_key
from cl_sweep.data.own.shapes import PLACEHOLDER, Shape
from cl_sweep.errors import UserError

# A line for each shape: its input's columns, then its answer's. A group counts only if no shape of an earlier one
# fits. Add a new shape to the second: in the first, it could make a file ambiguous that is read today.
KNOWN_SHAPES = (
    (
        ("input", "output"),
        ("prompt", "answer"),
        ("text", "label"),
        ("sentence", "label"),
        ("question", "answer"),
        ("prompt", "completion"),
    ),
    (
        ("input", "target"),  # BIG-bench
        ("inputs", "targets"),  # FLAN, P3
        ("source", "target"),
        ("prompt", "response"),
        ("query", "response"),
        ("question", "response"),  # OpenOrca
        ("question", "answers"),  # SQuAD
        ("question", "answerkey"),  # ARC, CommonsenseQA
        ("question", "label"),  # BoolQ and COPA in SuperGLUE
        ("ctx", "label"),  # HellaSwag
        ("premise", "hypothesis", "label"),
        ("sentence1", "sentence2", "label"),
        ("question1", "question2", "label"),
        ("document", "summary"),  # XSum
        ("article", "highlights"),  # CNN/DailyMail
    ),
    (("input", "target_scores"),),  # BIG-bench's multiple choice
)
# These join a known shape's input wherever they are found.
CONTEXT_COLUMNS = ("passage", "paragraph", "context", "article", "story", "premise")
CHOICE_COLUMNS = ("choices", "options", "endings", "candidates", "answer_choices")
ONE_CHOICE = re.compile(r"(?:(?:option|choice)_?)?[a-j]|(?:option|choice)_?\d")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
# Columns that describe a row, and are no part of its question.
BOOKKEEPING = re.compile(r"(.*_)?(u?u?id|idx|index|url|split|source|category|subject)|guid|unnamed.*|")
# These do so only while their values repeat: a source may be the text to translate, and a subject an e-mail's.
MAYBE_TEXT = re.compile(r"(.*_)?(source|subject)")

ANSWER_COLUMNS = {shape[-1] for group in KNOWN_SHAPES for shape in group}
NAME_THEM = "stream.input=COLUMN and stream.output=COLUMN, or give a stream.template"


def named_columns(task: OwnTaskSettings) -> tuple[str, ...]:
    """Those that the user named: the input's, then the answer's."""
    return (*_named_inputs(task), *([column_key(task.output)] if task.output else []))


def fitting_shapes(columns: Collection[str], task: OwnTaskSettings) -> list[Shape]:
    given, output = _named_inputs(task), column_key(task.output) if task.output else None
    instruction = "instruction" if "instruction" in columns and not given and output != "instruction" else None
    chats = [name for name in CHAT_COLUMNS if name in columns and set(named_columns(task)) <= {name}]
    for group in KNOWN_SHAPES:
        pairs = dict.fromkeys((given or known[:-1], output or known[-1]) for known in group)
        shapes = [
            _with_companions(Shape(inputs, answer, instruction, task.template), columns, is_named=bool(given))
            for inputs, answer in pairs
            if answer not in inputs and all(column in columns for column in (*inputs, answer))
        ]
        if shapes:
            return shapes
        if chats:
            return [Shape((), name, system=("system",) if "system" in columns else ()) for name in chats]
    # Alpaca leaves out an empty input. But a column that we do not know may be the input under another name.
    for answer in [output] if output else ["output", "response"]:
        shape = _with_companions(Shape(("input",), answer, instruction), columns, is_named=False)
        if instruction and answer in columns and all(c in shape.columns or BOOKKEEPING.fullmatch(c) for c in columns):
            return [shape]
    return []


def choose_shape(columns: Collection[str], task: OwnTaskSettings, where: str) -> Shape:
    shapes = fitting_shapes(columns, task)
    if not shapes:
        raise UserError(f"{where} lacks a column: it has {', '.join(list(columns)[:20])}.\n{wanted_columns(task)}")
    if len(shapes) > 1:
        options = " or as ".join("/".join(shape.columns) for shape in shapes)
        raise UserError(f"{where} could be read as {options}. Choose with {NAME_THEM}.")
    return shapes[0]


def wanted_columns(task: OwnTaskSettings, is_table: bool = False) -> str:
    by_position = " Without a header, a COLUMN is its position, from 0." if is_table else ""
    if named := [f"{key} {getattr(task, key)!r}" for key in ("input", "template", "output") if getattr(task, key)]:
        return f"The task is set to read {' and '.join(named)}; name its columns with {NAME_THEM}.{by_position}"
    return f"Call the columns input and output, or text and label; or name them with {NAME_THEM}.{by_position}"


def belongs_in_a_prompt(column: str) -> bool:
    return column in ("instruction", "system", "system_prompt", "history", *CONTEXT_COLUMNS, *CHOICE_COLUMNS)


def _named_inputs(task: OwnTaskSettings) -> tuple[str, ...]:
    if task.template is None:
        return (column_key(task.input),) if task.input else ()
    names = tuple(dict.fromkeys(column_key(m[1]) for m in PLACEHOLDER.finditer(task.template) if m[1]))
    if not names:
        raise UserError(f"The template {task.template!r} names no column. Write one in braces, as in {{text}}.")
    return names


def _with_companions(shape: Shape, columns: Collection[str], is_named: bool) -> Shape:
    """An input that the user has named gets nothing added."""
    if is_named:
        in_template = shape.inputs if shape.template else ()
        return replace(shape, choices=tuple(name for name in CHOICE_COLUMNS if name in in_template)[:1])

    def found(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in columns and name not in shape.columns)

    # In a table of texts and labels, `system` or `history` is likelier to describe the text.
    is_labelled = shape.output == "label"
    one_each = found(*sorted(filter(ONE_CHOICE.fullmatch, columns))) if shape.inputs == ("question",) else ()
    return replace(
        shape,
        system=found("system_prompt", *(["system"] if shape.instruction else []))[:1],
        history=() if is_labelled else found("history"),
        context=found(*CONTEXT_COLUMNS, *(["question"] if is_labelled else [])),
        choices=found(*CHOICE_COLUMNS)[:1] or (one_each if len(one_each) > 1 and one_each[0][-1] in "a01" else ()),
    )
