"""The text around an input. One template serves training, probing and evaluation."""

import re
from dataclasses import dataclass

from cl_sweep.data.tasks import TextTask

ANSWER_MARK = "\nAnswer:"
ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
# Spaces at a template's end belong to the answer, as a tokenizer joins them to its first word.
TEMPLATES = {
    "plain": "{instruction}\n{input}" + ANSWER_MARK + " ",
    "bare": "{instruction}\n{input}",
    "alpaca": ALPACA.format(", paired with an input that provides further context")
    + "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    "olora": "Dataset:{task}\n{instruction}\n{input}" + ANSWER_MARK + " ",
}
WITHOUT_INPUT = {"alpaca": ALPACA.format("") + "\n\n### Instruction:\n{instruction}{input}\n\n### Response:\n"}
# The kind and the name under which O-LoRA's prompts show each task of the long sequence.
OLORA_NAMES = {
    name.lower(): (kind, name)
    for kind, names in {
        "TC": ("dbpedia", "agnews", "yahoo"),
        "SC": ("amazon", "yelp", "IMDB", "SST-2"),
        "NLI": ("MNLI", "CB", "RTE"),
        **{name: (name,) for name in ("QQP", "BoolQA", "MultiRC", "WiC", "COPA")},
    }.items()
    for name in names
}
FIELD = re.compile(r"\{(instruction|task)\}(\n?)")


@dataclass(frozen=True)
class Frame:
    """A template, filled in for one row."""

    head: str  # before the input
    mark: str  # after it
    space: str  # before the answer


def frame_of(template: str, task: TextTask, own_instruction: str, has_input: bool) -> Frame:
    """`template` is a name, or a text of the user's with {input} in it."""
    name, instruction = task.name, "\n".join(filter(None, (task.instruction, own_instruction)))
    text = TEMPLATES.get(template, template) if has_input else (TEMPLATES | WITHOUT_INPUT).get(template, template)
    question, has_options, options = instruction.partition(" Option: ")
    if template == "olora" and has_options and name in OLORA_NAMES:
        kind, name = OLORA_NAMES[name]
        text = f"Task:{kind}\n{text}"
        instruction = "" if kind == "COPA" else f"{question}\nOption: {options.removesuffix('.')} "
    values = {"instruction": instruction, "task": name}
    # An empty field takes its line break with it.
    head, tail = (FIELD.sub(lambda m: values[m[1]] and values[m[1]] + m[2], part) for part in text.split("{input}"))
    mark = tail.rstrip(" ")
    return Frame(head, mark, tail[len(mark) :])
