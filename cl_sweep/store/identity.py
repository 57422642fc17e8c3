"""A run's identity: all that determines its result, and nothing else."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from cl_sweep.config.run import RunSettings

# Raise this when a fix changes the results of all methods: finished runs then stop standing in for new ones.
PROTOCOL_VERSION = 1

# Keys added after the first release, as (section, key), with the value that keeps the old behaviour. At that value
# they are left out of the identity, so that no finished run is orphaned. A class's section is its `_target_`.
LATER_KEYS: dict[tuple[str, str], Any] = {
    ("memory", "rule"): None,
    ("model", "quantization"): None,
    ("model", "own_turn_end"): False,
    ("model", "whole_text"): False,
    ("model", "fitted_targets"): False,
    ("lora", "layers"): None,
    ("data", "template"): None,
    ("data", "cut"): None,
    ("train", "lr_schedule"): "linear",
    ("train", "beta2"): 0.999,
    ("eval", "references"): "best",
    ("eval", "normalize"): None,
    ("cl_sweep.replay.Gate", "compares"): "s",
    ("cl_sweep.methods.agem.AGem", "projects"): "gradient",
    ("cl_sweep.methods.recurrent_kif.RecurrentKif", "memory_weight"): 1,
    ("cl_sweep.methods.aim_merging.AimMerging", "memory_weight"): 1,
    ("replay", "restart_warmup"): None,
}
BY_CLASS = {
    ("ewc", "cl_sweep.methods.ewc.Ewc"): ("penalty", "cl_sweep.replay.EwcPenalty"),
    ("mix", "cl_sweep.methods.mix.Mix"): ("batches", "cl_sweep.replay.MixedBatches"),
}

HASH_LENGTH = 12
NAMES = ("label", "added_schedule", "default_grid", "relative_step_time")  # for people only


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
    method = {key: value for key, value in asdict(settings.method).items() if value is not None and key not in NAMES}
    method = _in_one_spelling(method)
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
        "lora": asdict(settings.lora),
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


def _in_one_spelling(method: dict[str, Any]) -> dict[str, Any]:
    """A file that names a built-in method by its class is that method."""
    key, target = BY_CLASS.get((method["name"], method.get("algorithm", {}).get("_target_")), (None, None))
    if key:
        method[key] = method.pop("algorithm") | {"_target_": target}
    return method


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
