"""The files of the groups `method` and `schedule`, and how two of them make one run.

A file names a class by `_target_`, and its other keys are that class's fields or those below. A method's file may
name a Schedule, as `method=gate` does, or hold one of its own under `schedule`, as FOREVER's does.
`method=ewc+mix` has no file. Its node holds those of its methods, by the names that it lists under `combines`.
"""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from cl_sweep.config.fields import default_values
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.methods import Method
from cl_sweep.plugins.sources import locate
from cl_sweep.plugins.strategy import hyperparameters
from cl_sweep.replay import Schedule

File = dict[str, Any]

GROUPS = ("method", "schedule")
ADVICE_KEYS = ("default_grid", "relative_step_time")  # they change no run
METHOD_KEYS = ("name", "label", "joint", "memory", *ADVICE_KEYS)
TIMING_KEYS = ("replay", "probe", "passes", "match")
FILE_KEYS = (*METHOD_KEYS, *TIMING_KEYS, "schedule", "adapter")
COMBINED = "cl_sweep.methods.combined.Combined"


def add_defaults(config: DictConfig) -> None:
    """A field of the class is a key of the config, whether or not the file repeats it."""
    for file in (config.get(group) for group in GROUPS):
        if isinstance(file, DictConfig) and file.get("_target_"):
            given, defaults = set(file), default_values(_class_of(file))
            file.merge_with({name: value for name, value in defaults.items() if name not in given})


def combination(files: dict[str, File]) -> File:
    """From each method's file as it is written."""
    for name, file in files.items():
        if not issubclass(_class_of(file), Method):
            way = f" Type schedule={name}." if file.get("_target_") else ""
            raise UserError(f"{name} cannot be combined with a plus, as it has no way of training of its own.{way}")
    grids = [(it.pop("default_grid", "") or "").replace("method.", f"method.{name}.") for name, it in files.items()]
    more_time = sum((file.pop("relative_step_time", None) or 1) - 1 for file in files.values())
    return {
        "name": "+".join(files),
        "label": " + ".join(str(file.get("label") or name) for name, file in files.items()),
        "default_grid": " ".join(filter(None, grids)),
        "relative_step_time": 1 + max(0, more_time),
        "combines": list(files),
        **{name: _moved(file, name) for name, file in files.items()},
    }


def _moved(value: Any, name: str) -> Any:
    """With its references to its own keys leading to its new place."""
    if isinstance(value, dict):
        return {key: _moved(item, name) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, name) for item in value]
    return value.replace("${method.", f"${{method.{name}.") if isinstance(value, str) else value


def _parts(file: File) -> dict[str, File]:
    """Those of a combination. Any other file has none."""
    return {name: file[name] for name in file.get("combines") or ()}


def check_included(files: list[Any]) -> None:
    """Of the files that a method's file includes, the last `_target_` would silently replace the others."""
    targets = [target for file in files if isinstance(file, DictConfig) and (target := file.get("_target_"))]
    if len({issubclass(_class_of({"_target_": target}), Method) for target in targets}) > 1:
        raise UserError(
            "The method's file includes both a method and a schedule. Leave that out, and type schedule=NAME."
        )


def check_own_keys(group: str, written: File) -> None:
    """A file may have keys of its own, but one that is no field and that nothing refers to is a slip."""
    cls, parts = _class_of(written), _parts(written)
    for part in parts.values():
        check_own_keys(group, part)
    known = {*FILE_KEYS, "_target_", *hyperparameters(cls), "combines", *parts}
    for key in map(str, written.keys() - known):
        if not _users(key, written):
            is_untyped = hasattr(cls, key) and not callable(getattr(cls, key))
            hint = f" To make it a field, give it a type, as in `{key}: float = 1.0`." if is_untyped else ""
            hint = hint or did_you_mean(key, known)
            raise UserError(f"The {group} file's key '{key}' is unknown, and no ${{{group}.{key}}} uses it.{hint}")


def key_meant(config: DictConfig, key: str) -> str | None:
    """Where a typed key goes in a combination, or once a schedule has replaced a method's timing. None is nowhere."""
    group, _, name = key.partition(".")
    if group != "method" or not isinstance(config.method, DictConfig):
        return key
    method: Any = OmegaConf.to_container(config.method)
    # So that one key serves a sweep over ewc and ewc+mix, in either spelling.
    if method.get("name") not in method:
        name = name.removeprefix(f"{method.get('name')}.")
    owners = [own for own, part in _parts(method).items() if name in part and name not in method]
    if len(owners) > 1:
        raise UserError(f"{key} could mean {' or '.join(f'method.{own}.{name}' for own in owners)}. Type one of those.")
    key = ".".join([group, *owners, name])
    if not config.get("schedule") or method.get("joint"):
        return key
    if name in ("passes", "match") or (name == "label" and not _changes_training(method)):
        return f"schedule.{name}"
    if not _changes_training(method):
        return key if name in ("_target_", "joint") else None
    timing, users = {*TIMING_KEYS, "schedule"}, _users(name, method)
    only_times = users and users <= timing and name not in hyperparameters(_class_of(method))  # as FOREVER's days
    return None if only_times or name.partition(".")[0] in timing else key


