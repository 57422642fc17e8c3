"""The settings of a run, as validated and frozen dataclasses. A value without a default comes from a group in conf/."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from cl_sweep.config.fields import (
    Blocks,
    Count,
    Folder,
    Names,
    NonNegative,
    Positive,
    Tags,
    Whole,
    address_or_folder,
    folder_name,
    settings,
)
from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.config.method import (
    ClockSettings,
    EmaSettings,
    MemorySettings,
    MethodSettings,
    ProbeSettings,
    ReplaySettings,
    ScheduleSettings,
)
from cl_sweep.config.stream import StreamSettings
from cl_sweep.errors import UserError


def _template(text: str) -> str:
    if text in ("plain", "bare", "alpaca", "olora"):
        return text
    if text.count("{input}") != 1 or set(re.findall(r"\{(\w+)\}", text)) - {"input", "instruction", "task"}:
        raise ValueError(
            "should be plain, bare, alpaca or olora, or a text with {input} once and any of {instruction} and {task}"
        )
    return text.replace("\\n", "\n")


@settings
class ModelSettings:
    path: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    chat_template: bool = False
    quantization: Literal["nf4"] | None = None


@settings
class LoraSettings:
    r: Count
    alpha: Positive
    dropout: Annotated[NonNegative, Field(lt=1)]
    targets: Annotated[Names, Field(min_length=1), AfterValidator(lambda names: tuple(sorted(set(names))))]
    layers: Blocks | None = None  # the last so many, or that share of them


@settings
class DataSettings:
    mirror: Annotated[str | None, AfterValidator(address_or_folder)]
    cache_dir: Folder | None
    max_input_tokens: Count
    holdout: Whole
    # Null is the stream's own.
    template: Annotated[str, AfterValidator(_template)] | None = None
    cut: Literal["middle", "left", "right", "prompt"] | None = None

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
    lr_schedule: Literal["linear", "constant", "deepspeed"] = "linear"
    beta2: Annotated[NonNegative, Field(lt=1)] = 0.999
    # These three follow a protocol that was run with transformers' Trainer on several GPUs.
    backbone_dropout: bool = False
    loss_shards: Count = 1  # the loss is the mean of so many devices' means
    shuffle: Literal["own", "torch"] = "own"  # torch: DistributedSampler's order of the file's rows

    def lr_at(self, step: int, steps: int) -> float:
        """Linear warm-up and decay as transformers counts them: step 1 of a warm-up has a learning rate of 0."""
        done = step - 1
        if self.lr_schedule == "deepspeed":  # its WarmupLR in 2023: logarithmic, never below 2 steps, and set one late
            return self.lr * min(1, math.log(done, max(2, self.warmup_steps))) if done else self.lr
        if done < self.warmup_steps:
            return self.lr * done / self.warmup_steps
        if self.lr_schedule == "constant":
            return self.lr
        return self.lr * (steps - done) / (steps - self.warmup_steps)


@settings
class EvalSettings:
    split: Literal["dev", "test", "holdout"]
    limit: Count | None
    max_new_tokens: Count
    matrix: Literal["full", "ends", "all"]
    fit_answers: bool = False  # a task with longer answers than max_new_tokens gets room for them
    references: Literal["best", "first"] = "best"
    normalize: Literal["case", "punctuation", "none"] | None = None  # null is the stream's own


@settings
class ComputeSettings:
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    path: Literal["auto", "plain"] = "auto"
    threads: Count | None = None
    micro_batch_size: Count | None = None
    score_tokens: Count | None = None
    reuse_first_task: bool = True
    cuda_graphs: bool = True
    deterministic: bool = True
    gradient_checkpointing: bool = False
    frozen_cache_gb: NonNegative = 20


@settings
class CheckpointSettings:
    seconds: NonNegative = 300
    keep_adapters: bool = False


@settings
class WandbSettings:
    mode: Literal["disabled", "offline", "online"] = "disabled"
    project: str = "cl_sweep"
    entity: str | None = None


@settings
class RunSettings:
    seed: Whole = 42
    output_dir: Folder
    study: Annotated[str, AfterValidator(folder_name)] = "default"
    dry_run: bool = False
    tags: Tags = ()
    recipe: str
    stream: StreamSettings
    order: Count
    model: ModelSettings
    adapter: Literal["lora", "dora", "rslora", "full"] = "lora"
    lora: LoraSettings
    data: DataSettings
    train: TrainSettings
    eval: EvalSettings
    # These four reach a run only through a method or schedule that refers to them, but are checked in any case.
    memory: MemorySettings
    replay: ReplaySettings
    clock: ClockSettings
    probe: ProbeSettings
    ema: EmaSettings
    method: MethodSettings
    schedule: ScheduleSettings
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
        if not self.tasks:
            raise UserError(f"Order {self.order} of stream={self.stream.name} has only held-out tasks. Train on one.")
        if self.adapter == "full" and self.model.quantization:
            raise UserError(
                "adapter=full cannot train quantised weights. Leave out model.quantization, or the adapter."
            )
        method, schedule = self.method, self.schedule
        if schedule.algorithm and not (method.memory and schedule.replay):
            raise UserError(f"method={method.name} has a schedule, so it needs `memory` and `replay` too.")
        probes_holdout = schedule.probe and schedule.probe.source == "heldout"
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
                    f"eval.split=holdout would evaluate all of data.holdout={self.data.holdout}, and leave no row for "
                    "the probes. Set eval.limit below it."
                )

    @property
    def tasks(self) -> tuple[str, ...]:
        """Those that are trained on."""
        return tuple(task for task in self.stream.orders[self.order - 1] if task not in (self.stream.held_out or ()))

    @property
    def held_out(self) -> tuple[str, ...]:
        """Tuning has to do without them, since they have no rows but those that are evaluated in the end."""
        return () if self.eval.split == "holdout" else tuple(sorted(set(self.stream.held_out or ())))

    def splits_of(self, task: str) -> tuple[str, ...]:
        """The files of a built-in task that the run reads."""
        splits = ("train",) if self.eval.split == "holdout" else ("train", self.eval.split)
        return splits[1:] if task in self.held_out else splits

    def train_for(self, task: str) -> TrainSettings:
        return replace(self.train, epochs=(self.stream.epochs or {}).get(task, self.train.epochs))

    @property
    def shards(self) -> int:
        """The processes among which the run is split."""
        return max(1, self.launcher.gpu_count) if self.adapter == "full" else 1

    @property
    def study_dir(self) -> Path:
        return self.output_dir / self.study
