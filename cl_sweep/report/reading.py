"""Reading stored runs. One that is damaged, failed or unfinished is named, and stops nothing."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cl_sweep.console import counted
from cl_sweep.errors import UserError, explain
from cl_sweep.report.exports import without_template_text
from cl_sweep.report.rescoring import Rescoring
from cl_sweep.report.runs import Run, listed
from cl_sweep.store.differences import flatten
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.identity import digest
from cl_sweep.store.migrate import LATER_KEYS, todays_costs
from cl_sweep.sweep.status import statuses

# These and all of `lora` may be tuned for each method. Any other key, such as train.limit, keeps runs apart.
TUNABLE_IN_TRAIN = ("lr", "epochs", "batch_size", "warmup_steps", "weight_decay", "clip", "lr_schedule", "beta2")
AMOUNT_OF_REPLAY = ("memory.fraction", "replay.epochs", "replay.lr_scale")

Result = dict[str, Any]  # what result.json holds


def read_folders(folders: Sequence[RunFolder], rescoring: Rescoring | None = None) -> tuple[list[Run], list[str]]:
    """The finished runs, and a line on each thing that a reader of the tables should know."""
    runs, problems, unfinished = [], [], []
    for folder in folders:
        if not folder.is_finished:
            unfinished.append(folder)
            continue
        try:
            result = folder.read_result()
            run = _as_run(rescoring.apply(result, folder) if rescoring else result, folder)
        except UserError as error:
            problems.append(f"Left out: {error}")
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            problems.append(f"Left out: {folder.path} is damaged. {explain(error)}")
        else:
            run.setting_name += f", {rescoring}" if rescoring else ""
            runs.append(run)
    for status in statuses(unfinished):
        problems.append(f"Left out, {status.state}: {status.folder.path.name}  {status.detail}".rstrip())
    return runs, _warnings(runs) + problems


def _warnings(runs: Sequence[Run]) -> list[str]:
    """Each distinct warning once, with the runs that have it. Copies of one run count as one."""
    warned: dict[str, dict[str, Run]] = defaultdict(dict)
    for run in runs:
        for warning in run.warnings:
            warned[warning][run.hash] = run
    total, lines = len({run.hash for run in runs}), []
    for warning, found in warned.items():
        names = [Path(run.source).name if len(found) == 1 else run.label for run in found.values()]
        which = "" if len(found) == total else f" of {total} ({listed(names, '; ', most=3)})"
        lines.append(f"Warning from {counted(len(found), 'run')}{which}: {warning}")
    return lines


def _as_run(result: Result, folder: RunFolder) -> Run:
    identity, provenance, held_out = result["identity"], result["provenance"], result.get("held_out_scores", {})
    untrained = result.get("zero_shot") or [None] * len(result["tasks"])
    trained_on = np.array([untrained, *result["scores"]], dtype=float)
    setting, training = _setting_and_training(result)
    method = flatten(identity["method"])
    checksums = {task["name"]: task["checksums"] for task in (*identity["tasks"], *identity.get("held_out", ()))}
    of_held_out = {task: checksums.get(task, {}) | _own_metrics(result, [task]) for task in sorted(held_out)}
    names: Result = {key: str(result[key]) for key in ("stream", "method", "label", "hash", "model", "recipe")}
    return Run(
        **names,
        source=str(folder.path),
        order=str(int(result["order"])),
        seed=str(int(result["seed"])),
        tasks=tuple(result["tasks"]),
        held_out=tuple(held_out),
        stages=tuple(result["stages"]),
        scores=np.column_stack([trained_on, *held_out.values()]).astype(float),
        setting_name=_setting_name(result),
        setting=json.dumps(setting, sort_keys=True),
        on_holdout=identity["eval"]["split"] == "holdout",
        **_method_and_schedule(result),
        training=json.dumps(training, sort_keys=True),
        tunable=training | {key: method[key] for key in AMOUNT_OF_REPLAY if key in method},
        checksums=json.dumps({task: checksums[task] for task in result["tasks"]}),
        held_out_checksums=json.dumps(of_held_out),
        chance={task: _chance_level(facts) for task, facts in result["data"].items() if len(facts["labels"]) > 1}
        | dict.fromkeys(result.get("perplexity", ()), 0.0),
        summary=dict(result["schedule"]),
        recorded=_recorded(result),
        plugin_code=dict(provenance.get("plugin_code", {})),
        warnings=tuple(map(str, result["warnings"])),
        tags=tuple(result.get("tags", ())),
        labelled=str(result.get("relabelled") or provenance.get("date", "")),
        device=str(provenance["device"]),
        folder=folder,
        has_predictions=(folder.path / "predictions").is_dir(),
    )


def _method_and_schedule(result: Result) -> dict[str, Any]:
    method, added = result["identity"]["method"], result.get("added_schedule")
    # Another adapter makes a row of its own, since papers put full fine-tuning beside LoRA.
    adapter = {key: value for key, value in result["identity"].items() if key == "adapter"}
    return {
        "method_settings": json.dumps(method | adapter, sort_keys=True),
        "reference": json.dumps(method["match"] | adapter, sort_keys=True) if method.get("match") else "",
        "schedule": added or (result["method"] if "schedule" in method else ""),
        "is_combined": bool(added),
    }


def _setting_and_training(result: Result) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that determines the result beside the method, the seed and the tasks: what is fixed, and what is tunable."""
    # OP and BWT are the same whichever held-out tasks, and whichever part of the matrix, were evaluated.
    left_out = ("method", "adapter", "seed", "tasks", "held_out")
    setting = {key: section for key, section in result["identity"].items() if key not in left_out}
    setting["metrics"] = _own_metrics(result, result["tasks"])
    setting["eval"] = {key: value for key, value in setting["eval"].items() if key != "matrix"}
    for (section, key), default in LATER_KEYS.items():  # an identity leaves these out at their defaults
        if section in setting:
            setting[section] = setting[section] | {key: setting[section].get(key, default)}
    setting["model"] = setting["model"] | {"precision": result["provenance"]["precision"]}  # in place of `auto`
    setting["data"] = without_template_text(setting["data"])

    train, lora = setting.pop("train"), setting.pop("lora")
    setting["train"] = {key: value for key, value in train.items() if key not in TUNABLE_IN_TRAIN}
    training = {f"train.{key}": value for key, value in train.items() if key in TUNABLE_IN_TRAIN}
    return setting, training | {f"lora.{key}": value for key, value in lora.items()}


