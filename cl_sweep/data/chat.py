"""A conversation as a tokenizer's chat template writes it.

The template is rendered around a stand-in for each message, which shows where the messages are, and keeps it from
reading anything into them.
"""

import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from itertools import groupby, product
from typing import Any

from cl_sweep.data.tasks import Turn
from cl_sweep.errors import UserError, first_line

FIRST_STAND_IN = 0xF0000  # of a plane that Unicode leaves empty
STAND_IN = re.compile("([\U000f0000-\U000ffffd])")
OPTIONS = {"tokenize": False, "enable_thinking": False, "date_string": "1 Jan 2025"}
# Today's date would make each day's run another. transformers passes no function to a template, so this is a macro.
DATE_CODES = ["%-d", "%-m", *(f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyY")]
FILLED_IN = "".join(f"|replace('{code}', '{date(2025, 1, 1).strftime(code)}')" for code in DATE_CODES)
FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + FILLED_IN + " }}{% endmacro %}{{ '' }}"


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "This model has no chat template. Use an instruction-tuned one, or model.chat_template=false."
            )
        self.tokenizer, self.source = tokenizer, FIXED_DATE + tokenizer.get_chat_template()
        self._pieces = cache(lambda roles: self._render([*map(_marked, range(len(roles) + 1), (*roles, "assistant"))]))
        self.gap, self.stop_token = self._end_of_turn()
        question, answer = _marked(0, "user"), _marked(1, "assistant")
        self.trims = self._render([("user", f"{question[1]}\n"), answer]) == self._render([question, answer])

    def before_the_answer(self, roles: Sequence[str]) -> list[str | int]:
        """The template's own texts, and between them the number of a turn, which stands for its text."""
        *pieces, last, _, _ = self._pieces(tuple(map(str.lower, roles)))
        # The answer would be part of a thought that never ends.
        is_thinking = last.rfind("<think>") > last.rfind("</think>")
        pieces.append(f"{last}</think>\n\n" if is_thinking else last)
        return [ord(piece) - FIRST_STAND_IN if at % 2 else piece for at, piece in enumerate(pieces)]

    def _end_of_turn(self) -> tuple[str, int]:
        """Any white space after an answer, and the token that follows. After plain text, that is left to eos."""
        after = self._pieces(("user",))[-1]
        added = {id: token for id, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}
        found = [id for id, token in added.items() if after.lstrip().startswith(token.content)]
        if not found:
            return "", self.tokenizer.eos_token_id
        stop = max(found, key=lambda id: len(added[id].content))
        return "" if added[stop].lstrip else after.removesuffix(after.lstrip()), stop

    def _render(self, turns: Sequence[Turn]) -> list[str]:
        wanted, cause = STAND_IN.findall("".join(text for _, text in turns)), "it leaves out or rewrites a message"
        for shape, has_parts in product((turns, _alternating(turns)), (False, True)):
            messages = [
                {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
                for role, text in shape
            ]
            try:
                pieces = STAND_IN.split(
                    self.tokenizer.apply_chat_template(messages, chat_template=self.source, **OPTIONS)
                )
            except Exception as error:  # a template may raise anything
                cause = cause if has_parts else first_line(error)
                continue
            found = pieces[1::2]
            if set(found) == set(wanted) and found.index(wanted[-1]) == len(found) - 1:
                return pieces
        raise UserError(
            f"The model's chat template cannot write a conversation of {', '.join(role for role, _ in turns)}: "
            f"{cause.removesuffix('.')}.\nCorrect the template or the conversation, or use model.chat_template=false."
        )


def _marked(number: int, role: str) -> Turn:
    return role, chr(FIRST_STAND_IN + number)


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that knows no system turn, or wants the speakers to take turns."""
    *before, answer = [("user" if role == "system" else role, text) for role, text in turns]
    return [
        *((role, "\n".join(text for _, text in own)) for role, own in groupby(before, lambda turn: turn[0])),
        answer,
    ]
