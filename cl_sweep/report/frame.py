"""The DataFrame that users get in Python, with a column for each setting in which their runs differ."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from cl_sweep.errors import UserError
from cl_sweep.report.reading import read_folders
from cl_sweep.report.runs import as_frame, records
from cl_sweep.store.differences import swept_keys, typed_settings
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.migrate import todays_config

COLUMNS = ["stream", "method", "order", "seed", "op", "bwt", "folder", "label"]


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
    # A nested key, such as FOREVER's method.replay.closing, counts only if it tells runs of one method apart.
    methods = runs.groupby(["method", "schedule"]).indices.values()
    within_methods = {key for rows in methods for key in swept_keys([settings[row] for row in rows])}
    shown = [key for key in swept_keys(settings) if key.count(".") < 2 or key in within_methods]
    shown = [key for key in shown if key != "schedule" or runs["is_combined"].any()]
    frame = frame.join(pd.DataFrame(settings, columns=shown))
    return frame.assign(tags=runs["tags"]) if any(runs["tags"]) else frame


def _settings(run: Any) -> dict[str, Any]:
    if not (config := run.folder.read_config()):  # an exported run has its identity only
        method = json.loads(run.method_settings)
        config = json.loads(run.setting) | json.loads(run.training) | {"lambda": run.summary.get("lambda")}
        config["method"] = method.pop("algorithm", {}) | method
    else:
        with suppress(UserError):
            config = todays_config(config)  # with the values that keys had before they were added
    values = {"schedule": run.schedule or "none", "model": run.model, "recipe": run.recipe}
    values |= {"cue": run.summary["cue"]} if "cue" in run.summary else {}
    # As tuples, so that pandas can group by them.
    return values | {key: tuple(it) if isinstance(it, list) else it for key, it in typed_settings(config).items()}
