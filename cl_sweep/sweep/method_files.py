"""The two axes of a run, `method` and `schedule`, from their files to one method's settings."""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from cl_sweep.config.method import ADVICE_KEYS, FILE_KEYS, TIMING_KEYS, TRAINING_KEYS
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.methods import Method
from cl_sweep.train.hyperparameters import defaults, hyperparameters
from cl_sweep.train.plugins import locate

GROUPS = ("method", "schedule")
SECTIONS = {
    **{key: f"Write `{key}: ${{{key}}}`" for key in ("memory", "replay", "probe")},
    "schedule": "Leave it out and type schedule=NAME, or give it a `_target_`",
}


def add_defaults(config: DictConfig) -> None:
    """A field of the method's class is a key of the config, whether or not the file repeats it."""
    method = config.get("method")
    if isinstance(method, DictConfig) and method.get("_target_"):
        keys = set(method)
        method.merge_with({name: value for name, value in defaults(method["_target_"]).items() if name not in keys})


def check_own_keys(group: str, written: Any) -> None:
    """A file may have keys of its own, but one that is no field and that nothing refers to is a slip."""
    known = {*FILE_KEYS, "_target_", *(hyperparameters(written["_target_"]) if written.get("_target_") else ())}
    for key in written.keys() - known:
        if not re.search(rf"\.{re.escape(str(key))}\b[^{{}}]*\}}", str(written)):
            hint = did_you_mean(str(key), known)
            if written.get("_target_") and hasattr(locate(written["_target_"]), str(key)):
                hint = f" To make it a field of the class, give it a type, as in `{key}: float = 1.0`."
            raise UserError(f"The {group} file's key '{key}' is unknown, and no ${{{group}.{key}}} uses it.{hint}")


def key_meant(config: DictConfig, key: str) -> str | None:
    """Where a typed key goes once a schedule has replaced the method's own timing. None if it has no effect."""
    section, _, name = key.partition(".")
    if name in ("passes", "match") and section in GROUPS:
        timing = config.get("schedule") if config.get("schedule") and not config.method.get("joint") else config.method
        # Only a file that lists the key has a schedule that spends a budget, unless that is a plug-in.
        target = str(OmegaConf.select(timing, "schedule._target_") or "cl_sweep.")
        if name not in timing.keys() and target.startswith("cl_sweep."):  # noqa: SIM118 (`in` hides a missing value)
            return None
    if section != "method" or not config.get("schedule") or config.method.get("joint"):
        return key
    only_times = not _changes_training(config.method) and name.partition(".")[0] not in TRAINING_KEYS
    if name in ("passes", "match") or (only_times and name == "label"):
        return f"schedule.{name}"
    return None if only_times or name.partition(".")[0] in TIMING_KEYS or _only_times(config.method, name) else key


def _only_times(method: DictConfig, name: str) -> bool:
    """For a file's own key, such as FOREVER's days."""
    written: Any = OmegaConf.to_container(method)
    users = {key for key, value in written.items() if f"${{method.{name}}}" in str(value)}
    is_a_field = written.get("_target_") and name in hyperparameters(written["_target_"])
    return bool(users) and users <= set(TIMING_KEYS) and not is_a_field


def source_of(config: DictConfig, key: str) -> str:
    """A part's key that only repeats another sets that one, so that the config holds one value and not two."""
    if not key.startswith(GROUPS) or key.count(".") < 2:
        return key
    written: Any = OmegaConf.to_container(config)
    group, value = written.get(key.partition(".")[0]), written
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    reference = re.fullmatch(r"\$\{(\.*)([\w.]+)\}", str(value))
    if not reference or str(group).count(reference[0]) > 1:
        return key
    dots, path = reference.groups()
    source = ".".join([*key.split(".")[: -len(dots)], path])
    return key if OmegaConf.is_dict(OmegaConf.select(config, source)) else source


def combine(method: dict[str, Any], schedule: Any) -> dict[str, Any]:
    """The values of MethodSettings. A file's other keys have done their work by being interpolated."""
    if schedule is not None and (not isinstance(schedule, dict) or _changes_training(schedule)):
        raise UserError("A schedule's file only times replay passes. Put one that changes training in method/.")
    # Joint training has no earlier task to replay.
    if schedule is None or method.get("joint"):
        return _settings(method)
    # So `method=none schedule=gate` is the run `method=gate`.
    if not _changes_training(method):
        return _settings(schedule)
    values = {key: value for key, value in _settings(method).items() if key not in TIMING_KEYS}
    if not (schedule.get("schedule") or method.get("schedule")):
        return values  # schedule=none has nothing to take away
    return values | {
        **{key: schedule.get(key) for key in TIMING_KEYS},
        "memory": method.get("memory") or schedule.get("memory"),
        "added_schedule": {"name": schedule.get("name"), "label": schedule.get("label")},
    }


def add_options(method: dict[str, Any], ema: Any) -> None:
    """Those that any method can have. Where one changes nothing, the run is the one without it."""
    if isinstance(ema, dict) and ema.get("decay"):
        method["ema"] = ema
    cls = locate(method["algorithm"]["_target_"]) if "algorithm" in method else Method
    if (method.get("memory") or {}).get("rule") == "balanced" and cls.remember is Method.remember:
        method["memory"] = method["memory"] | {"rule": None}


def reset_idle_keys(method: dict[str, Any]) -> None:
    """A part that is given a whole section may not read all of it. The rest is hashed as recipe=paper has it."""
    schedule, penalty = method.get("schedule") or {}, method.get("penalty") or {}
    if method.get("probe") and "probe" not in schedule:  # only a schedule standardises
        method["probe"] = method["probe"] | {"std_floor": 1e-3, "clip": 3.0}
    if method.get("added_schedule") and penalty.get("_target_") == "cl_sweep.replay.ForeverPenalty":
        method["penalty"] = penalty | {"clock": penalty["clock"] | {"speed": 1.0}}
    if not (schedule or method.get("replay")):
        method |= {"passes": None, "match": None, "probe": None}


def is_replaced(resolved: dict[str, Any]) -> bool:
    """Whether the method was a schedule and no more, so that nothing of it is left."""
    method, schedule = resolved["method"], resolved.get("schedule")
    is_a_schedule = method.get("schedule") and not _changes_training(method)
    return bool(is_a_schedule and schedule and schedule.get("name") != method.get("name"))


def without_advice(resolved: dict[str, Any]) -> dict[str, Any]:
    """As a run's folder and W&B record the config, where these keys would look like settings that were swept."""
    files = {group: resolved[group] for group in GROUPS if isinstance(resolved.get(group), dict)}
    return resolved | {
        group: {key: value for key, value in file.items() if key not in ADVICE_KEYS} for group, file in files.items()
    }


def _changes_training(file: Any) -> bool:
    return any(file.get(key) for key in TRAINING_KEYS)


def _settings(file: dict[str, Any]) -> dict[str, Any]:
    for key, way in SECTIONS.items():
        if not isinstance(file.get(key), dict | None):
            raise UserError(f"`{key}: {file[key]}` in the file of {file.get('name')} is not valid. {way}.")
    values = {key: value for key, value in file.items() if key in FILE_KEYS}
    if target := file.get("_target_"):
        values["algorithm"] = {"_target_": target} | {
            name: file[name] for name in hyperparameters(target) if name in file
        }
    return values
