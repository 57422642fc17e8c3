"""How a record's values become an example."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import replace
from string import ascii_uppercase as LETTERS
from typing import Any

from cl_sweep.data.own.shapes import PLACEHOLDER, Shape, column_key
from cl_sweep.data.tasks import TextExample, Turn
from cl_sweep.errors import UserError

ROLES = dict.fromkeys(("system", "developer"), "System") | dict.fromkeys(("user", "human", "prompter"), "User")
ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "Assistant")
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
QUOTED_LIST = rf"\[\s*(?:(?:{QUOTED})\s*(?:,\s*)?)+\]"
# A list of texts, or SQuAD's mapping around one.
SAVED_ANSWERS = rf"""\A(?:{QUOTED_LIST}\Z|\{{[^}}]*?['"]text['"]:\s*(?:array\()?\[)"""

Record = dict[str, Any]


def example_of(record: Record, shape: Shape, template: str | None, where: str) -> TextExample:
    """It has no id yet, and no references if its answer is empty."""
    try:
        row = _of_columns(record, shape, template) if shape.inputs else _of_chat(record[shape.output])
        if system := "".join(_text(record[column], column, optional=True) for column in shape.system):
            turns = row.turns or (("User", _lines(row.instruction, row.input)),)
            row = replace(row, instruction=_lines(system, row.instruction), turns=(("System", system), *turns))
        if len("".join((row.instruction, row.input, *row.references)).encode()) > 1_000_000:
            raise UserError("the example is over 1 MB, which is the limit. Shorten it, or delete the row.")
    except (UserError, UnicodeError) as error:  # JSON can hold half of an escaped character
        raise UserError(f"{where}: {error}") from error
    return row


def _of_columns(record: Record, shape: Shape, template: str | None) -> TextExample:
    choices, names = _choices(record, shape)
    instruction = _text(record["instruction"], "instruction", optional=True) if shape.instruction else ""
    text, turns = _input(record, shape, template, choices, may_be_empty=bool(instruction)), []
    if shape.history and (history := _unpacked(record["history"])):
        turns = [*_turns(history), ("User", _lines(instruction, text))]
        instruction, text = "", _transcript(turns)
    references = [LETTERS[names.index(it)] if it in names else it for it in _references(record, shape.output, choices)]
    return TextExample("", text, tuple(references), instruction, turns=tuple(turns), choices=tuple(choices))


def _input(record: Record, shape: Shape, template: str | None, choices: list[str], may_be_empty: bool) -> str:
    lettered = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))

    def text_of(column: str) -> str:
        is_choices = choices and shape.choices == (column,)
        return lettered if is_choices else _prose(record.get(column), column, optional=bool(shape.instruction))

    if template:
        text = PLACEHOLDER.sub(lambda match: text_of(column_key(match[1])) if match[1] else match[0][0], template)
    else:
        text = "\n".join(f"{it}: {text_of(it)}" if len(shape.inputs) > 1 else text_of(it) for it in shape.inputs)
    # Some files hold whole prompts: the template adds this mark itself, and the context and choices may be there too.
    if not ((text := text.removesuffix("\nAnswer:")) or may_be_empty):
        raise UserError(f"'{shape.inputs[0]}' is empty. Fill it in, or delete the row.")
    for context in (_prose(record[column], column) for column in reversed(shape.context)):
        if not (text.startswith(context) or (context in text and len(context.split()) > 2)):
            text = _lines(context, text)
    if template or not (choices or shape.choices):
        return text
    listed = lettered or _prose(record[shape.choices[0]], shape.choices[0])
    marked = (rf"\b{letter}[.:)]\s*{re.escape(choice)}" for letter, choice in zip(LETTERS, choices, strict=False))
    is_there = listed in text or (choices and choices[-1] in text and all(re.search(it, text) for it in marked))
    return text if is_there else _lines(text, listed)


def _choices(record: Record, shape: Shape) -> tuple[list[str], list[str]]:
    """The choices, and any names that the file has for them. There are none in a plain text."""
    if shape.output == "target_scores":
        found = sorted(_scores(record))  # since files often have the right one first
    elif len(shape.choices) == 1:
        found = _unpacked(record[shape.choices[0]])
    else:
        found = [_text(record[column], column, optional=True) for column in shape.choices]
        while found and not found[-1]:
            found.pop()
    names: Any = []
    texts = found if isinstance(found, list) else []
    if isinstance(found, dict):  # ARC's two lists, or a choice for each name
        names, texts = (found["label"], found["text"]) if {"label", "text"} <= {*found} else (found, found.values())
    if len(texts) > len(LETTERS):
        raise UserError("there are more choices than letters. Put them into the input.")
    return [_text(text, "choices") for text in texts], [_text(name, "choices") for name in names]


