"""One choice for each key, composed by Hydra into a config and validated into settings."""

import copy
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from cl_sweep.config import MethodSettings, RunSettings, describe
from cl_sweep.errors import UserError, did_you_mean, first_line
from cl_sweep.provenance import PACKAGE
from cl_sweep.sweep.overrides import Choice

# Inside the package once installed, and beside it in a checkout.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
GROUPS = ("stream", "order", "cue", "lambda", "method", "model", "recipe", "launcher", "experiment")
METHOD_FIELDS = {field.name for field in fields(MethodSettings)}
RUN_SETTINGS = TypeAdapter(RunSettings)


class Composer:
    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        self.config_dirs = [folder.expanduser().resolve() for folder in config_dirs]
        for folder in self.config_dirs:
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder.")
            if str(folder) not in sys.path:
                sys.path.append(str(folder))  # for the modules that its files name by `_target_`
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def options(self, group: str) -> list[str]:
        return sorted(
            {path.stem for folder in (CONF, *self.config_dirs) for path in (folder / group).glob("[!.]*.yaml")}
        )

    def compose(self, choices: Sequence[Choice]) -> tuple[DictConfig, list[Choice]]:
        """The config, and the `method.` choices that its method has no key for."""
        groups = tuple(self._group_override(choice) for choice in choices if choice.key in GROUPS)
        # Composing is slow, so it is done once for each choice of groups, and plain keys are set on a copy.
        if groups not in self._composed:
            self._composed[groups] = self._compose_groups(groups)
        config = copy.deepcopy(self._composed[groups])
        unused = []
        with _explained():
            for choice in choices:
                if choice.key not in GROUPS and not _set_key(config, choice):
                    unused.append(choice)
        return config, unused

    def _group_override(self, choice: Choice) -> str:
        group, option = choice.key, str(choice.value)
        if choice.prefix == "~":
            raise UserError(f"The group {group} cannot be left out. Choose from {', '.join(self.options(group))}.")
        if group == "experiment" and choice.value is None:
            return "~experiment"
        if group in ("order", "lambda"):
            # Hydra takes only text as an option, and needs a config for it.
            number = _order(choice) if group == "order" else _lambda(choice)
            option = str(number)
            if option not in self.options(group):
                ConfigStore.instance().store(option, {group: number}, group=group, package="_global_")
        elif option not in self.options(group):
            options = self.options(group)
            raise UserError(
                f"There is no {group}={option}.{did_you_mean(option, options)} Choose from {', '.join(options)}."
            )
        return f"{group}={_quoted(option)}"

    def _compose_groups(self, groups: tuple[str, ...]) -> DictConfig:
        search_path = ",".join(_quoted(f"file://{folder}") for folder in self.config_dirs)
        GlobalHydra.instance().clear()
        with _explained(), initialize_config_dir(str(CONF), version_base="1.3"):
            config = compose("config", [*groups, f"hydra.searchpath=[{search_path}]"])
        OmegaConf.set_struct(config, False)
        return config


def resolve(config: DictConfig) -> dict[str, Any]:
    with _explained():
        resolved = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    resolved.pop("sweep", None)
    return resolved


def validate(resolved: dict[str, Any]) -> RunSettings:
    # `cue`, `lambda` and a method file's own keys have done their work by being interpolated.
    values = {key: value for key, value in resolved.items() if key not in ("cue", "lambda")}
    if isinstance(values.get("method"), dict):
        values["method"] = {key: value for key, value in values["method"].items() if key in METHOD_FIELDS}
    try:
        return RUN_SETTINGS.validate_python(values)
    except ValidationError as error:
        raise UserError(describe(error)) from error


def _set_key(config: DictConfig, choice: Choice) -> bool:
    """False for a key of some other method, which a sweep over several methods may well set."""
    key, known = choice.key, list(_keys(OmegaConf.to_container(config)))
    section, _, name = key.rpartition(".")
    # Only where something will check the name: + must not let a mistyped key through.
    may_add = section == "launcher.sbatch" or key == "method.label"
    may_add |= choice.prefix.startswith("+") and (
        f"{section}._target_" in known or (section == "method" and name in METHOD_FIELDS)
    )
    if key not in known and not may_add:
        if key.startswith("method."):
            return False
        hint = did_you_mean(key, [*known, *GROUPS]) or next(
            (f" Did you mean '{other}'?" for other in known if other.endswith(f".{name}")), ""
        )
        raise UserError(f"Unknown key '{key}'.{hint} See all keys with --cfg job.")
    if choice.prefix == "~":
        (OmegaConf.select(config, section) if section else config).pop(name, None)
    else:
        OmegaConf.update(config, key, choice.value)
    return True


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, child in node.items() if isinstance(node, dict) else ():
        yield f"{prefix}{name}"
        yield from _keys(child, f"{prefix}{name}.")


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _lambda(choice: Choice) -> float:
    number = _number(choice.value)
    if not 0 <= number < math.inf:
        raise UserError(f"lambda={choice.value} is not valid: it should be a number from 0 up, such as 0.5 or 2.")
    return int(number) if number.is_integer() else number


def _order(choice: Choice) -> int:
    number = _number(choice.value)
    if not number.is_integer() or number < 1:
        raise UserError(f"order={choice.value} is not valid: it should be a number from 1 up, or all with --multirun.")
    return int(number)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        raise UserError(f"A config file is not valid YAML: {' '.join(str(error).split())}.") from error
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        key = getattr(error, "full_key", None)
        cause = first_line(error.__cause__ if not str(error) and error.__cause__ else error)
        raise UserError(f"The config cannot be composed{f' at {key}' if key else ''}: {cause}.") from error
