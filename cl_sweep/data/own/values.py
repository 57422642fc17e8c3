"""One value of a record as text: a plain one, a list, a question's choices, or a conversation."""

import ast
import json
import re
from contextlib import suppress
from itertools import cycle
from string import ascii_uppercase
from typing import Any

from cl_sweep.data.tasks import Turn
from cl_sweep.errors import UserError

LETTERS = ascii_uppercase
ROLES = {
    **dict.fromkeys(("system", "developer"), "System"),
    **dict.fromkeys(("user", "human", "prompter"), "User"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "Assistant"),
}
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{QUOTED})\s*(?:,\s*)?)+\]")
# A list of texts, or SQuAD's mapping around one.
SAVED_ANSWERS = re.compile(rf"""\A(?:{QUOTED_LIST.pattern}\Z|\{{[^}}]*?['"]text['"]:\s*(?:array\()?\[)""")


def is_missing(value: Any) -> bool:
    return value is None or value != value  # NaN is how pandas saves a missing value


def as_text(value: Any, column: str, where: str, required: bool = True) -> str:
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise UserError(f"{where}: '{column}' holds half of an escaped character (a lone surrogate). Remove it.")
        return value.strip()
    if is_missing(value):
        if required:
            raise UserError(f"{where}: '{column}' is missing. Fill it in, or delete the row.")
        return ""
    if isinstance(value, list | dict | bytes):
        raise UserError(
            f"{where}: '{column}' holds a {type(value).__name__}, not text. Name another column, or flatten it."
        )
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_prose(value: Any, column: str, where: str, required: bool = True) -> str:
    """As part of an input, where a list has a line for each item, and a conversation for each turn."""
    if not isinstance(value, list):
        return as_text(value, column, where, required)
    if is_chat(value):
        return transcript(turns_of(value, column, where))
    return "\n".join(as_text(item, column, where) for item in value)


def unpacked(value: Any) -> Any:
    """A list or mapping that was saved into one cell, as JSON or as Python and NumPy print it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    text = value.strip()
    with suppress(ValueError):
        return json.loads(text, parse_int=str, parse_float=str)
    with suppress(ValueError, SyntaxError, TypeError):
        if QUOTED_LIST.fullmatch(text):  # NumPy leaves out the commas, and Python would then join the items
            return [ast.literal_eval(item) for item in re.findall(QUOTED, text)]
        return ast.literal_eval(_ArraysAsLists().visit(ast.parse(text, mode="eval")))
    return value


class _ArraysAsLists(ast.NodeTransformer):
    """Within a mapping, NumPy prints array([...], dtype=object)."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self.visit(node.args[0]) if getattr(node.func, "id", "") == "array" and node.args else node


def choices_of(value: Any, column: str, where: str) -> tuple[list[str], list[str]]:
    """The choices, and the names that the file has for them, if any. There are none in a plain text."""
    value = unpacked(value)
    if isinstance(value, dict):  # ARC's two lists, or a choice for each name
        names, texts = (value["label"], value["text"]) if _is_labelled(value) else (value.keys(), value.values())
    elif isinstance(value, list) and all(map(_is_labelled, value)):
        names, texts = [item["label"] for item in value], [item["text"] for item in value]
    else:
        names, texts = [], value if isinstance(value, list) else []
    if len(texts) > len(LETTERS):
        raise UserError(f"{where}: '{column}' has more choices than there are letters. Put them into the input.")
    return [as_text(text, column, where) for text in texts], [as_text(name, column, where) for name in names]


def _is_labelled(value: Any) -> bool:
    return isinstance(value, dict) and {"label", "text"} <= value.keys()


def lettered(choices: list[str]) -> str:
    return "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_turn, value[:1]))


def turns_of(value: Any, column: str, where: str) -> list[Turn]:
    """OpenAI's role and content, ShareGPT's from and value, or Alpaca's pairs of a question and its answer."""
    if isinstance(value, list) and all(map(_is_turn, value)):
        return [_turn(item, column, where) for item in value]
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        texts = (as_text(text, column, where) for pair in value for text in pair)
        return list(zip(cycle(("User", "Assistant")), texts, strict=False))
    raise UserError(f"""{where}: '{column}' should be a list of turns, such as {{"role": "user", "content": "Hi"}}.""")


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _turn(item: dict[str, Any], column: str, where: str) -> Turn:
    role, content = str(item.get("role") or item.get("from")).strip().lower(), item.get("content", item.get("value"))
    parts = content if isinstance(content, list) else [{"text": content}]
    if role not in ROLES or item.get("tool_calls") or not all(isinstance(p, dict) and "text" in p for p in parts):
        raise UserError(
            f"{where}: a turn of '{role}' in '{column}' cannot be read. "
            "Keep only text, from the system, the user and the assistant."
        )
    return ROLES[role], "\n".join(as_text(part["text"], column, where) for part in parts)


def transcript(turns: list[Turn]) -> str:
    """A single question needs no speaker."""
    if [role for role, _ in turns] == ["User"]:
        return turns[0][1]
    return "\n".join(f"{role}: {text}" for role, text in turns)
