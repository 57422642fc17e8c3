"""Finished runs as one DataFrame, with a column for each setting in which they differ."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
import yaml

from cl_sweep.report.collect import bunch, flattened
from cl_sweep.report.finished import Run
from cl_sweep.report.folders import read_folders
from cl_sweep.store.folder import RunFolder

COLUMNS = ("stream", "method", "order", "seed", "op", "bwt", "folder", "label")
# The sections of a config that can change a result, beside those that have a column in any case.
SECTIONS = (
    "model",
    "lora",
    "data",
    "train",
    "eval",
    "memory",
    "replay",
    "clock",
    "probe",
    "ema",
    "lambda",
    "method",
    "schedule",
)
NO_SETTINGS = ("method.name", "method.label", "schedule.name", "schedule.label", "data.mirror", "data.cache_dir")


def results_frame(folders: Sequence[RunFolder]) -> pd.DataFrame:
    runs, problems = read_folders(folders)
    for first, *others in bunch(runs, lambda run: run.hash).values():
        problems += [
            f"Duplicate: {other.source} is the same run as {first.source}. Each has a row." for other in others
        ]
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    frame = pd.DataFrame(map(_row, runs), columns=list(COLUMNS)).astype({"op": float, "bwt": float})
    if any(run.measured["fwt"] is not None for run in runs):
        frame["fwt"] = pd.Series([run.measured["fwt"] for run in runs], dtype=float)
    settings = list(map(_settings, runs))
    for key in _swept_keys(runs, settings):
        frame[key] = [values.get(key) for values in settings]
    if any(run.tags for run in runs):
        frame["tags"] = [run.tags for run in runs]
    return frame


def _row(run: Run) -> tuple[Any, ...]:
    measures = run.measured
    return run.stream, run.method, int(run.order), int(run.seed), measures["op"], measures["bwt"], run.source, run.label


def _settings(run: Run) -> dict[str, Any]:
    assert run.folder is not None
    try:
        config = dict(yaml.safe_load(run.folder.config_path.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):  # an exported run has its identity only
        method = dict(run.method_settings)
        config = run.setting | {"method": method.pop("algorithm", {}) | method, "lambda": run.schedule.get("lambda")}
    keys = flattened({name: config[name] for name in SECTIONS if config.get(name) is not None})
    values = {".".join(map(str, path)): value for path, value in keys.items()}
    own_schedule = run.method if "schedule" in run.method_settings else "none"
    groups = {"schedule": run.added_schedule or own_schedule, "model": run.model, "recipe": run.recipe}
    if "cue" in run.schedule:
        groups["cue"] = run.schedule["cue"]
    return groups | {
        key: tuple(value) if isinstance(value, list) else value  # so that pandas can group by it
        for key, value in values.items()
        if key not in NO_SETTINGS
    }


def _swept_keys(runs: Sequence[Run], settings: Sequence[dict[str, Any]]) -> list[str]:
    def differs(key: str, among: Sequence[int]) -> bool:
        return len({json.dumps(settings[at][key], default=str) for at in among if key in settings[at]}) > 1

    everywhere = dict.fromkeys(key for values in settings for key in values)
    varying = [key for key in everywhere if differs(key, range(len(runs)))]
    if "schedule" in varying and not any(run.added_schedule for run in runs):
        varying.remove("schedule")  # it would repeat `method`
    chosen = [key for key in varying if not _may_repeat_another(key)]
    for key in filter(_may_repeat_another, varying):
        alike = bunch(range(len(runs)), lambda at: repr([runs[at].method, *map(settings[at].get, chosen)]))
        if any(differs(key, among) for among in alike.values()):
            chosen.append(key)
    return chosen


def _may_repeat_another(key: str) -> bool:
    """method.schedule.mixer.weight, for one, is lambda again. Such a key is shown only if it tells runs apart."""
    return key.count(".") > 1 or key.endswith(("._target_", ".path", ".fingerprint"))
