"""The files of a run folder. docs/protocol.md describes them."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cl_sweep.errors import UserError, first_line, is_disk_full
from cl_sweep.files import read_note, write_json
from cl_sweep.provenance import now
from cl_sweep.store.identity import HASH_LENGTH
from cl_sweep.store.locks import exclusive, is_held

FORMAT_VERSION = 6
RUN_NAME = re.compile(rf".+-[0-9a-f]{{{HASH_LENGTH}}}")
NAME_BYTES = 200  # with the hash, within the 255 that file systems allow
# Long enough to outlast a `status` that is peeking at the lock.
LOCK_PATIENCE_SECONDS = 0.5
EDIT_PATIENCE_SECONDS = 60


def slug(text: str) -> str:
    return _words(text).encode()[:40].decode(errors="ignore")


def readable_name(parts: Sequence[str]) -> str:
    """A folder's name before its hash. If that is too long, the longest part loses its middle: values come last."""
    whole = [_words(part).lower() for part in parts]
    words = list(whole)
    while len("-".join(words).encode()) > NAME_BYTES:
        at = max(range(len(words)), key=lambda at: len(words[at].encode()))
        kept = len(words[at]) - 3
        words[at] = f"{whole[at][: kept // 3]}..{whole[at][kept // 3 - kept :]}"
    return "-".join(words)


def _words(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text).strip("-.")


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} is damaged: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, which is newer than this cl_sweep reads. Upgrade cl_sweep.")


def find_runs(root: Path) -> list["RunFolder"]:
    """The run folders at or below `root`."""
    found = []
    for folder, children, names in os.walk(root, followlinks=True):
        if "result.json" in names or ("config.yaml" in names and RUN_NAME.fullmatch(Path(folder).resolve().name)):
            found.append(RunFolder(Path(folder)))
            children.clear()
        children[:] = sorted(child for child in children if not child.startswith("."))
    return found


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.result_path = self.path / "result.json"
        self.config_path = self.path / "config.yaml"
        self.trace_path = self.path / "trace.jsonl"
        self.log_path = self.path / "run.log"
        self.adapter_path = self.path / "adapter"
        self.kept_adapters_path = self.path / "adapters"
        self.shards_path = self.path / "shards"  # a folder like this one for each further process of a sharded run
        self.state_path = self.path / "state.json"
        self.disk_full_path = self.path / ".disk-full"
        self.diverged_path = self.path / ".diverged"
        self.job_path = self.path / "job.json"
        self.wandb_id_path = self.path / "wandb" / "id.json"
        self.tags_path = self.path / "tags.json"
        self.lock_path = self.path / ".lock"

    @property
    def is_finished(self) -> bool:
        return self.result_path.is_file()

    @property
    def has_failed(self) -> bool:
        return self.disk_full_path.exists() or read_note(self.state_path).get("state") == "failed"

    def checkpoint_paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self.path.glob("checkpoint-" + "[0-9]" * 8 + ".ckpt"), reverse=True)

    def tidy(self) -> None:
        """Removes what only an unfinished run needs."""
        notes = self.state_path, self.disk_full_path, self.diverged_path, self.tags_path
        for path in (*self.checkpoint_paths(), *self.path.rglob(".*.partial"), *self.path.glob(".idle-*"), *notes):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.shards_path, ignore_errors=True)

    def predictions_path(self, stage: int, task: int, task_name: str) -> Path:
        return self.path / "predictions" / f"after-{stage + 1:02d}" / f"{task + 1:02d}-{slug(task_name)}.jsonl"

    def sources_path(self, task: int, task_name: str) -> Path:
        return self.path / "sources" / self.predictions_path(0, task, task_name).name

    def task_adapter_path(self, task: int, task_name: str) -> Path:
        return self.adapter_path / f"{task + 1:02d}-{slug(task_name)}"

    def read_result(self) -> dict[str, Any]:
        try:
            result = json.loads(self.result_path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{self.result_path} is damaged: {first_line(error)}.") from error
        check_format(result.get("format_version") if isinstance(result, dict) else None, self.result_path)
        return result

    def read_config(self) -> dict[str, Any]:
        """Empty where there is none, as in an exported run."""
        try:
            return dict(yaml.load(self.config_path.read_bytes(), yaml.CSafeLoader))
        except (OSError, yaml.YAMLError, TypeError, ValueError):
            return {}

    def read_trace(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.trace_path.read_bytes().splitlines()]

    def write_state(self, state: str, detail: str, seconds_left: float | None = None) -> None:
        """The causes of its failures stay, until it finishes."""
        failures = [*read_note(self.state_path).get("failures", ()), *([detail] if state == "failed" else ())]
        note = {"format_version": FORMAT_VERSION, "state": state, "detail": detail, "seconds_left": seconds_left}
        write_json(self.state_path, note | ({"failures": failures[-2:]} if failures else {}))
        self.disk_full_path.unlink(missing_ok=True)

    def write_last_state(self, state: str, detail: str) -> None:
        """Never fails. On a full disk it renames the earlier state, which takes no space."""
        try:
            self.write_state(state, detail)
        except OSError as error:
            if is_disk_full(error):
                with suppress(OSError):
                    self.state_path.rename(self.disk_full_path)
                with suppress(OSError):
                    self.disk_full_path.touch()

    def tags(self) -> list[str]:
        return read_note(self.result_path if self.is_finished else self.tags_path).get("tags", [])

    def add_tags(self, tags: Sequence[str]) -> None:
        """A run keeps the tags of every command that has asked for it, also after it has finished."""
        if set(tags) <= set(self.tags()):
            return
        with self.editing():
            merged = {"tags": list(dict.fromkeys([*self.tags(), *tags]))}
            if self.is_finished:
                write_json(self.result_path, self.read_result() | merged)
            else:
                write_json(self.tags_path, {"format_version": FORMAT_VERSION} | merged)

    def add_warnings(self, warnings: Sequence[str]) -> list[str]:
        """To a finished run. Returns those that it lacked."""
        known = self.read_result()["warnings"]
        if new := [warning for warning in warnings if warning not in known]:
            with self.editing():
                result = self.read_result()
                write_json(self.result_path, result | {"warnings": list(dict.fromkeys([*result["warnings"], *new]))})
        return new

    def relabel(self, label: str) -> str | None:
        """Gives a finished run another name in the tables. Returns the label that it replaced, if any."""
        old = self.read_result().get("label") if self.is_finished else None
        if old in (None, label):
            return None
        with self.editing():
            write_json(self.result_path, self.read_result() | {"label": label, "relabelled": now()})
        return old

    def editing(self) -> AbstractContextManager[None]:
        """For the result and the tags, which any command may change while another process holds the run."""
        refusal = f"Another process is still writing the result of {self.path.name}. Try again."
        return exclusive(self.path / ".result.lock", EDIT_PATIENCE_SECONDS, refusal)

    def locked(self) -> AbstractContextManager[None]:
        refusal = f"{self.path.name} is being run by another process. Let it finish, or stop it."
        return exclusive(self.lock_path, LOCK_PATIENCE_SECONDS, refusal)

    def is_live(self) -> bool:
        return is_held(self.lock_path)
