"""The types of value that a setting can have, and the message for a value of another type."""

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, dataclass_transform

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, WrapValidator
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


def _blocks(typed: Any, validate: Callable[[Any], float]) -> float:
    value = validate(typed)
    if (value > 1 and not value.is_integer()) or str(typed) == "1.0":  # which could mean one block, or all
        raise ValueError("should be a whole number such as 6, a share below 1, or null for all blocks")
    return int(value) if value >= 1 else value


def folder_name(name: str) -> str:
    if not name.strip() or "/" in name or name.startswith("."):
        raise ValueError("should be the name of one folder, with no '/' and no leading '.'")
    return name


def _absolute(path: Path) -> Path:
    # Jobs and workers may start in another folder.
    return user_path(path).resolve()


def address_or_folder(mirror: str | None) -> str | None:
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
Blocks = Annotated[Positive, WrapValidator(_blocks)]
Share = Annotated[float, Field(ge=0, le=1), Number]
Folder = Annotated[Path, AfterValidator(_absolute)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Tag = Annotated[str, Field(min_length=1, max_length=64)]  # W&B's limit
Tags = Annotated[tuple[Tag, ...], BeforeValidator(lambda value: () if value is None else as_list(value))]
Ladder = Annotated[Literal["doubling"] | tuple[float, ...], BeforeValidator(_ladder)]
Part = dict[str, Any]  # a `_target_` and its arguments


def default_values(cls: type) -> dict[str, Any]:
    """Of a dataclass, those that a config can hold, so that no file need repeat them."""
    found = {}
    for field in fields(cls) if is_dataclass(cls) else ():
        value = field.default if field.default_factory is MISSING else field.default_factory()
        if field.init and _is_plain(value):
            found[field.name] = value
    return found


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or value == {} or type(value) in (bool, int, float, str)


def validated(hint: Any, value: Any, key: str) -> Any:
    try:
        # In a list, since pydantic takes no config for a type that has its own.
        return TypeAdapter(list[hint], config=STRICT | {"arbitrary_types_allowed": True}).validate_python([value])[0]
    except ValidationError as error:
        raise UserError(describe(error, within=key, skip=1)) from error


def describe(error: ValidationError, within: str = "", skip: int = 0) -> str:
    """The first fault of a validation, as one line in the user's own keys."""
    fault = error.errors()[0]
    key = ".".join(map(str, [within, *fault["loc"][skip:]])).lstrip(".")
    if fault["type"].startswith("unexpected_keyword"):
        return f"Unknown key '{key}'. See the keys with --cfg job."
    if fault["type"].startswith("missing"):
        return f"The key '{key}' is missing."
    reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key}={fault['input']} is not valid: it {reason}." if reason.startswith("should") else f"{key}: {reason}."
