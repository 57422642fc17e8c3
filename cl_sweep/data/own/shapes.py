"""Which columns are the input and the answer, and how a record becomes an example."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cl_sweep.config.stream import OwnTaskSettings
from cl_sweep.data.delimited import column_key
from cl_sweep.data.own.values import (
    LETTERS,
    Turn,
    as_prose,
    as_text,
    choices_of,
    is_chat,
    lettered,
    transcript,
    turns_of,
    unpacked,
)
from cl_sweep.data.templates import ANSWER_MARK
from cl_sweep.errors import UserError

# A line for each shape: its input's columns, then its answer's. A group counts only if no shape of an earlier one
# fits, so a new shape goes into a later group than the first, where it could make a file ambiguous that is read today.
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

ANSWER_COLUMNS = {shape[-1] for group in KNOWN_SHAPES for shape in group}
MAX_EXAMPLE_BYTES = 1_000_000
PLACEHOLDER = re.compile(r"\{\{|\}\}|(?<!\$)\{([^{}]+)\}")
NAME_THEM = "stream.input=COLUMN and stream.output=COLUMN, or give a stream.template"

Record = Mapping[str, Any]


class Row(NamedTuple):
    where: str
    instruction: str  # its own
    input: str
    references: tuple[str, ...]
    choices: tuple[str, ...] = ()  # those that the input lists by letter
    has_turns_left: bool = False  # after the answer, in a conversation


@dataclass(frozen=True)
class Shape:
    inputs: tuple[str, ...]  # none for a conversation, which is all in `output`
    output: str
    instruction: str | None = None
    template: str | None = None
    system: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # one column with all of them, or a column for each

    @property
    def columns(self) -> tuple[str, ...]:
        before = (*self.system, *self.history, *filter(None, [self.instruction]), *self.context)
        return tuple(dict.fromkeys((*before, *self.inputs, *self.choices, self.output)))

    def read(self, record: Record, where: str) -> Row:
        row = self._read_columns(record, where) if self.inputs else self._read_chat(record, where)
        if self.system:
            row = row._replace(instruction=_lines(_optional(record, self.system[0], where), row.instruction))
        size = len(row.instruction) + len(row.input) + sum(map(len, row.references))
        if 4 * size > MAX_EXAMPLE_BYTES:
            size = len("".join((row.instruction, row.input, *row.references)).encode())
        if size > MAX_EXAMPLE_BYTES:
            raise UserError(f"{where}: the example is over 1 MB, which is the limit. Shorten it, or delete the row.")
        return row

    def _read_columns(self, record: Record, where: str) -> Row:
        instruction = _optional(record, self.instruction, where) if self.instruction else ""
        choices, names = self._choices(record, where)
        # Some files hold whole prompts; the template adds this mark itself.
        text = self._input(record, where, choices).removesuffix(ANSWER_MARK)
        if not (text or instruction):
            raise UserError(f"{where}: '{self.inputs[0]}' is empty. Fill it in, or delete the row.")

        for column in reversed(self.context):
            if (context := as_prose(record[column], column, where, required=False)) not in text:
                text = _lines(context, text)
        if self.template is None and (choices or self.choices):
            listed = lettered(choices) or _lines(*(_optional(record, column, where) for column in self.choices))
            if not (listed in text or _lists_by_letter(text, choices)):
                text = _lines(text, listed)
        if self.history and (earlier := _earlier_turns(record[self.history[0]], where)):
            instruction, text = "", transcript([*earlier, ("User", _lines(instruction, text))])

        references = self._references(record, where, choices)
        if names:
            references = tuple(LETTERS[names.index(name)] if name in names else name for name in references)
        return Row(where, instruction, text, references, tuple(choices))

    def _input(self, record: Record, where: str, choices: list[str]) -> str:
        def text_of(column: str) -> str:
            if choices and self.choices == (column,):
                return lettered(choices)
            return as_prose(record.get(column), column, where, required=self.instruction is None)

        if self.template is not None:
            return PLACEHOLDER.sub(lambda m: text_of(column_key(m[1])) if m[1] else m[0][0], self.template)
        if len(self.inputs) == 1:
            return text_of(self.inputs[0])
        return "\n".join(f"{column}: {text_of(column)}" for column in self.inputs)

    def _choices(self, record: Record, where: str) -> tuple[list[str], list[str]]:
        if self.output == "target_scores":
            # Sorted, since files often have the right one first.
            return choices_of(sorted(_scores(record, where)), self.output, where)
        if len(self.choices) == 1:
            return choices_of(record[self.choices[0]], self.choices[0], where)
        choices = [_optional(record, column, where) for column in self.choices]
        while choices and not choices[-1]:
            choices.pop()
        return choices, []

    def _references(self, record: Record, where: str, choices: list[str]) -> tuple[str, ...]:
        answer = record.get(self.output)
        if self.output == "target_scores":
            scores = {choice.strip(): score for choice, score in _scores(record, where).items()}
            return tuple(LETTERS[at] for at, choice in enumerate(choices) if scores[choice] == max(scores.values()))
        if isinstance(answer, dict) and "text" in answer:  # SQuAD's
            answer = answer["text"]
        if is_chat(answer):
            answer = "\n".join(text for _, text in turns_of(answer, self.output, where))
        items = answer if isinstance(answer, list) else [answer]
        return tuple(filter(None, [as_text(item, self.output, where) for item in items]))

    def _read_chat(self, record: Record, where: str) -> Row:
        turns = turns_of(unpacked(record[self.output]), self.output, where)
        roles = [role for role, _ in turns]
        if "User" not in roles or "Assistant" not in roles[roles.index("User") :]:
            raise UserError(f"{where}: in '{self.output}', the assistant never answers the user. Delete the row.")
        first = next(at for at, role in enumerate(roles) if role != "System")
        last = max(at for at, role in enumerate(roles) if role == "Assistant")
        instruction, answer = _lines(*(text for _, text in turns[:first])), turns[last][1]
        references = (answer,) if answer else ()
        return Row(where, instruction, transcript(turns[first:last]), references, (), last + 1 < len(turns))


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


def _scores(record: Record, where: str) -> dict[str, float]:
    try:
        return {choice: float(score) for choice, score in unpacked(record["target_scores"]).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{where}: 'target_scores' should give each choice a number.") from error


def _earlier_turns(history: Any, where: str) -> list[Turn]:
    history = unpacked(history)
    if isinstance(history, list):
        return turns_of(history, "history", where)
    text = as_text(history, "history", where, required=False)
    return [("History", text)] if text else []


def _lists_by_letter(text: str, choices: list[str]) -> bool:
    marked = (rf"\b{letter}[.:)]\s*{re.escape(choice)}" for letter, choice in zip(LETTERS, choices, strict=False))
    return bool(choices) and choices[-1] in text and all(re.search(pattern, text) for pattern in marked)


def _optional(record: Record, column: str, where: str) -> str:
    return as_text(record.get(column), column, where, required=False)


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
