"""What was typed, as axes of a grid. The grammar is Hydra's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString, Transformer
from hydra.errors import HydraException

from cl_sweep.errors import UserError, first_line

PARSER = OverridesParser.create()
# Every combination is composed and validated before any starts, which takes minutes at this size.
MAX_COMBINATIONS = 10_000
SPLIT_THE_GRID = "Take fewer values, or start the grid in parts; they can share a study."

# Taken as typed. Hydra would refuse an accent or a bracket in a path, and read the study 1.10 as the number 1.1.
TEXT_KEY = re.compile(
    r"output_dir|study|data\.(mirror|cache_dir)|model\.(path|revision)|method\.label|wandb\.(project|entity)"
    r"|launcher\.(partition|account|sbatch\..+)|hydra\.(run\.dir|sweep\.dir|job\.name)"
    r"|hydra\.launcher\.(partition|account|name|qos|comment|constraint|exclude|gres|additional_parameters\..+)"
)
# Here a comma is part of the value, as in SLURM's partition=a,b.
NEVER_SWEPT = ("output_dir", "data.mirror", "data.cache_dir", "method.label", "launcher.", "hydra.")

# Prose, column names and paths: no sweep, and no ${...} reference either.
LITERAL_KEY = re.compile(r"stream\.(tasks\..+\.)?(path|name|instruction|template|input|output|train|dev|test|dataset)")


@dataclass(frozen=True)
class Choice:
    prefix: str  # Hydra's +, ++ or ~
    key: str
    text: str  # the value in Hydra's grammar
    value: Any

    @staticmethod
    def of(key: str, value: Any) -> "Choice":
        return Choice("", key, str(value), value)

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}={self.text}" if self.text else f"{self.prefix}{self.key}"


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse_axis(argument: str, options: Callable[[str], list[str]]) -> list[Choice]:
    """The one or more values that `key=...` stands for. `options` gives a group's, for glob()."""
    match = re.fullmatch(
        r"(~|\+{0,2})(stream\.(?:tasks|epochs)\.[^=]*[^=\s]|[^=\s]+)\s*(?:=(.*))?", argument.strip(), re.DOTALL
    )
    if not match or (match[3] is None and match[1] != "~"):
        raise UserError(f"Cannot read '{argument}'. Write settings as key=value, with no spaces around = or commas.")
    prefix, key, text = match[1], match[2], match[3]
    if text is None:
        return [Choice(prefix, key, "", None)]
    if not text.strip() and not key.endswith(".instruction"):
        raise UserError(f"{key} has no value. Write {key}=VALUE, with no space after the =.")
    if LITERAL_KEY.fullmatch(key) or (key == "data.template" and "{input}" in text):
        return [_literal(prefix, key, text, space_after=argument[len(argument.rstrip()) :])]
    if key == "tags":
        return [Choice(prefix, key, text, _tags(text))]
    if TEXT_KEY.fullmatch(key) and text not in ("null", "true", "false") and text[0] not in "'\"":
        pieces = [text] if key.startswith(NEVER_SWEPT) or "${" in text else text.split(",")
        text = ",".join(map(quoted, pieces))
    try:
        override = PARSER.parse_override(f"{_ascii_key(key)}={text}")
        if not override.is_sweep_override():
            return [Choice(prefix, key, override.get_value_element_as_str(), override.value())]
        if isinstance(glob := override.value(), Glob):
            group = key.partition("@")[0]
            texts = list(map(quoted, glob.filter(options(group))))
            if not texts:
                raise UserError(f"'{argument}' matches no option. {key} has {', '.join(options(group)) or 'none'}.")
        else:
            texts = list(islice(override.sweep_iterator(Transformer.str), MAX_COMBINATIONS + 1))
            if len(texts) > MAX_COMBINATIONS:
                raise UserError(f"'{argument}' has more than {MAX_COMBINATIONS:,} values. {SPLIT_THE_GRID}")
    except HydraException as error:
        raise UserError(
            f"Cannot read '{argument}': {first_line(error)}.\n"
            f"Put quotes around text with unusual characters: \"{key}='...'\"."
        ) from error
    if not texts:
        raise UserError(f"'{argument}' holds no values. A range leaves out its end: range(1,4) is 1,2,3.")
    return [choice for text in texts for choice in parse_axis(f"{prefix}{key}={text}", options)]


def _ascii_key(key: str) -> str:
    """Hydra's grammar has no accents or spaces, which a task's name may have. Only the value is needed from it."""
    return "stream.tasks" if key.startswith(("stream.tasks.", "stream.epochs.")) else key


def _tags(text: str) -> list[str]:
    """[a,b] or a,b. Each is text as typed, so 1.10 stays 1.10."""
    inner = "" if text == "null" else text[1:-1] if text[0] + text[-1] == "[]" else text
    found = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*(?:,|$)""", inner)
    return ["".join(spellings).strip() for spellings in found]


def _literal(prefix: str, key: str, text: str, space_after: str) -> Choice:
    if text == "null":
        return Choice(prefix, key, text, None)
    is_quoted = len(text) > 1 and text[0] in "'\"" and text[-1] == text[0] and text[0] not in text[1:-1]
    if not key.endswith(".template"):
        return Choice(prefix, key, text, text[1:-1] if is_quoted else text)
    text = text if is_quoted else text + space_after
    return Choice(prefix, key, text, (text[1:-1] if is_quoted else text).replace("\\n", "\n"))


def parse_axes(arguments: list[str], options: Callable[[str], list[str]]) -> dict[str, list[Choice]]:
    """As in Hydra, the last mention of a key counts."""
    axes = [parse_axis(argument, options) for argument in arguments]
    return {axis[0].key: axis for axis in axes}
