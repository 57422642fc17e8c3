"""Which columns are the input and the answer: those that the user names, or those of a known shape."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import PERPLEXITY

# Each shape is its input's columns and then its answer's. A group counts only if no shape of an earlier one fits.
# Add a new shape to the second: in the first, it could make a file ambiguous that is read today.
KNOWN_SHAPES = (
    "input/output prompt/answer text/label sentence/label question/answer prompt/completion",
    "input/target inputs/targets source/target prompt/response query/response question/response question/answers "
    "question/answerkey question/label ctx/label premise/hypothesis/label sentence1/sentence2/label "
    "question1/question2/label document/summary article/highlights",
    "input/target_scores",
)
ANSWER_COLUMNS = {shape.rpartition("/")[2] for group in KNOWN_SHAPES for shape in group.split()}
CHAT_COLUMNS = ("messages", "conversations", "conversation")
# These join a known shape's input wherever they are found.
CONTEXT_COLUMNS = ("passage", "paragraph", "context", "article", "story", "premise")
CHOICE_COLUMNS = ("choices", "options", "endings", "candidates", "answer_choices")
ONE_CHOICE = re.compile(r"(?:(?:option|choice)_?)?[a-j]|(?:option|choice)_?\d")
# Columns that describe a row, and are no part of its question.
BOOKKEEPING = re.compile(r"(.*_)?(u?u?id|idx|index|url|split|source|category|subject)|guid|unnamed.*|")
PLACEHOLDER = re.compile(r"\{\{|\}\}|(?<!\$)\{([^{}]+)\}")
NAME_THEM = "Name the columns with stream.input=COLUMN and stream.output=COLUMN, or give a stream.template."
IF_RAW_TEXT = "For raw text, set stream.metric=perplexity, or stream.tasks.NAME.metric for one task."


@dataclass(frozen=True)
class Shape:
    """The columns that have each role."""

    inputs: tuple[str, ...]  # none for a conversation, which is all in `output`
    output: str
    instruction: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # one column with all of them, or a column for each

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.system, *self.history, *self.instruction, *self.context, *self.inputs, *self.choices, self.output


@lru_cache
def column_key(name: str) -> str:
    """Case and stray spaces make no difference to a column's name."""
    return "_".join(name.replace("\ufeff", "").strip('"').casefold().split())


def named_columns(task: OwnTaskSettings) -> tuple[str, ...]:
    """Those that the user named: the input's, then the answer's."""
    in_template = [name for name in PLACEHOLDER.findall(task.template or "") if name]
    if task.template and not in_template:
        raise UserError(f"The template {task.template!r} names no column. Write one in braces, as in {{text}}.")
    return tuple(column_key(name) for name in (*in_template, task.input, task.output) if name)


def choose_shape(columns: Collection[str], task: OwnTaskSettings, where: str, way_out: str = NAME_THEM) -> Shape:
    if not (shapes := fitting_shapes(columns, task)):
        wanted = ", ".join(named_columns(task)) or "input and output"
        way_out += f" {IF_RAW_TEXT}"
        if task.metric == PERPLEXITY:
            wanted, way_out = task.input or "text", "Name it with stream.input=COLUMN, or set stream.separator."
        raise UserError(f"{where} lacks a column: it has {list(columns)!r:.200}, and needs {wanted}.\n{way_out}")
    if len(shapes) > 1:
        raise UserError(f"{where} could be read as {' or as '.join('/'.join(s.columns) for s in shapes)}.\n{NAME_THEM}")
    return shapes[0]


def fitting_shapes(columns: Collection[str], task: OwnTaskSettings) -> list[Shape]:
    if task.metric == PERPLEXITY:
        return [Shape((), name) for name in columns if name == column_key(task.input or "text")][:1]
    named = named_columns(task)
    given, output = (named[:-1], named[-1]) if task.output else (named, None)
    instruction = ("instruction",) if "instruction" in columns and not given and output != "instruction" else ()
    chats = [name for name in CHAT_COLUMNS if name in columns and set(named) <= {name}]
    for group in KNOWN_SHAPES:
        known = (tuple(shape.split("/")) for shape in group.split())
        candidates = dict.fromkeys(Shape(given or shape[:-1], output or shape[-1], instruction) for shape in known)
        shapes = [it for it in candidates if it.output not in it.inputs and set(it.columns) <= set(columns)]
        if shapes and given:  # an input that the user has named gets nothing added
            choices = tuple(name for name in CHOICE_COLUMNS if task.template and name in given)
            return [replace(shape, choices=choices[:1]) for shape in shapes]
        if shapes:
            return [_with_companions(shape, columns) for shape in shapes]
        if chats:
            return [Shape((), name, system=("system",) if "system" in columns else ()) for name in chats]
    # Alpaca leaves out an empty input. But a column that we do not know may be the input under another name.
    for answer in [output] if output else ["output", "response"]:
        shape = _with_companions(Shape(("input",), answer, instruction), columns)
        if instruction and answer in columns and all(c in shape.columns or BOOKKEEPING.fullmatch(c) for c in columns):
            return [shape]
    return []


def _with_companions(shape: Shape, columns: Collection[str]) -> Shape:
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