def _own_metrics(result: Result, tasks: Sequence[str]) -> dict[str, str]:
    """The checksums of the user's functions that score these tasks."""
    used = [facts["metric"] for task, facts in result["data"].items() if task in tasks]
    return {name: checksum for name, checksum in result["identity"].get("metrics", {}).items() if name in used}


def _setting_name(result: Result) -> str:
    identity = result["identity"]
    # A user's task may lack the file that eval.split names.
    splits = {
        next((f"{split} split" for split in ("dev", "test") if split in task["checksums"]), "rows set aside from train")
        for task in identity["tasks"]
    }
    scored_on = "the holdout of train" if identity["eval"]["split"] == "holdout" else " and ".join(sorted(splits))
    parts = [result["model"], f"recipe {result['recipe']}", scored_on, result["provenance"]["precision"]]
    return ", ".join(filter(None, [*parts, identity["model"].get("quantization")]))


def _chance_level(facts: dict[str, Any]) -> float:
    """What always giving the commonest label scores, plus two standard errors. A perfect score is never chance."""
    majority = facts["majority"]
    return min(majority + 2 * math.sqrt(majority * (100 - majority) / facts["scored"]), 99.99)


def _recorded(result: Result) -> dict[str, float]:
    """Costs, resources, and the perplexities and the share of invalid labels at the end."""
    cost, values = todays_costs(result), {"passes": result["replay_passes"], **result.get("resources", {})}
    for unit in ("tokens", "seconds"):
        values |= {f"{kind}_{unit}": cost[kind][unit] for kind in cost}
        values[f"other_{unit}"] = cost["method"][unit]
    values["extra_tokens"] = values["other_tokens"] + values["replay_tokens"] + values["probe_tokens"]
    values |= {key: result[key] for key in ("first_task_seconds", "cache_seconds") if result.get(key) is not None}
    if "first_task_seconds" in values:
        values["later_seconds"] = values["train_seconds"] - values["first_task_seconds"]
    # Runs with other data in a held-out task share their tables, so its checksum keeps them apart.
    names = {it["name"]: f"{it['name']} (held out, {digest(it)[:4]})" for it in result["identity"].get("held_out", ())}
    values |= {f"perplexity on {names.get(task, task)}": it[-1] for task, it in result.get("perplexity", {}).items()}
    if invalid := [share for share in result["invalid_labels"][-1] if share is not None]:
        values["invalid"] = math.fsum(invalid) / len(invalid)
    return {key: float(value) for key, value in values.items() if not math.isnan(value)}
