"""A row's prompt as one text, in its task's template and any chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cl_sweep.data.chat import ChatTemplate
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.data.templates import frame_of
from cl_sweep.errors import UserError

OWN_INSTRUCTION = "\ufdd0"  # marks its place in a template; Unicode keeps this code point out of texts

Span = tuple[int, int]


@dataclass(frozen=True)
class Prompt:
    text: str
    space: str = ""  # before the answer, whose first token it joins
    own: Sequence[Span] = ()  # the row's own texts, which may be cut
    shared: int = 0  # the characters before its input
    markup: Sequence[Span] = ()  # a chat template's texts; only there is a special token one


def prompt_of(task: TextTask, example: TextExample, chat: ChatTemplate | None) -> Prompt:
    if not chat:
        return _filled(task.template, task, example)
    # A chat template has its own mark before the answer.
    template = "bare" if task.template == "plain" else task.template
    if not example.turns:
        return in_chat(chat, [("user", _filled(template, task, example))])
    turns = [(role, Prompt(text, own=[(0, len(text))])) for role, text in example.turns]
    last = max(at for at, (role, _) in enumerate(turns) if role == "User")
    turns[last] = "User", _filled(template, task, replace(example, input=example.turns[last][1], instruction=""))
    try:
        return in_chat(chat, turns)
    except UserError as error:
        raise UserError(f"{example.where}: {error}") from error


def in_chat(chat: ChatTemplate, turns: Sequence[tuple[str, Prompt]]) -> Prompt:
    text, own, markup, starts = "", [], [], []
    for piece in chat.before_the_answer([role for role, _ in turns]):
        if isinstance(piece, str):
            markup.append((len(text), len(text) + len(piece)))
            text += piece
            continue
        turn = turns[piece][1]
        shift = len(text) - (len(turn.text) - len(turn.text.lstrip()) if chat.trims else 0)
        begin, text = len(text), text + (turn.text.strip() if chat.trims else turn.text)
        own += [(max(begin, start + shift), min(len(text), end + shift)) for start, end in turn.own]
        starts.append(turn.shared + shift)
    before = text.rstrip(" ")
    return Prompt(before, text[len(before) :], own, starts[0], markup)


def _filled(template: str, task: TextTask, example: TextExample) -> Prompt:
    frame = frame_of(template, task, OWN_INSTRUCTION if example.instruction else "", bool(example.input))
    head, mark = (part.split(OWN_INSTRUCTION) for part in (frame.head, frame.mark))
    # The template's text and the row's own take turns.
    own_texts = [*[example.instruction] * (len(head) - 1), example.input, *[example.instruction] * (len(mark) - 1)]
    text, spans = head[0], []
    for own, between in zip(own_texts, [*head[1:], *mark], strict=True):
        spans.append((len(text), len(text) + len(own)))
        text += own + between
    return Prompt(text, frame.space, spans, spans[len(head) - 1][0])
