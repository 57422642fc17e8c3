"""The settings of a run, as validated and frozen dataclasses. The default values live in conf/."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, dataclass_transform

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from cl_sweep.errors import UserError
from cl_sweep.files import user_path

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings(cls: type) -> Any:
    return dataclass(cls, frozen=True, kw_only=True, config=STRICT)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _ladder(days: Any) -> Any:
    if days == "doubling":
        return days
    numbers = isinstance(days, list | tuple) and all(type(day) in (int, float) for day in days)
    if not (numbers and days and all(a < b < float("inf") for a, b in pairwise([0, *days]))):
        raise ValueError("should be 'doubling' or a rising list of days above 0, such as [1,2,4,7]")
    return tuple(days)


def _folder_name(name: str) -> str:
    if not name.strip() or "/" in name or name.startswith("."):
        raise ValueError("should be the name of one folder, with no '/' and no leading '.'")
    return name


def _absolute(path: Path) -> Path:
    # Jobs and workers may start in another folder.
    return user_path(path).resolve()


def _address_or_folder(mirror: str | None) -> str | None:
    return mirror if not mirror or "://" in mirror else str(_absolute(Path(mirror)))


def text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be an encoding, such as utf-8, cp1252 or utf-16") from None
    return name


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1), Number]
Whole = Annotated[int, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0), Number]
NonNegative = Annotated[float, Field(ge=0), Number]
Folder = Annotated[Path, AfterValidator(_absolute)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Ladder = Annotated[Literal["doubling"] | tuple[float, ...], BeforeValidator(_ladder)]
Part = dict[str, Any]  # a `_target_` and its arguments


@settings
class DatasetSettings:
    path: str
    name: str | None = None
    revision: str | None = None


@settings
class OwnTaskSettings:
    files: dict[str, tuple[Path, ...]] = Field(default_factory=dict)
    labels_file: Path | None = None
    dataset: DatasetSettings | None = None
    splits: dict[str, str] = Field(default_factory=dict)  # the dataset's own names for them
    instruction: str | None = None
    metric: Literal["exact_match", "rouge_l"] | None = None
    input: str | None = None
    template: str | None = None
    output: str | None = None
    encoding: Annotated[str, AfterValidator(text_encoding)] = "utf-8-sig"
    quotes: bool | None = None

    def __post_init__(self) -> None:
        if self.input and self.template:
            raise UserError("A task takes its input from one column (`input`) or from a `template`. Set only one.")


@settings
class StreamSettings:
    name: str
    source: Literal["long_sequence", "superni", "demo", "files"]
    tasks: dict[str, OwnTaskSettings] = Field(default_factory=dict)
    orders: Annotated[tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...], Field(min_length=1)]


@settings
class ModelSettings:
    path: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    chat_template: bool = False


@settings
class LoraSettings:
    r: Count
    alpha: Positive
    dropout: Annotated[NonNegative, Field(lt=1)]
    targets: Annotated[Names, Field(min_length=1), AfterValidator(lambda names: tuple(sorted(set(names))))]


@settings
class DataSettings:
    mirror: Annotated[str | None, AfterValidator(_address_or_folder)]
    cache_dir: Folder | None
    max_input_tokens: Count
    holdout: Whole

    @property
    def cache(self) -> Path:
        return self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cl_sweep"


@settings
class TrainSettings:
    limit: Count | None
    epochs: Count
    batch_size: Count
    lr: Positive
    warmup_steps: Whole
    weight_decay: NonNegative
    clip: Positive


@settings
class EvalSettings:
    split: Literal["dev", "test", "holdout"]
    limit: Count | None
    max_new_tokens: Count
    matrix: Literal["full", "ends"]

    @property
    def files(self) -> tuple[str, ...]:
        """The splits of a built-in task that a run reads."""
        return ("train",) if self.split == "holdout" else ("train", self.split)


@settings
class MemorySettings:
    fraction: Annotated[Positive, Field(le=1)]


@settings
class ReplaySettings:
    epochs: Count
    lr_scale: Positive
    closing: bool


@settings
class ClockSettings:
    scope: Literal["task", "stream"]
    calibration_steps: Count
    ladder: Ladder
    speed: Positive


@settings
class ProbeSettings:
    interval: Count
    count: Count
    kl_count: Count
    source: Literal["memory", "heldout"]
    std_floor: Positive
    clip: Positive


@settings
class MethodSettings:
    """A resolved method file. What it does not interpolate cannot change its runs."""

    name: str
    label: str | None = None
    joint: bool | None = None
    passes: Whole | None = None
    match: str | None = None
    memory: MemorySettings | None = None
    replay: ReplaySettings | None = None
    probe: ProbeSettings | None = None
    schedule: Part | None = None
    penalty: Part | None = None
    batches: Part | None = None


@settings
class ComputeSettings:
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    path: Literal["auto", "plain"]
    threads: Count | None
    micro_batch_size: Count | None
    score_tokens: Count | None
    reuse_first_task: bool
    compile: bool
    cuda_graphs: bool
    fused_optimizer: bool


@settings
class CheckpointSettings:
    seconds: NonNegative


@settings
class WandbSettings:
    mode: Literal["disabled", "offline", "online"]
    project: str
    entity: str | None


MANAGED_SBATCH_OPTIONS = {
    "array": "use launcher.parallel and launcher.array_limit",
    "signal": "use launcher.warning_seconds",
    "cpus-per-task": "use launcher.cpus",
    "output": "`status` looks for a job's log in <output_dir>/.slurm",
    "error": "`status` looks for a job's log in <output_dir>/.slurm",
}


@settings
class LauncherSettings:
    kind: Literal["auto", "local", "slurm"]
    wait: bool
    devices: Annotated[Names, Field(min_length=1)] | None
    workers: Count = 1
    partition: str | None
    account: str | None
    gpus: Whole
    cpus: Count
    memory_gb: Positive | None
    minutes: Count
    setup: Names
    sbatch: dict[str, bool | int | float | str]
    parallel: Count
    array_limit: Count | None
    warning_seconds: Count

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


@settings
class RunSettings:
    seed: Whole
    output_dir: Folder
    study: Annotated[str, AfterValidator(_folder_name)]
    dry_run: bool
    recipe: str
    stream: StreamSettings
    order: Count
    model: ModelSettings
    lora: LoraSettings
    data: DataSettings
    train: TrainSettings
    eval: EvalSettings
    # These four reach a run only through the method that interpolates them, but are checked in any case.
    memory: MemorySettings
    replay: ReplaySettings
    clock: ClockSettings
    probe: ProbeSettings
    method: MethodSettings
    compute: ComputeSettings
    checkpoint: CheckpointSettings
    wandb: WandbSettings
    launcher: LauncherSettings

    def __post_init__(self) -> None:
        orders = range(1, len(self.stream.orders) + 1)
        if self.order not in orders:
            raise UserError(
                f"stream={self.stream.name} has no order {self.order}. "
                f"Choose from {', '.join(map(str, orders))}, or use order=all with --multirun."
            )
        if len(set(self.tasks)) < len(self.tasks):
            raise UserError(f"Order {self.order} of stream={self.stream.name} names a task twice; list each once.")
        method = self.method
        if method.schedule and not (method.memory and method.replay):
            raise UserError(f"method={method.name} has a schedule, so it needs `memory` and `replay` too.")
        probes_holdout = method.probe and method.probe.source == "heldout"
        if probes_holdout and not self.data.holdout:
            raise UserError(
                f"The held-out probes of method={method.name} need examples that are set aside: "
                "add data.holdout=16, say."
            )
        if self.eval.split == "holdout":
            if not self.data.holdout:
                raise UserError("eval.split=holdout needs examples that are set aside: add data.holdout=128, say.")
            if probes_holdout and (self.eval.limit or self.data.holdout) >= self.data.holdout:
                raise UserError(
                    f"eval.split=holdout would score all of data.holdout={self.data.holdout}, and leave no row for "
                    "the probes. Set eval.limit below it."
                )
        if self.compute.cuda_graphs and not self.compute.compile:
            raise UserError("compute.cuda_graphs=true needs compute.compile=true as well.")

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.stream.orders[self.order - 1]

    @property
    def study_dir(self) -> Path:
        return self.output_dir / self.study


def describe(error: ValidationError, within: str = "") -> str:
    """The first fault of a validation, as one line in the user's own keys."""
    fault = error.errors()[0]
    key = ".".join(map(str, [within, *fault["loc"]])).lstrip(".")
    if fault["type"].startswith("unexpected_keyword"):
        return f"Unknown key '{key}'. See the keys with --cfg job."
    if fault["type"].startswith("missing"):
        return f"The key '{key}' is missing."
    reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key}={fault['input']} is not valid: it {reason}." if reason.startswith("should") else f"{key}: {reason}."
