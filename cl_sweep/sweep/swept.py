"""The settings in which some runs differ, and which their folders' names do not show."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import yaml

from cl_sweep.store.folder import RunFolder
from cl_sweep.store.identity import HASH_LENGTH
from cl_sweep.store.planned import PlannedRun

Config = Mapping[str, Any]
Values = dict[str, str]  # by key, as each would be typed

COMMON_SECTIONS = ("model", "lora", "data", "train", "eval")
# These reach only the methods that use them, so they are compared among the runs of one method.
METHODS_SECTIONS = ("lambda", "memory", "replay", "clock", "probe", "ema", "method", "schedule", "cue", "stream")
NO_SETTINGS = ("method.label", "schedule.label", "data.mirror", "data.cache_dir")
LONGEST_VALUE = 40


def swept_values(configs: Mapping[RunFolder, Config]) -> dict[RunFolder, str]:
    """Runs are compared within a study, recipe and model, since those change many keys at once."""
    values = {folder: dict(_settings(config)) for folder, config in configs.items() if config}
    shown: dict[RunFolder, Values] = {folder: {} for folder in configs}

    def show_differences(alike: Callable[[RunFolder], Hashable], may_show: Callable[[str], bool]) -> None:
        groups = defaultdict(list)
        for folder in values:
            groups[alike(folder)].append(folder)
        for folders in groups.values():
            for key in filter(may_show, dict.fromkeys(key for folder in folders for key in values[folder])):
                having = [folder for folder in folders if key in values[folder]]
                if len({values[folder][key] for folder in having}) > 1:
                    for folder in having:
                        shown[folder][key] = values[folder][key]

    def setting(folder: RunFolder) -> Hashable:
        return folder.path.parent, configs[folder].get("recipe"), values[folder].get("model.path")

    def method(folder: RunFolder) -> Hashable:
        return setting(folder), values[folder].get("method.name"), values[folder].get("schedule.name")

    def appearance(folder: RunFolder) -> Hashable:
        return folder.path.parent, folder.path.name[:-HASH_LENGTH], tuple(shown[folder].items())

    show_differences(setting, lambda key: _is_typed(key) and key.startswith(COMMON_SECTIONS))
    show_differences(method, _is_typed)
    show_differences(appearance, lambda key: True)
    return {folder: " ".join(f"{key}={_short(text)}" for key, text in own.items()) for folder, own in shown.items()}


def titles(runs: Sequence[PlannedRun]) -> dict[RunFolder, str]:
    """Each run's name, with its swept values."""
    swept = swept_values(configs_of(runs))
    return {run.folder: f"{run.name}  {swept[run.folder]}".rstrip() for run in runs}


def configs_of(runs: Sequence[PlannedRun]) -> dict[RunFolder, Config]:
    return {run.folder: run.resolved for run in runs}


def stored_config(folder: RunFolder) -> Config:
    """Empty where there is none, as in an exported run."""
    try:
        config = yaml.load(folder.config_path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}


def as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _settings(config: Config) -> Iterator[tuple[str, str]]:
    for section in (*COMMON_SECTIONS, *METHODS_SECTIONS):
        if section in config:
            yield from ((key, text) for key, text in _leaves(config[section], section) if key not in NO_SETTINGS)


def _leaves(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _leaves(child, f"{key}.{name}")
    else:
        yield key, as_typed(node)


def _is_typed(key: str) -> bool:
    """Other keys mostly repeat one of these, or the name: method.schedule.mixer.weight is lambda again."""
    return key.count(".") <= 1 and not key.startswith(("stream.", "cue."))


def _short(text: str) -> str:
    text, half = " ".join(text.split()), LONGEST_VALUE // 2
    return text if len(text) <= LONGEST_VALUE else f"{text[: half - 2]}..{text[-half:]}"
