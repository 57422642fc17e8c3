"""A run's result and trace without what may be private: the text of its tasks, and names on the user's disk."""

import json
import re
import shlex
from typing import Any

from cl_sweep.store.identity import digest

WITHHELD = "(withheld)"
SENTENCE_END = r"(?=\.(?:\s|$)|$)"
FILE_ENDING = r"\.(?:[ct]sv|jsonl?|ndjson|txt|parquet|arrow|xlsx?|ya?ml|gz|zip)\b"
# Names may hold spaces, so each of these rather takes too much than too little.
PRIVATE_IN_A_WARNING = [
    re.compile(rf"((?:read the columns?|no task reads:) ).+?{SENTENCE_END}"),
    re.compile(r"""((?<!\w))(?:'.+?'|".+?"|“.+?”)(?!\w)"""),
    re.compile(rf"((?<![\w.)]))(?:~|\.\.?|[A-Za-z]:)?[/\\]\S.*?{SENTENCE_END}"),  # a path from a root
    re.compile(rf"(\b(?:in|of|from) )(?:(?! (?:in|of|from) )[^,:;])+?{FILE_ENDING}"),
    re.compile(rf"((?<!\S))(?:\S+{FILE_ENDING}|[^\s/]+/\S*\w)"),
]
# The words of a command that say what ran, and cannot be a path or a task's text.
PUBLIC_WORD = re.compile(
    r"python|cl_sweep|tune|--?[a-z-]+|[+~]*(experiment|stream|order|cue|lambda|model|recipe|seed|launcher|"
    r"model\.precision|data\.(holdout|cut|max_input_tokens)|"
    r"(method|schedule|lora|train|eval|memory|replay|clock|probe|ema|compute)(\.\w+)*)=[\w.,()\[\]+-]*"
)


def public_result(result: dict[str, Any]) -> dict[str, Any]:
    """Applied to its own outcome, it changes nothing."""
    data, provenance, identity = result["data"], result["provenance"], result["identity"]
    if "command" in provenance:
        provenance = provenance | {"command": _public_command(provenance["command"])}
    return result | {
        "warnings": [_public_warning(warning, result) for warning in result["warnings"]],
        # Notes quote labels and name files. The tables need only the number of labels.
        "data": {
            task: facts | {"instruction": WITHHELD, "labels": [WITHHELD] * len(facts["labels"]), "notes": []}
            for task, facts in data.items()
        },
        "identity": identity | {"data": without_template_text(identity["data"])},
        # Without a revision, it is no name on the hub.
        "provenance": provenance if provenance["model_revision"] else provenance | {"model_path": result["model"]},
    }


def public_trace(trace: bytes, result: dict[str, Any]) -> bytes:
    lines = trace.splitlines(keepends=True)
    for at, line in enumerate(lines):
        if b'"event": "warning"' in line:
            try:
                event = json.loads(line)
                lines[at] = json.dumps(event | {"message": _public_warning(event["message"], result)}).encode() + b"\n"
            except (ValueError, KeyError, TypeError):
                lines[at] = b""  # a damaged line cannot be vouched for
    return b"".join(lines)


def without_template_text(data: dict[str, Any]) -> dict[str, Any]:
    """A user's own template is told from others by its checksum."""
    template = data.get("template") or ""
    return data | {"template": f"own-{digest(template)}"} if "{input}" in template else data


def _public_command(command: str) -> str:
    return shlex.join(word if PUBLIC_WORD.fullmatch(word) else WITHHELD for word in shlex.split(command))


def _public_warning(warning: str, result: dict[str, Any]) -> str:
    for text in _task_texts(result["data"]):
        warning = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", WITHHELD, warning)
    for pattern in PRIVATE_IN_A_WARNING:
        warning = pattern.sub(rf"\1{WITHHELD}", warning)
    return warning


def _task_texts(data: dict[str, Any]) -> list[str]:
    """Longest first. A short label, such as 'no' or '2', is also a word of any warning, and gives nothing away."""
    texts = {text for facts in data.values() for text in (facts.get("instruction") or "", *facts["labels"])}
    return sorted((text for text in texts - {*data, WITHHELD} if len(text) > 4), key=len, reverse=True)
