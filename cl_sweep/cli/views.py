"""What --cfg and --info show."""

import io
import logging
from contextlib import redirect_stdout
from typing import Any

from omegaconf import Container, OmegaConf

from cl_sweep.compose.composer import Composer
from cl_sweep.compose.files import PRIMARY, explained
from cl_sweep.compose.grid import Point
from cl_sweep.console import show
from cl_sweep.errors import UserError

FILES = ("searchpath", "defaults-tree", "defaults")
INFO = {"all": ("plugins", *FILES), "config": FILES, **{part: (part,) for part in ("plugins", *FILES)}}


def config_text(point: Point, kind: str, package: str | None, resolve: bool) -> str:
    composed = point.composed
    config = composed.config.copy()
    if kind != "job":
        config.hydra = OmegaConf.merge(composed.hydra, config.hydra, {"sweep": {"subdir": "${study}"}})
        for key, value in composed.hydra_settings.items():
            if not key.startswith(("hydra.sweeper.params.", "hydra.run.", "hydra.sweep.")):
                OmegaConf.update(config, key, value)
    with explained():
        values: Any = OmegaConf.to_container(config, resolve=resolve)
    shown = OmegaConf.create({key: value for key, value in values.items() if kind in ("all", _kind_of(key))})
    if package in (None, "_global_"):
        return OmegaConf.to_yaml(shown)
    *path, name = str(package).split(".")
    parent = OmegaConf.select(shown, ".".join(path), throw_on_resolution_failure=False)
    if not OmegaConf.is_dict(parent) or name not in parent.keys():  # noqa: SIM118 (`in` would resolve the value)
        raise UserError(f"--cfg {kind} has no package '{package}'. Leave out --package to see what it has.")
    part = dict(parent.items_ex(resolve=False))[name]
    return f"# @package {package}\n{OmegaConf.to_yaml(part)}" if isinstance(part, Container) else f"{part}\n"


def _kind_of(key: str) -> str:
    return "hydra" if key == "hydra" else "job"


def show_info(composer: Composer, point: Point, what: str) -> None:
    """Hydra prints through the root logger, and adds a handler to it each time."""
    root, hydras = logging.getLogger(), logging.getLogger("hydra")
    handlers, root_level, hydras_level = root.handlers, root.level, hydras.level
    hydras.setLevel(logging.NOTSET)
    try:
        with explained(), composer.files.hydra() as hydra, redirect_stdout(io.StringIO()) as printed:
            for part in INFO[what]:
                root.handlers = []
                hydra.show_info(part, PRIMARY, list(point.composed.groups))
    finally:
        root.handlers = handlers
        root.setLevel(root_level)
        hydras.setLevel(hydras_level)
    show(printed.getvalue(), end="")
    if what in ("all", "config"):  # Hydra's own would lack the keys that were typed
        show(f"\nConfig\n******\n{config_text(point, 'job', None, resolve=False)}", end="")
