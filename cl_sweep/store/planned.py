"""A run that is ready to start, here or in a job: nothing in it is looked up in conf/ again."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cl_sweep.config.run import RunSettings
from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically
from cl_sweep.provenance import code_version
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.identity import digest


@dataclass(frozen=True)
class PlannedRun:
    settings: RunSettings
    resolved: dict[str, Any]  # what config.yaml holds
    label: str
    identity: dict[str, Any]
    model_folder: Path | None  # None in a dry run whose model has not been downloaded
    model_revision: str | None
    folder: RunFolder
    reference: "PlannedRun | None" = None  # the run whose passes this one matches
    tags: list[str] = field(default_factory=list)  # of all the combinations that are this run
    command: str = ""  # that asked for it
    plugin_copies: dict[Path, bytes] = field(default_factory=dict)  # by their place in the study
    plugin_code: dict[str, str] = field(default_factory=dict)  # by a plug-in's checksum, that without its comments

    @property
    def hash(self) -> str:
        return digest(self.identity)

    @property
    def checksums(self) -> dict[str, dict[str, str]]:
        return {
            task["name"]: task["checksums"] for task in (*self.identity["tasks"], *self.identity.get("held_out", ()))
        }

    @property
    def plugin_targets(self) -> list[str]:
        return [*self.identity["method"].get("plugins", ()), *self.identity.get("metrics", ())]

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def first_task_stem(self) -> Path:
        """The same for runs whose plain first task is the same work. The machine completes the file's name."""
        first: dict[str, Any] = {
            "tasks": self.identity["tasks"][:1],
            "method": None,
            "compute": asdict(self.settings.compute),
        }
        first["train"] = self.identity["train"] | {"epochs": self.settings.train_for(self.settings.tasks[0]).epochs}
        return self.settings.study_dir / ".first_tasks" / digest([self.identity | first, code_version()])

    def write_config(self) -> None:
        text = yaml.dump(self.resolved, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
        write_atomically(self.folder.config_path, text.encode())
        self.keep_plugins()

    def keep_plugins(self) -> None:
        for place, content in self.plugin_copies.items():
            if not (self.settings.study_dir / place).is_file():
                write_atomically(self.settings.study_dir / place, content)

    def matched_budgets(self) -> dict[str, int] | None:
        """The passes that the reference made in each task."""
        if self.reference is None:
            return None
        if not self.reference.folder.is_finished:
            raise UserError(
                f"Its reference, {self.reference.name}, has not finished. The same command runs that first."
            )
        passes = Counter(replay["task"] for replay in self.reference.folder.read_result()["replays"])
        return {task: passes[task] for task in self.settings.tasks}