def combine(resolved: dict[str, Any]) -> tuple[File, File]:
    """The values of MethodSettings and ScheduleSettings."""
    file, added = resolved["method"], resolved.get("schedule")
    if added is not None and (not isinstance(added, dict) or _changes_training(added)):
        raise UserError("A schedule's file only times replay passes. Put one that changes training in method/.")
    if added and not _changes_training(file):  # so `method=none schedule=gate` is the run `method=gate`
        file, added = added, None
    method, schedule = _split(file)
    if added and not method["joint"]:  # joint training has no earlier task to replay
        names, timing = _split(added)
        if timing["algorithm"] or schedule["replay"]:
            schedule = timing | {"name": names["name"], "label": names["label"]}
            method["memory"] = method["memory"] or names["memory"]

    # An option that changes nothing makes no new run.
    if isinstance(resolved.get("ema"), dict) and resolved["ema"].get("decay"):
        method["ema"] = resolved["ema"]
    classes = map(_class_of, _parts(file).values() or [file])
    remembers_as_usual = not method["algorithm"] or all(cls.remember is Method.remember for cls in classes)
    if remembers_as_usual and (method["memory"] or {}).get("rule") == "balanced":
        method["memory"] = method["memory"] | {"rule": None}
    return method, schedule


def is_replaced(resolved: dict[str, Any]) -> bool:
    """Whether the method was a schedule and no more, so that nothing of it is left."""
    method, added = resolved["method"], resolved.get("schedule")
    is_a_schedule = _split(method)[1]["algorithm"] and not _changes_training(method)
    return bool(is_a_schedule and added and added.get("name") != method.get("name"))


def without_advice(resolved: dict[str, Any]) -> dict[str, Any]:
    """As a run's folder and W&B record the config, where these keys would look like settings that were swept."""
    files = {group: resolved[group] for group in GROUPS if isinstance(resolved.get(group), dict)}
    return resolved | {
        group: {key: value for key, value in file.items() if key not in ADVICE_KEYS} for group, file in files.items()
    }


def _split(file: File) -> tuple[File, File]:
    for key in ("memory", "replay", "probe", "schedule"):
        if not isinstance(file.get(key), dict | None):
            way = "Leave it out and type schedule=NAME" if key == "schedule" else f"Write `{key}: ${{{key}}}`"
            raise UserError(f"`{key}: {file[key]}` in the file of {file.get('name')} is not valid. {way}.")
    method = {key: file.get(key) for key in METHOD_KEYS} | {"algorithm": None}
    schedule = {key: file.get(key) for key in TIMING_KEYS} | {"algorithm": file.get("schedule")}
    if parts := {name: _split(part) for name, part in _parts(file).items()}:
        method["algorithm"] = {"_target_": COMBINED} | {name: own["algorithm"] for name, (own, _) in parts.items()}
        memories = [own["memory"] for own, _ in parts.values() if own["memory"]]
        timings = [timing for _, timing in parts.values() if timing["replay"]]
        if len(timings) > 1 or any(memory != memories[0] for memory in memories):
            raise UserError(f"The methods of {file['name']} cannot be combined: each has its own memory or passes.")
        method["memory"], schedule = next(iter(memories), None), next(iter(timings), schedule)
    elif file.get("_target_"):
        cls = _class_of(file)
        values = method if issubclass(cls, Method) else schedule
        if values["algorithm"]:
            raise UserError(f"The file of {file.get('name')} has a Schedule as its `_target_`, and a `schedule` too.")
        values["algorithm"] = {key: file[key] for key in ("_target_", *hyperparameters(cls)) if key in file}
    if not schedule["algorithm"] and (schedule["passes"] or schedule["match"]):
        raise UserError(f"The file of {file.get('name')} has a budget of passes, but no schedule to spend it.")
    return method, schedule


def _class_of(file: Any) -> Any:
    cls = locate(str(file["_target_"])) if file.get("_target_") else Schedule
    if not (isinstance(cls, type) and issubclass(cls, Method | Schedule)):
        raise UserError(
            f"The `_target_` {file['_target_']} should be a subclass of cl_sweep.methods.Method or of "
            "cl_sweep.replay.Schedule."
        )
    if issubclass(cls, Method) and (taken := hyperparameters(cls).keys() & {*FILE_KEYS, "task", *vars(Method)}):
        raise UserError(f"{cls.__name__} has a field '{min(taken)}', which is a name that cl_sweep uses. Rename it.")
    return cls


def _changes_training(file: File) -> bool:
    return bool(file.get("joint") or file.get("combines")) or issubclass(_class_of(file), Method)


def _users(key: str, written: File) -> set[str]:
    """The keys of a file whose values refer to this one."""
    return {user for user, value in written.items() if re.search(rf"\.{re.escape(key)}\b[^{{}}]*\}}", str(value))}
