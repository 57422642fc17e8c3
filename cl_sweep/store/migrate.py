"""All that is known of earlier formats. Their runs keep their hashes, and their configs and checkpoints open.

Nothing else may know of an earlier release. tests/formats holds files of each.
"""

import hashlib
import json
import math
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from cl_sweep.errors import UserError

Values = dict[str, Any]

# Keys added after the first release, as (section, key), with the value that keeps the old behaviour. At that value
# they are left out of the identity, so that no finished run is orphaned. A class's section is its `_target_`.
LATER_KEYS: dict[tuple[str, str], Any] = {
    ("", "adapter"): "lora",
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
    ("train", "backbone_dropout"): False,
    ("train", "loss_shards"): 1,
    ("train", "shuffle"): "own",
    ("eval", "references"): "best",
    ("eval", "normalize"): None,
    ("replay", "restart_warmup"): None,
    ("cl_sweep.replay.Gate", "compares"): "s",
    ("cl_sweep.methods.agem.AGem", "projects"): "gradient",
    ("cl_sweep.methods.recurrent_kif.RecurrentKif", "memory_weight"): 1,
    ("cl_sweep.methods.aim_merging.AimMerging", "memory_weight"): 1,
}
# The key and the `_target_` under which these methods are stored.
STORED_METHODS = {
    "cl_sweep.methods.ewc.Ewc": ("penalty", "cl_sweep.replay.EwcPenalty"),
    "cl_sweep.methods.forever.Forever": ("penalty", "cl_sweep.replay.ForeverPenalty"),
    "cl_sweep.methods.mix.Mix": ("batches", "cl_sweep.replay.MixedBatches"),
}
# These schedules are stored as the `mixer` of a DriftClock.
STORED_AS_MIXERS = ("cl_sweep.replay.FixedCue", "cl_sweep.replay.Gate")
REMOVED_COMPUTE_KEYS = ("compile", "fused_optimizer")
# In a checkpoint, by their stored names: the keys of the parts, and the modules of classes that a plug-in may hold.
RENAMED_PARTS = {"method.schedule.mixer": "schedule", "method.schedule": "schedule"}
MOVED_MODULES = {"cl_sweep.replay.controls": "cl_sweep.replay.timetables"}


def stored_method(method: Values) -> Values:
    """A method with its schedule, as every release spells them in a run's identity."""
    method, algorithm, schedule = dict(method), method.get("algorithm", {}), method.get("schedule", {})
    if algorithm.get("_target_") in STORED_METHODS:
        key, target = STORED_METHODS[algorithm["_target_"]]
        method[key] = method.pop("algorithm") | {"_target_": target}
    if schedule.get("_target_") in STORED_AS_MIXERS:
        shared = {key: schedule[key] for key in ("clock", "probe")}
        mixer = {key: value for key, value in schedule.items() if key not in shared}
        method["schedule"] = {"_target_": "cl_sweep.replay.DriftClock", **shared, "mixer": mixer}
    return method


def named_by_class(identity: Values) -> Values:
    """The other identity that a run of EWC or of mixed replay may be stored under, if a user's file named its class."""
    method = dict(identity["method"])
    for today, (key, target) in STORED_METHODS.items():
        if _target(method.get(key)) == target:
            method["algorithm"] = method.pop(key) | {"_target_": today}
    return identity | {"method": method}


def _target(part: Any) -> Any:
    return part.get("_target_") if isinstance(part, dict) else None


def todays_config(config: Values) -> Values:
    """A run's config.yaml, of any format."""
    for key in REMOVED_COMPUTE_KEYS:
        config.get("compute", {}).pop(key, None)
    for file in filter(None, (config.get("method"), config.get("schedule"))):
        parts = {key: file.pop(key) for key in ("penalty", "batches") if _target(file.get(key))}
        schedule, todays = file.get("schedule") or {}, {stored: today for today, stored in STORED_METHODS.items()}
        has_own_clock = "mixer" in schedule and _target(schedule) != "cl_sweep.replay.DriftClock"
        if has_own_clock or len(parts) > 1 or any((key, _target(part)) not in todays for key, part in parts.items()):
            raise UserError("This run has a `penalty`, `batches` or `mixer` of its own making. See CHANGELOG.md.")
        for key, part in parts.items():
            file |= part | {"_target_": todays[key, _target(part)]}
        schedule |= schedule.pop("mixer", None) or {}
        for part in (file, schedule):
            later = {key: old for (section, key), old in LATER_KEYS.items() if section == part.get("_target_")}
            part |= later | part
    return config


