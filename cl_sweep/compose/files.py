"""The YAML files that Hydra finds and composes: ours, and those in the user's folders."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cl_sweep.compose import hydra_keys, method_files
from cl_sweep.config.fields import default_values
from cl_sweep.config.run import RunSettings
from cl_sweep.errors import UserError, did_you_mean, first_line
from cl_sweep.files import user_path
from cl_sweep.provenance import PACKAGE
from cl_sweep.store.differences import flatten
from cl_sweep.store.migrate import todays_config

# Inside the package once installed, and beside it in a checkout.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
PRIMARY = "cl_sweep_main"
FILLED_BY_HYDRA = ("runtime", "overrides", "searchpath", "job.override_dirname", "job.config_name")


@dataclass(frozen=True)
class Merged:
    config: DictConfig
    hydra: dict[str, Any]  # Hydra's own node
    hydra_settings: dict[str, Any]  # by key, what the files have changed in it


class ConfigFiles:
    def __init__(self, folders: Sequence[Path], config_name: str | None) -> None:
        self.folders = [user_path(folder).resolve() for folder in folders]
        for folder in self.folders:
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder.")
            if str(folder) not in sys.path:
                sys.path.append(str(folder))  # for the modules that its files name by `_target_`
        self.primary = self._find(config_name) if config_name else CONF / "config.yaml"
        with explained():
            self.main: Any = OmegaConf.to_container(OmegaConf.load(self.primary)) if config_name else _our_config()
        if not isinstance(self.main, dict):
            raise UserError(f"{self.primary} should hold keys, and not a list.")
        self.is_composed = "defaults" not in self.main  # as what --cfg job prints
        self.is_resolved = self.is_composed and "${" not in str(self.main)  # as a run's config.yaml
        if self.is_resolved:
            self.main = todays_config(self.main)
        self.started = datetime.now()

    @property
    def has_own_primary(self) -> bool:
        return self.primary != CONF / "config.yaml"

    def options(self, group: str) -> list[str]:
        return sorted({path.stem for folder in (CONF, *self.folders) for path in (folder / group).glob("[!.]*.yaml")})

    def merge(self, groups: Sequence[str]) -> Merged:
        with explained(), self.hydra() as app:
            config: Any = compose(PRIMARY, list(groups), return_hydra_config=True)
            own = self._file(f"method/{config.hydra.runtime.choices.get('method')}")
            if own and not own.is_relative_to(CONF) and "defaults" in OmegaConf.load(own):
                included = app.config_loader.compute_defaults_list(PRIMARY, list(groups), RunMode.RUN).defaults
                paths = filter(None, (self._file(it.config_path) for it in included if it.package == "method"))
                method_files.check_included([OmegaConf.load(path) for path in paths])
            defaults = _hydras_defaults()
        OmegaConf.set_struct(config, False)
        hydra: Any = OmegaConf.to_container(config.pop("hydra"), enum_to_str=True)
        if missing := [group for group in ("stream", "method", "model", "recipe", "launcher") if group not in config]:
            raise UserError(
                f"{self.primary} replaces our config, and has no {missing[0]}. "
                "To build on ours, begin it with `defaults: [cl_sweep, _self_]`."
            )
        with explained():
            config = OmegaConf.unsafe_merge(_our_defaults(), config)
            method_files.add_defaults(config)
        changed = {key: value for key, value in _settings(hydra) if (key, value) not in defaults}
        return Merged(config, hydra, changed)

    def register_resolvers(self) -> None:
        """In place of Hydra's own, whose `now` differs from run to run and whose `hydra` needs @hydra.main."""
        OmegaConf.register_new_resolver("now", self.started.strftime, replace=True)
        OmegaConf.register_new_resolver("hydra", _hydra_value, replace=True)

    @contextmanager
    def hydra(self, primary: DictConfig | None = None) -> Iterator[Any]:
        """Hydra, with our primary config under the name PRIMARY."""
        main = OmegaConf.create(primary or self.main)
        if OmegaConf.select(main, "hydra.searchpath"):
            raise hydra_keys.refusal("hydra.searchpath")
        # The user's folders come first, so that an option that a later release adds cannot displace one of theirs.
        # Hydra would put the primary config's folder before them, so that config is handed over without its folder.
        OmegaConf.update(main, "hydra.searchpath", [f"file://{folder}" for folder in (*self.folders, CONF)])
        GlobalHydra.instance().clear()
        # This module holds no config. `initialize` would look through all modules for its caller, which is slow.
        with initialize_config_module("cl_sweep.compose", job_name="cl_sweep", version_base="1.3"):
            store = ConfigStore.instance()
            store.store(PRIMARY, main)
            store.store("cl_sweep", _our_config())
            for name, node in hydra_keys.stock_launchers().items():
                store.store(name, node, group="hydra/launcher", provider="cl_sweep")
            yield GlobalHydra.instance().hydra

    def _file(self, name: str) -> Path | None:
        paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in (*self.folders, CONF))
        return next(filter(Path.is_file, paths), None)

    def _find(self, name: str) -> Path:
        if path := self._file(name := name.removesuffix(".yaml")):
            return path
        raise UserError(
            f"There is no {name}.yaml for --config-name.{did_you_mean(name, self.options(''))} "
            "Name its folder with --config-dir."
        )


@cache
def _our_config() -> Any:
    return OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))


@cache
def _our_defaults() -> Any:
    """Beneath every config, so that a user's copy of ours, or a run's, goes on working when a release adds a key."""
    sections = {field.name: default_values(field.type) for field in fields(RunSettings)}  # type: ignore[arg-type]
    values = {name: keys for name, keys in sections.items() if keys and name not in ("stream", "method", "schedule")}
    ours: Any = OmegaConf.merge(default_values(RunSettings), values, _our_config())
    del ours["defaults"]
    return OmegaConf.to_container(ours)


@cache
def _hydras_defaults() -> list[tuple[str, Any]]:
    return _settings(OmegaConf.to_container(compose(return_hydra_config=True).hydra, enum_to_str=True))


def _settings(node: Any) -> list[tuple[str, Any]]:
    filled = tuple(f"hydra.{key}." for key in FILLED_BY_HYDRA)
    return [(key, value) for key, value in flatten(node, "hydra.").items() if not f"{key}.".startswith(filled)]


def _hydra_value(key: str, *, _root_: DictConfig) -> Any:
    if (value := OmegaConf.select(_root_, f"hydra.{key}")) is None:
        raise ValueError(f"${{hydra:{key}}} has no value here. There are job.name, runtime.cwd and runtime.choices")
    return value


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        raise UserError(f"A config file is not valid YAML: {' '.join(str(error).split())}.") from error
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        if isinstance(error, MissingConfigException) and (plugin := re.search(r"'hydra/(\w+)/", first_line(error))):
            raise hydra_keys.refusal(f"hydra.{plugin[1]}._target_") from error
        key = getattr(error, "full_key", None)
        cause = first_line(error.__cause__ if not str(error) and error.__cause__ else error)
        if advice := re.search(r"To (append|override|delete) .*", str(error)):
            cause += f". {advice[0].rstrip('.')}"
        raise UserError(f"The config cannot be composed{f' at {key}' if key else ''}: {cause}.") from error
