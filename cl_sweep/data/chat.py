"""What a tokenizer's chat template puts around a message. It is rendered around a stand-in for the text, so that only
the template's own special tokens are read as such."""

from typing import Any

from cl_sweep.errors import UserError

STAND_IN = "\ue000"


def around_the_question(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    before, _, after = _render(tokenizer, [{"role": "user", "content": STAND_IN}], True).partition(STAND_IN)
    opening, closing = tokenizer([before, after], add_special_tokens=False)["input_ids"]
    return tuple(opening), tuple(closing)


def end_of_turn(tokenizer: Any) -> int:
    """The token that follows the assistant's answer. A template that ends it with plain text leaves that to eos."""
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": STAND_IN}]
    after = _render(tokenizer, turns, False).partition(STAND_IN)[2].lstrip()
    added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    found = [text for text in added if after.startswith(text)]
    return added[max(found, key=len)] if found else tokenizer.eos_token_id


def _render(tokenizer: Any, turns: list[dict[str, str]], add_generation_prompt: bool) -> str:
    if not tokenizer.chat_template:
        raise UserError("This model has no chat template. Use an instruction-tuned one, or model.chat_template=false.")
    return tokenizer.apply_chat_template(
        turns,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        enable_thinking=False,
        date_string="1 Jan 2025",  # some templates would put in today's
    )