def todays_costs(result: Values) -> Values:
    """Those of a result, with NaN for what was miscounted."""
    costs, identity = _with_penalty_as_method(result["cost"]), result["identity"]
    if (
        result["provenance"].get("first_format_version", result["format_version"]) == 1
        and "penalty" in identity["method"]
    ):
        costs["method"]["tokens"] = math.nan  # a penalty's passes were not counted
    if result.get("cache_seconds") is None and identity["lora"].get("layers"):  # any could hold the cache's filling
        costs = {account: cost | {"seconds": math.nan} for account, cost in costs.items()}
    return costs


def _with_penalty_as_method(costs: Values) -> Values:
    both = [costs.get("method", {}), costs.get("penalty", {})]
    method = {unit: sum(cost.get(unit, 0) for cost in both) for unit in ("steps", "tokens", "seconds")}
    return {account: cost for account, cost in costs.items() if account != "penalty"} | {"method": method}


def todays_part(name: str) -> str:
    for stored, today in RENAMED_PARTS.items():
        if name.startswith(stored):
            return today + name.removeprefix(stored)
    return name


def todays_checkpoint(saved: Values) -> Values:
    """`finish_restoring` does what takes the run itself."""
    state = saved["runner"]
    state["costs"] = _with_penalty_as_method(state["costs"])
    state.setdefault("held", ())
    if saved["format_version"] == 1:
        kept = {key: state["record"][key] for key in ("scores", "invalid", "replays", "warnings", "first_stage_reused")}
        state |= {
            "record": kept | {"has_updated": True, "first_format": 1},
            "evaluated_weights": {},
            "attributes": None,
        }
    return saved


def finish_restoring(runner: Any, saved: Values, folder: Any) -> None:
    parts, schedule = saved["runner"]["parts"], runner.schedule
    if saved["format_version"] < 5 and not schedule.state_dict():
        # The built-in schedules wrote their attributes out as dicts.
        stored = {"ladder": parts["schedule"]} if "rung" in parts["schedule"] else parts["schedule"]
        for name, value in (stored | {"adam": stored.get("mixer")}).items():
            if value and hasattr(schedule, name):
                setattr(schedule, name, TypeAdapter(type(getattr(schedule, name))).validate_python(value))
    if saved["format_version"] == 1:
        device = runner.learner.device
        kept = {key: value.to(device) if hasattr(value, "to") else value for key, value in parts["penalty"].items()}
        vars(runner.method).update({"parabola": kept} if "fisher" in kept else kept)
        _refill_memory(runner)
        saved["written"] = _written_in_format_1(runner, folder, saved["trace_bytes"])


def _refill_memory(runner: Any) -> None:
    """Format 1 did not hold it, as there was only one rule."""
    cursor = runner.cursor
    for index in range(cursor.stage + (cursor.phase != "start")):
        runner.enter(stage := runner.stages.begin(index))
        has_ended = index < cursor.stage or cursor.phase == "score"
        if runner.settings.method.memory and has_ended and index < len(runner.stages) - 1:
            runner.memory.extend(runner.memory.balanced_sample(stage))
    runner.measure_footprint()


def _written_in_format_1(runner: Any, folder: Any, trace_bytes: int) -> Values:
    """It has no checksums of the trace and the predictions. A file gets one only if it agrees with the checkpoint."""
    trace = folder.trace_path.read_bytes()[:trace_bytes]
    steps = sum(stage.steps for stage in runner.stages[: runner.cursor.stage]) + runner.cursor.step
    is_whole = _column(trace, "event").count("step") == steps
    checksum, predictions = is_whole and hashlib.sha256(trace).hexdigest(), {}
    for stage, scores in enumerate(runner.record.scores):
        for column, task in enumerate(runner.tasks):
            if scores[column] is not None:
                path = folder.predictions_path(stage, column, task.name)
                content = path.read_bytes() if path.is_file() else b""
                rows = _column(content, "score")
                is_whole = len(rows) == len(task.scored) and fmean(rows) == scores[column]
                predictions[str(path.relative_to(folder.path))] = is_whole and hashlib.sha256(content).hexdigest()
    return {"trace_bytes": trace_bytes, "trace": checksum, "predictions": predictions}


def _column(lines: bytes, key: str) -> list[Any]:
    """Empty if one line is damaged."""
    try:
        return [json.loads(line)[key] for line in lines.splitlines()]
    except (ValueError, TypeError, KeyError):
        return []