def _references(record: Record, column: str, choices: list[str]) -> list[str]:
    if column == "target_scores":
        scores = {choice.strip(): score for choice, score in _scores(record).items()}
        return [LETTERS[at] for at, choice in enumerate(choices) if scores[choice] == max(scores.values())]
    answer = record[column]
    if column == "answers" and isinstance(answer, str) and re.match(SAVED_ANSWERS, answer.strip()):
        answer = _unpacked(answer)
    if isinstance(answer, dict) and "text" in answer:  # SQuAD's
        answer = answer["text"]
    if _is_chat(answer):
        answer = "\n".join(text for _, text in _turns(answer))
    return [text for item in (answer if isinstance(answer, list) else [answer]) if (text := _text(item, column))]


def _scores(record: Record) -> dict[str, float]:
    try:
        return {choice: float(score) for choice, score in _unpacked(record["target_scores"]).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError("'target_scores' should give each choice a number.") from error


def _of_chat(conversation: Any) -> TextExample:
    """The assistant's last turn is the answer, and leading system turns are the instruction."""
    turns = _turns(_unpacked(conversation))
    roles = [role for role, _ in turns]
    if "User" not in roles or "Assistant" not in roles[roles.index("User") :]:
        raise UserError("the assistant never answers the user. Delete the row.")
    first = next(at for at, role in enumerate(roles) if role != "System")
    last = max(at for at, role in enumerate(roles) if role == "Assistant")
    instruction, references = _lines(*(text for _, text in turns[:first])), tuple(filter(None, [turns[last][1]]))
    before = tuple(turns[:last]) if last > 1 else ()
    return TextExample("", _transcript(turns[first:last]), references, instruction, turns=before)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & {*item} for item in value)


def _turns(value: Any) -> list[Turn]:
    """OpenAI's role and content, ShareGPT's from and value, or Alpaca's pairs of a question and its answer."""
    if _is_chat(value):
        return list(map(_turn, value))
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        return [(role, _text(pair[at], "history")) for pair in value for at, role in enumerate(("User", "Assistant"))]
    raise UserError('a conversation or history should be a list of turns, such as {"role": "user", "content": "Hi"}.')


def _turn(item: Record) -> Turn:
    role, content = str(item.get("role") or item.get("from")).strip().lower(), item.get("content", item.get("value"))
    parts = content if isinstance(content, list) else [{"text": content}]
    is_text = all(isinstance(part, dict) and "text" in part for part in parts)
    if role not in ROLES or item.get("tool_calls") or not is_text:
        raise UserError(f"a turn of '{role}' cannot be read. Keep only text by the system, user and assistant.")
    return ROLES[role], "\n".join(_text(part["text"], "content") for part in parts)


def _transcript(turns: list[Turn]) -> str:
    """A single question needs no speaker."""
    return turns[0][1] if [role for role, _ in turns] == ["User"] else "\n".join(map(": ".join, turns))


def _prose(value: Any, column: str, optional: bool = True) -> str:
    """In an input, a list has a line for each item, and a conversation for each turn."""
    if not isinstance(value, list):
        return _text(value, column, optional)
    return _transcript(_turns(value)) if _is_chat(value) else "\n".join(_text(item, column) for item in value)


def _text(value: Any, column: str, optional: bool = False) -> str:
    if value is None or value != value:  # NaN is how pandas saves a missing value
        if optional:
            return ""
        raise UserError(f"'{column}' is missing. Fill it in, or delete the row.")
    if isinstance(value, list | dict | bytes):
        raise UserError(f"'{column}' holds a {type(value).__name__}, not text. Name another column, or flatten it.")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _unpacked(value: Any) -> Any:
    """A list or mapping that was saved into one cell, as JSON or as Python and NumPy print it."""
    if not (isinstance(value, str) and (text := value.strip()).startswith(("[", "{"))):
        return value
    with suppress(ValueError):
        return json.loads(text, parse_int=str, parse_float=str)
    with suppress(ValueError, SyntaxError, TypeError):
        if re.fullmatch(QUOTED_LIST, text):  # NumPy leaves out the commas, and Python would then join the items
            return [ast.literal_eval(item) for item in re.findall(QUOTED, text)]
        # Outside quotes, array([...], dtype=object) becomes ([...]).
        return ast.literal_eval(re.sub(rf"({QUOTED})|\barray(?=\()|,\s*dtype=[^)]*", r"\1", text))
    return value


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
