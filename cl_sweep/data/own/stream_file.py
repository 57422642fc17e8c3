"""The keys of the user's stream, in its YAML file or typed. config/stream.py checks the values that a task gets."""

import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from cl_sweep.config.fields import as_list, describe
from cl_sweep.config.stream import DatasetSettings
from cl_sweep.data.yaml_file import NULLS, read_yaml
from cl_sweep.errors import UserError, did_you_mean

Name = Annotated[str, AfterValidator(lambda name: unicodedata.normalize("NFC", name))]


class ReadingKeys(BaseModel):
    """These stand for all tasks, or for one."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    instruction: Any = None
    metric: Any = None
    input: Any = None
    template: Any = None
    output: Any = None
    encoding: Any = None
    quotes: Any = None
    choice_answer: Any = None

    @model_validator(mode="before")
    @classmethod
    def _known_and_set(cls, given: Any) -> Any:
        if not isinstance(given or {}, dict):
            raise ValueError("should hold keys and values, such as `path: FOLDER`")
        for key in given or {}:
            if key not in cls.model_fields:
                known = list(cls.model_fields)
                raise ValueError(f"the key '{key}' is unknown.{did_you_mean(key, known)} Known: {', '.join(known)}")
        # An empty instruction means "none"; any other empty value means "not set".
        return {
            key: value
            for key, value in (given or {}).items()
            if value not in (None, *NULLS) and (value != "" or key == "instruction")
        }

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


def _dataset_by_path(source: Any) -> Any:
    return {"path": source} if isinstance(source, str) else source


def _tasks_by_name(tasks: Any) -> Any:
    if not (isinstance(tasks, list) and all(isinstance(task, dict) and "name" in task for task in tasks)):
        return tasks
    by_name = {str(task["name"]): {key: value for key, value in task.items() if key != "name"} for task in tasks}
    if len(by_name) < len(tasks):
        raise ValueError("two tasks have the same name. Rename one")
    return by_name


class TaskKeys(ReadingKeys):
    path: str | None = None
    dataset: Annotated[DatasetSettings, BeforeValidator(_dataset_by_path)] | None = None
    train: str | None = None
    dev: str | None = None
    test: str | None = None


class StreamKeys(ReadingKeys):
    source: str | None = None
    path: str | None = None
    name: str | None = None
    orders: Any = None
    held_out: Annotated[list[Name], BeforeValidator(as_list)] = []
    epochs: dict[Name, Any] | None = None
    tasks: Annotated[dict[Name, TaskKeys], BeforeValidator(_tasks_by_name)] = {}


def stream_keys(given: Any, file: Path | None = None) -> StreamKeys:
    try:
        return StreamKeys.model_validate(given)
    except ValidationError as error:
        raise UserError((f"{file}: " if file else "") + describe(error, within="stream")) from error


def read_stream_file(path: Path) -> StreamKeys:
    return stream_keys(read_yaml(path) or {}, path)
