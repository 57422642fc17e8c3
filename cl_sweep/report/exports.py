"""The form in which runs are published: for each study, a file with a line for each result, and one of all traces.

What may be private is withheld: the text of the tasks, and names on the user's disk.
"""

import io
import json
import os
import re
import shlex
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically
from cl_sweep.store.folder import RunFolder, check_format, find_runs
from cl_sweep.store.identity import digest

RESULTS, TRACES = "results.jsonl", "traces.zip"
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


@dataclass(unsafe_hash=True)
class ExportedRun(RunFolder):
    """A line of an export. Its `path`, where a folder of its name would be, does not exist."""

    result: dict[str, Any] | None = field(default=None, compare=False)  # None for a line that is damaged

    @property
    def is_finished(self) -> bool:
        return True

    def read_result(self) -> dict[str, Any]:
        if self.result is None:
            raise UserError(f"{self.path} is damaged, or has a second result of a run.")
        check_format(self.result.get("format_version"), self.path)
        return self.result

    def read_trace(self) -> list[dict[str, Any]]:
        try:
            with ZipFile(self.path.parent / TRACES) as archive:
                return [json.loads(line) for line in archive.read(f"{self.path.name}.jsonl").splitlines()]
        except KeyError as error:
            raise FileNotFoundError(self.path) from error
        except (BadZipFile, zlib.error) as error:
            raise ValueError(f"{TRACES} is damaged") from error


def find_stored(root: Path) -> list[RunFolder]:
    """The run folders and the exported runs at or below `root`, which may also be a file of an export."""
    if root.name in (RESULTS, TRACES):
        return read_export(root.parent)
    found = find_runs(root)
    run_folders = {run.path for run in found}
    for folder, children, _ in os.walk(root, followlinks=True):
        children[:] = sorted(name for name in children if name[0] != "." and Path(folder, name) not in run_folders)
        found += read_export(Path(folder))
    return found


def read_export(folder: Path) -> list[RunFolder]:
    runs: dict[str, dict[str, Any] | None] = {}
    lines = (folder / RESULTS).read_bytes().splitlines() if (folder / RESULTS).is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            result = dict(json.loads(line))
            if runs.setdefault(Path(result.pop("name")).name, result) != result:
                raise ValueError("an earlier line has another result of this run")
        except (ValueError, TypeError, KeyError):
            runs[f"{RESULTS}, line {number}"] = None
    return [ExportedRun(folder / name, result) for name, result in runs.items()]


def add_to_export(folder: Path, runs: dict[str, RunFolder], with_traces: bool) -> None:
    """`runs` are by name. The same runs always give the same bytes, so that git sees no change."""
    if (folder / TRACES).exists() and not (folder / RESULTS).exists():
        raise UserError(f"{folder / TRACES} would be overwritten, and is no part of an export. Change the target.")
    runs = {run.path.name: run for run in read_export(folder)} | runs
    results = {name: runs[name].read_result() for name in sorted(runs)}
    with ZipFile(traces := io.BytesIO(), "w") as archive:
        for name, result in results.items() if with_traces else ():
            # A run that comes without a trace keeps the one that it has here.
            if trace := _public_trace(runs[name], result) or _public_trace(ExportedRun(folder / name), result):
                archive.writestr(ZipInfo(f"{name}.jsonl"), trace, ZIP_DEFLATED)  # a bare name would get today's date
    lines = [json.dumps({"name": name} | public_result(result), ensure_ascii=False) for name, result in results.items()]
    write_atomically(folder / RESULTS, "".join(f"{line}\n" for line in lines).encode())
    if archive.namelist():
        write_atomically(folder / TRACES, traces.getvalue())


def _public_trace(run: RunFolder, result: dict[str, Any]) -> str:
    try:
        events = run.read_trace()
        for event in events:
            if event["event"] == "warning":
                event["message"] = _public_warning(event["message"], result)
    except FileNotFoundError:
        return ""
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"The trace of {run.path} is damaged. Restore or delete it, or give --no-traces.") from error
    return "".join(json.dumps(event) + "\n" for event in events)


def public_result(result: dict[str, Any]) -> dict[str, Any]:
    """Applied to its own outcome, it changes nothing."""
    data, provenance, identity = result["data"], result["provenance"], result["identity"]
    provenance = {key: value for key, value in provenance.items() if key != "model_folder"}
    if "command" in provenance:
        words = [word if PUBLIC_WORD.fullmatch(word) else WITHHELD for word in shlex.split(provenance["command"])]
        provenance = provenance | {"command": shlex.join(words)}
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


def without_template_text(data: dict[str, Any]) -> dict[str, Any]:
    """A user's own template is told from others by its checksum."""
    template = data.get("template") or ""
    return data | {"template": f"own-{digest(template)}"} if "{input}" in template else data


def _public_warning(warning: str, result: dict[str, Any]) -> str:
    data = result["data"]
    texts = {text for facts in data.values() for text in (facts.get("instruction") or "", *facts["labels"])}
    for text in sorted(texts - {*data, WITHHELD}, key=len, reverse=True):
        if len(text) > 4:  # a short label, such as 'no' or '2', is also a word of any warning, and gives nothing away
            warning = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", WITHHELD, warning)
    for pattern in PRIVATE_IN_A_WARNING:
        warning = pattern.sub(rf"\1{WITHHELD}", warning)
    return warning
