"""The settings of where a sweep runs."""

import re
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cl_sweep.config.fields import Count, Names, Positive, Whole, settings
from cl_sweep.errors import UserError

MANAGED_SBATCH_OPTIONS = {
    "array": "use launcher.parallel and launcher.array_limit",
    "signal": "use launcher.warning_seconds",
    "output": "`status` looks for a job's log in <output_dir>/.slurm",
    "error": "`status` looks for a job's log in <output_dir>/.slurm",
}


def _gpus(value: Any) -> Any:
    if value is None:
        return 0
    if not re.fullmatch(r"([A-Za-z0-9][\w.-]*:)?\d+", str(value).removesuffix(".0")):
        raise ValueError("should be a count, or a type and a count such as h100:1")
    return value if ":" in str(value) else int(value)


Gpus = Annotated[int | str, BeforeValidator(_gpus)]


@settings
class LauncherSettings:
    kind: Literal["auto", "local", "slurm"]
    wait: bool = False
    estimate: bool = True  # whether a dry run times the model
    runs_per_gpu: Count = 1
    gpus: Gpus = 1  # of a job, and those that adapter=full shards a run over
    # On one machine:
    devices: Annotated[Names, Field(min_length=1)] | None = None  # None is all that are visible
    workers: Count = 1  # without a GPU
    # On SLURM:
    partition: str | None = None
    account: str | None = None
    cpus: Count = 4
    memory_gb: Positive | None = 32
    minutes: Count = 240
    setup: Names = ()
    sbatch: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    parallel: Count = 32
    array_limit: Count | None = None
    warning_seconds: Count = 120
    max_requeues: Whole | None = None

    def __post_init__(self) -> None:
        if self.warning_seconds >= 60 * self.minutes:
            raise UserError(
                f"launcher.minutes={self.minutes} leaves no time to work, as a job is told to stop "
                f"launcher.warning_seconds={self.warning_seconds} before its limit. Raise the one or lower the other."
            )
        for name, value in (*self.sbatch.items(), ("partition", self.partition), ("account", self.account)):
            if not re.fullmatch(r"[a-z][a-z0-9_-]*", name) or "\n" in str(value):
                raise UserError(f"The sbatch option '{name}' needs its long name without dashes, and a one-line value.")
            if name in self.sbatch and (way := MANAGED_SBATCH_OPTIONS.get(name.replace("_", "-"))):
                raise UserError(f"launcher.sbatch.{name} cannot be set: {way}.")

    @property
    def gpu_count(self) -> int:
        return int(str(self.gpus).rpartition(":")[2])
