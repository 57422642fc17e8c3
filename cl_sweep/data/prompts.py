"""A row's prompt as one text, in its task's template and any chat template. It serves training and evaluation alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cl_sweep.data.chat import ChatTemplate
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.errors import UserError

ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
# Spaces at a template's end belong to the answer, as a tokenizer joins them to its first word.
TEMPLATES = {
    "plain": "{instruction}\n{input}\nAnswer: ",
    "bare": "{instruction}\n{input}",
    "alpaca": ALPACA.format(", paired with an input that provides further context")
    + "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    "olora": "Dataset:{task}\n{instruction}\n{input}\nAnswer: ",
}
WITHOUT_INPUT = {"alpaca": ALPACA.format("") + "\n\n### Instruction:\n{instruction}{input}\n\n### Response:\n"}
# The kind and the name under which O-LoRA's prompts show each task of the long sequence.
OLORA_TASKS = "TC:dbpedia TC:agnews TC:yahoo SC:amazon SC:yelp SC:IMDB SC:SST-2 NLI:MNLI NLI:CB NLI:RTE"
OLORA_TASKS += " QQP:QQP BoolQA:BoolQA MultiRC:MultiRC WiC:WiC COPA:COPA"
OLORA_NAMES = {name.lower(): (kind, name) for kind, name in (task.split(":") for task in OLORA_TASKS.split())}
FIELD = re.compile(r"\{(instruction|task)\}(\n?)")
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
    """`template` is a name, or a text of the user's with {input} in it."""
    text = (TEMPLATES if example.input else TEMPLATES | WITHOUT_INPUT).get(template, template)
    name, instruction = task.name, "\n".join(filter(None, (task.instruction, example.instruction and OWN_INSTRUCTION)))
    question, has_options, options = instruction.partition(" Option: ")
    if template == "olora" and has_options and name in OLORA_NAMES:
        kind, name = OLORA_NAMES[name]
        text = f"Task:{kind}\n{text}"
        instruction = "" if kind == "COPA" else f"{question}\nOption: {options.removesuffix('.')} "
    values = {"instruction": instruction, "task": name}
    # An empty field takes its line break with it.
    head, tail = (FIELD.sub(lambda m: values[m[1]] and values[m[1]] + m[2], part) for part in text.split("{input}"))
    before, after = head.split(OWN_INSTRUCTION), tail.rstrip(" ").split(OWN_INSTRUCTION)
    # The template's text and the row's own take turns.
    own_texts = [*[example.instruction] * (len(before) - 1), example.input, *[example.instruction] * (len(after) - 1)]
    text, spans = before[0], []
    for own, between in zip(own_texts, [*before[1:], *after], strict=True):
        spans.append((len(text), len(text) + len(own)))
        text += own + between
    return Prompt(text, tail[len(tail.rstrip(" ")) :], spans, spans[len(before) - 1][0])
