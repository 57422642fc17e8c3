"""The training settings that may be tuned for each method, and so may differ within one table.

The model, the precision, the data and the evaluation are never among them.
"""

import json
from collections.abc import Sequence
from typing import Any

from cl_sweep.report.collect import bunch
from cl_sweep.report.finished import Run

# A key that is not listed here, such as train.limit, keeps runs in separate tables.
TUNABLE_IN_TRAIN = ("lr", "epochs", "batch_size", "warmup_steps", "weight_decay", "clip", "lr_schedule", "beta2")
# These are part of a method's own settings, so they never separate tables; they only get a column.
TUNABLE_IN_METHOD = (("memory", "fraction"), ("replay", "epochs"), ("replay", "lr_scale"))
# A sweep gets a set of tables for each setting, until there would be too many to read.
MAX_SETS_OF_TABLES = 12


def training_settings(run: Run) -> dict[str, Any]:
    """By their keys on the command line."""
    train = {f"train.{key}": value for key, value in run.setting.get("train", {}).items() if key in TUNABLE_IN_TRAIN}
    return train | {f"lora.{key}": value for key, value in run.setting.get("lora", {}).items()}


def tunable_settings(run: Run) -> dict[str, Any]:
    own = run.method_settings
    in_method = {f"{part}.{key}": own[part][key] for part, key in TUNABLE_IN_METHOD if key in own.get(part, ())}
    return training_settings(run) | in_method


def fixed_settings(run: Run) -> dict[str, Any]:
    train = {key: value for key, value in run.setting.get("train", {}).items() if key not in TUNABLE_IN_TRAIN}
    return run.setting | {"train": train, "lora": {}}


def method_key(run: Run) -> str:
    """A scores file has labels only."""
    return json.dumps(run.method_settings or run.label, sort_keys=True)


def training_key(run: Run) -> str:
    return json.dumps(training_settings(run), sort_keys=True)


def swept_methods(runs: Sequence[Run]) -> set[str]:
    """The keys of the methods that were run on one stream with several training settings."""
    alike = bunch(runs, lambda run: (run.stream, method_key(run)))
    return {method for (_, method), members in alike.items() if len(set(map(training_key, members))) > 1}


def may_share_tables(settings: Sequence[Sequence[Run]]) -> bool:
    """For sets of runs that differ in their training settings alone.

    In a plain sweep, all methods meet in one set. After tuning they do not, and separate tables could not compare them.
    """
    if len(settings) > MAX_SETS_OF_TABLES:
        return True
    by_stream = [bunch(runs, lambda run: run.stream) for runs in settings]
    for stream in {stream for of_setting in by_stream for stream in of_setting}:
        met = [set(map(method_key, of_setting.get(stream, ()))) for of_setting in by_stream]
        if set.union(*met) not in met:
            return True
    return False
