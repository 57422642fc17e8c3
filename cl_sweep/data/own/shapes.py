"""How a record's columns become an example."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cl_sweep.data.delimited import column_key
from cl_sweep.data.own.values import (
    LETTERS,
    SAVED_ANSWERS,
    as_prose,
    as_text,
    choices_of,
    is_chat,
    lettered,
    transcript,
    turns_of,
    unpacked,
)
from cl_sweep.data.tasks import Turn
from cl_sweep.data.templates import ANSWER_MARK
from cl_sweep.errors import UserError

MAX_EXAMPLE_BYTES = 1_000_000
PLACEHOLDER = re.compile(r"\{\{|\}\}|(?<!\$)\{([^{}]+)\}")

Record = Mapping[str, Any]


class Row(NamedTuple):
    where: str
    instruction: str  # its own
    input: str
    references: tuple[str, ...]
    choices: tuple[str, ...] = ()  # those that the input lists by letter
    has_turns_left: bool = False  # after the answer, in a conversation
    turns: tuple[Turn, ...] = ()  # before the answer, unless that is one question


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
        if self.system and (system := _optional(record, self.system[0], where)):
            turns = row.turns or (("User", _lines(row.instruction, row.input)),)
            row = row._replace(instruction=_lines(system, row.instruction), turns=(("System", system), *turns))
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
            context = as_prose(record[column], column, where, required=False)
            # A file of whole prompts may keep their parts too. A word or two can be in the text by chance.
            if not (text.startswith(context) or (context in text and len(context.split()) > 2)):
                text = _lines(context, text)
        if self.template is None and (choices or self.choices):
            listed = lettered(choices) or as_prose(record[self.choices[0]], self.choices[0], where, required=False)
            if not (listed in text or _lists_by_letter(text, choices)):
                text = _lines(text, listed)
        turns: tuple[Turn, ...] = ()
        if self.history and (earlier := _earlier_turns(record[self.history[0]], where)):
            turns = (*earlier, ("User", _lines(instruction, text)))
            instruction, text, turns = "", transcript(list(turns)), () if earlier[0][0] == "History" else turns

        references = self._references(record, where, choices)
        if names:
            references = tuple(LETTERS[names.index(name)] if name in names else name for name in references)
        return Row(where, instruction, text, references, tuple(choices), turns=turns)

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
        if self.output == "answers" and isinstance(answer, str) and SAVED_ANSWERS.match(answer.strip()):
            answer = unpacked(answer)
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
        before = tuple(turns[:last]) if last > 1 else ()
        return Row(where, instruction, transcript(turns[first:last]), references, (), last + 1 < len(turns), before)


def _scores(record: Record, where: str) -> dict[str, float]:
    try:
        return {choice: float(score) for choice, score in unpacked(record["target_scores"]).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{where}: 'target_scores' should give each choice a number.") from error


def _earlier_turns(history: Any, where: str) -> list[Turn]:
    history = unpacked(history)
    if isinstance(history, list) and not all(isinstance(item, str) for item in history):
        return turns_of(history, "history", where)
    text = as_prose(history, "history", where, required=False)
    return [("History", text)] if text else []


def _lists_by_letter(text: str, choices: list[str]) -> bool:
    marked = (rf"\b{letter}[.:)]\s*{re.escape(choice)}" for letter, choice in zip(LETTERS, choices, strict=False))
    return bool(choices) and choices[-1] in text and all(re.search(pattern, text) for pattern in marked)


def _optional(record: Record, column: str, where: str) -> str:
    return as_text(record.get(column), column, where, required=False)


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
