"""The DataFrame that users get in Python, with a column for each setting in which their runs differ."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
import yaml

from cl_sweep.report.reading import read_folders
from cl_sweep.report.runs import as_frame, records
from cl_sweep.store.differences import differing_keys, flatten
from cl_sweep.store.folder import RunFolder

COLUMNS = ["stream", "method", "order", "seed", "op", "bwt", "folder", "label"]
# The sections of a config that can change a result, beside those that have a column in any case.
COMMON_SECTIONS = ("model", "lora", "data", "train", "eval")
METHODS_SECTIONS = ("memory", "replay", "clock", "probe", "ema", "lambda", "method", "schedule")
NO_SETTINGS = ("method.name", "method.label", "schedule.name", "schedule.label", "data.mirror", "data.cache_dir")


def results_frame(folders: Sequence[RunFolder]) -> pd.DataFrame:
    found, problems = read_folders(folders)
    sources: dict[str, str] = {}
    for run in found:
        if (first := sources.setdefault(run.hash, run.source)) != run.source:
            problems.append(f"Duplicate: {run.source} is the same run as {first}. Each has a row.")
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    if not found:
        return pd.DataFrame(columns=COLUMNS).astype({"op": float, "bwt": float})

    runs = as_frame(found)
    frame = runs.assign(folder=runs["source"])[COLUMNS].astype({"order": int, "seed": int})
    if runs["fwt"].notna().any():
        frame["fwt"] = runs["fwt"]
    settings = [_settings(run) for run in records(runs)]
    # Such a key mostly repeats another, as method.schedule.mixer.weight does lambda. It has to tell runs apart.
    keys = differing_keys(settings)
    deep = [key for key in keys if key.count(".") > 1 or key.endswith(("._target_", ".path", ".fingerprint"))]
    shown = [key for key in keys if key not in deep and (key != "schedule" or runs["is_combined"].any())]
    for key in deep:
        alike = runs.groupby(["method", pd.Series([repr(list(map(own.get, shown))) for own in settings])])
        if any(key in differing_keys([settings[at] for at in members.index]) for _, members in alike):
            shown.append(key)
    frame = frame.join(pd.DataFrame(settings, columns=shown))
    return frame.assign(tags=runs["tags"]) if any(runs["tags"]) else frame


def _settings(run: Any) -> dict[str, Any]:
    try:
        config = dict(yaml.safe_load(run.folder.config_path.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):  # an exported run has its identity only
        method = json.loads(run.method_settings)
        config = json.loads(run.setting) | json.loads(run.training) | {"lambda": run.summary.get("lambda")}
        config["method"] = method.pop("algorithm", {}) | method
    values = {"schedule": run.schedule or "none", "model": run.model, "recipe": run.recipe}
    values |= {"cue": run.summary["cue"]} if "cue" in run.summary else {}
    for key, value in flatten(config).items():
        is_set = value is not None or "." in key
        if is_set and key.partition(".")[0] in (*COMMON_SECTIONS, *METHODS_SECTIONS) and key not in NO_SETTINGS:
            values[key] = tuple(value) if isinstance(value, list) else value  # so that pandas can group by it
    return values
