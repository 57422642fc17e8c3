"""A run's identity: all that determines its result, and nothing else."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from cl_sweep.config.run import RunSettings
from cl_sweep.store.migrate import LATER_KEYS, stored_method

# Raise this when a fix changes the results of all methods: finished runs then stop standing in for new ones.
PROTOCOL_VERSION = 1
HASH_LENGTH = 12


def run_identity(
    settings: RunSettings,
    checksums: dict[str, dict[str, str]],
    model_fingerprint: str,
    code: dict[str, Any],
    reference: dict[str, Any] | None,
    metric_code: dict[str, str],
    model_marks: dict[str, bool],
) -> dict[str, Any]:
    """`code` holds the checksums of the method's plug-ins and the versions of its classes, where it has any."""
    method = stored_method(_method(settings))
    if reference:
        # All else in the reference's identity is the same as here.
        method.pop("passes", None)
        method["match"] = reference["method"]
    data, epochs = settings.data, {task: settings.train_for(task).epochs for task in settings.tasks}
    identity = {
        "protocol_version": PROTOCOL_VERSION,
        "seed": settings.seed,
        "tasks": [{"name": task, "checksums": checksums[task]} for task in settings.tasks],
        "model": {
            "fingerprint": model_fingerprint,
            "precision": settings.model.precision,
            "chat_template": settings.model.chat_template,
            "quantization": settings.model.quantization,
            **model_marks,
        },
        "adapter": settings.adapter,
        "lora": {} if settings.adapter == "full" else asdict(settings.lora),
        "data": {key: getattr(data, key) for key in ("max_input_tokens", "holdout", "template", "cut")},
        "train": asdict(settings.train) | {"epochs": epochs if len(set(epochs.values())) > 1 else min(epochs.values())},
        # Where it acts, it marks the task's checksums.
        "eval": {key: value for key, value in asdict(settings.eval).items() if key != "fit_answers"},
        "method": method | code,
    }
    if settings.held_out:
        identity["held_out"] = [{"name": task, "checksums": checksums[task]} for task in settings.held_out]
    if metric_code:
        identity["metrics"] = metric_code
    return _canonical(identity, section="")


def _method(settings: RunSettings) -> dict[str, Any]:
    """The method with its schedule. A key that neither reads has the value of recipe=paper, and so makes no new run."""
    method, schedule = asdict(settings.method), asdict(settings.schedule)
    values = {key: method[key] for key in ("name", "algorithm", "joint", "memory", "ema")}
    if schedule["replay"]:
        values |= {key: schedule[key] for key in ("replay", "probe", "passes", "match")}
        values["schedule"] = schedule["algorithm"]
    if values.get("probe") and "probe" not in (schedule["algorithm"] or ()):  # only a clock standardises
        values["probe"] |= {"std_floor": 1e-3, "clip": 3}
    if schedule["name"] and (method["algorithm"] or {}).get("_target_") == "cl_sweep.methods.forever.Forever":
        method["algorithm"]["clock"]["speed"] = 1
    return {key: value for key, value in values.items() if value is not None}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:HASH_LENGTH]


def _canonical(value: Any, section: str) -> Any:
    if isinstance(value, dict):
        section = value.get("_target_", section)
        return {
            key: _canonical(item, key)
            for key, item in value.items()
            if (section, key) not in LATER_KEYS or item != LATER_KEYS[section, key]
        }
    if isinstance(value, list | tuple):
        return [_canonical(item, section) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
