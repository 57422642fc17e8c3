"""In which settings runs differ."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun

Settings = Mapping[str, Any]

COMMON_SECTIONS = ("model", "adapter", "lora", "data", "train", "eval")
# These reach only the methods that use them.
METHODS_SECTIONS = ("lambda", "memory", "replay", "clock", "probe", "ema", "method", "schedule")
NO_SETTINGS = (".name", ".label", "._target_", "data.mirror", "data.cache_dir")
LONGEST_VALUE = 40


def flatten(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def differing_keys(settings: Sequence[Settings], absent_is_null: bool = False) -> list[str]:
    """The keys that have more than one value, in the order in which they first appear.

    By default, a key is compared only among the settings that have it, since a method has no value for another's keys.
    """

    def differs(key: str) -> bool:
        values = (own.get(key) for own in settings if absent_is_null or key in own)
        return len({json.dumps(value, sort_keys=True, default=str) for value in values}) > 1

    return list(filter(differs, dict.fromkeys(key for own in settings for key in own)))


def typed_settings(config: Settings, sections: Sequence[str] = (*COMMON_SECTIONS, *METHODS_SECTIONS)) -> dict[str, Any]:
    """The keys of a run's config that can change its result, as they are typed."""
    values = {key: value for key, value in flatten(config).items() if value is not None or "." in key}
    return {key: values[key] for key in values if key.partition(".")[0] in sections and not key.endswith(NO_SETTINGS)}


def swept_keys(settings: Sequence[Settings]) -> list[str]:
    """The keys that differ, less those of a method that only repeat another, as method.weight does lambda."""

    def depth(key: str) -> int:
        return key.count(".") if key.startswith(("method.", "schedule.")) else 0

    def repeats(key: str, other: str) -> bool:
        return depth(other) < depth(key) and all(own[key] == own.get(other) for own in settings if key in own)

    keys = differing_keys(settings)
    return [key for key in keys if not any(repeats(key, other) for other in keys)]


def swept_values(folders: Sequence[RunFolder], planned: Sequence[PlannedRun] = ()) -> dict[RunFolder, str]:
    """What their names do not show. Runs are compared within a study, recipe and model, which change many keys."""
    known = {run.folder: run.resolved for run in planned}
    alike: dict[tuple[Any, ...], dict[RunFolder, Settings]] = defaultdict(dict)
    for folder in folders:
        config = flatten(known.get(folder) or folder.read_config())
        names = [config.get(key) for key in ("recipe", "model.path", "method.name", "schedule.name", "stream.name")]
        alike[folder.path.parent, *names[:2]][folder] = typed_settings(config, COMMON_SECTIONS)
        alike[folder.path.parent, *names][folder] = typed_settings(config, (*METHODS_SECTIONS, "stream"))
    shown: dict[RunFolder, list[str]] = {folder: [] for folder in folders}
    for group in alike.values():
        keys = swept_keys(list(group.values()))
        for folder, own in group.items():
            shown[folder] += [f"{key}={_short(as_typed(own[key]))}" for key in keys if key in own]
    return {folder: " ".join(words) for folder, words in shown.items()}


def titles(runs: Sequence[PlannedRun]) -> dict[RunFolder, str]:
    swept = swept_values([run.folder for run in runs], runs)
    return {run.folder: f"{run.name}  {swept[run.folder]}".rstrip() for run in runs}


def as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _short(text: str) -> str:
    text, half = " ".join(text.split()), LONGEST_VALUE // 2
    return text if len(text) <= LONGEST_VALUE else f"{text[: half - 2]}..{text[-half:]}"
