"""The settings of a stream, and of each of the user's own tasks."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from cl_sweep.config.fields import Count, Names, settings, text_encoding
from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import PERPLEXITY, find_scorer


def _metric(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() != {"_target_"}:
            raise ValueError("should be a metric's name, or have the one key `_target_`")
        value = value["_target_"]
    if value != PERPLEXITY:
        find_scorer(str(value))
    return value


@settings
class DatasetSettings:
    path: str
    name: str | None = None
    revision: str | None = None


@settings
class ReadingSettings:
    """These may be set for all tasks, or for one."""

    instruction: str | None = None
    metric: Annotated[str, BeforeValidator(_metric)] | None = None
    input: str | None = None
    template: str | None = None
    output: str | None = None
    encoding: Annotated[str, AfterValidator(text_encoding)] = "utf-8-sig"
    separator: Literal["comma", "semicolon", "tab", "bar"] | None = None  # by default, as the file's suffix says
    quotes: bool | None = None
    choice_answer: Literal["from_0", "from_1", "text"] | None = None


@settings
class OwnTaskSettings(ReadingSettings):
    files: dict[str, tuple[Path, ...]] = Field(default_factory=dict)
    labels_file: Path | None = None
    dataset: DatasetSettings | None = None
    splits: dict[str, str] = Field(default_factory=dict)  # the dataset's own names for them

    def __post_init__(self) -> None:
        if self.input and self.template:
            raise UserError("A task takes its input from one column (`input`) or from a `template`. Set only one.")


@settings
class StreamSettings:
    name: str
    source: Literal["long_sequence", "olora", "superni", "trace", "demo", "files"]
    tasks: dict[str, OwnTaskSettings] = Field(default_factory=dict)
    orders: Annotated[tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...], Field(min_length=1)]
    held_out: Names | None = None  # evaluated, and never trained on
    epochs: dict[str, Count] | None = None  # by task, in place of train.epochs
    unread: tuple[str, ...] = ()  # the data files in the user's folders that belong to no task
