"""What result.json holds."""

import platform
from collections import Counter
from dataclasses import asdict
from typing import Any

import torch

from cl_sweep.config.run import RunSettings
from cl_sweep.data.audit import stream_warnings, task_warnings
from cl_sweep.data.tasks import TextTask
from cl_sweep.metrics import backward_transfer, forward_transfer, overall_performance
from cl_sweep.model.files import model_name
from cl_sweep.model.learner import Learner
from cl_sweep.provenance import code_version, library_versions, now
from cl_sweep.store.folder import FORMAT_VERSION
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.loop import Runner


def describe_environment(learner: Learner) -> dict[str, Any]:
    if learner.device.type == "cuda":
        device = torch.cuda.get_device_name(learner.device)
    else:
        # By name, since processors with the same vector width can still round differently.
        processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        device = f"CPU ({processor}, {torch.backends.cpu.get_cpu_capability()})"
    return {
        "code_version": code_version(),
        "libraries": library_versions(),
        "device": device,
        "threads": torch.get_num_threads(),
        "precision": learner.precision,
        "path": learner.engine.name,
        "deterministic": learner.compute.deterministic,
    } | ({"shards": learner.adapter.shards} if learner.adapter.shards > 1 else {})


def what_rounds(environment: dict[str, Any]) -> dict[str, Any]:
    """Other libraries or devices round differently, and so do other threads on a CPU."""
    return environment if environment["device"].startswith("CPU") else environment | {"threads": None}


def describe_tasks(tasks: list[TextTask], runner: Runner) -> dict[str, Any]:
    return {
        task.name: {
            "metric": task.metric,
            "instruction": task.instruction,
            "labels": task.labels,
            "majority": _majority(task) if task.labels else None,
            "ceiling": encoded.ceiling,
            "train": len(encoded.train),
            "heldout": len(encoded.holdout),
            "scored": len(encoded.scored),
            "max_new_tokens": max(example.max_new_tokens for example in encoded.scored),
            "cut_train": sum(example.tokens_cut > 0 for example in encoded.train),
            "cut_scored": sum(example.tokens_cut > 0 for example in encoded.scored),
            "scored_in_train": task.scored_in_train,
            "notes": task.notes,
        }
        for task, encoded in zip(tasks, runner.tasks, strict=True)
    }


def data_warnings(settings: RunSettings, tasks: list[TextTask], runner: Runner) -> list[str]:
    pairs = zip(tasks, runner.tasks, strict=True)
    of_tasks = [text for pair in pairs for text in task_warnings(*pair, settings)]
    return runner.learner.warnings + stream_warnings(settings) + of_tasks


def _majority(task: TextTask) -> float:
    return 100 * max(Counter(example.references[0] for example in task.scored).values()) / len(task.scored)


def _warnings(runner: Runner) -> list[str]:
    method, schedule, record, costs = runner.settings.method, runner.settings.schedule, runner.record, runner.costs
    warnings = list(record.warnings)
    # Without a schedule, a method may use its memory in passes that take no gradient.
    has_replayed = costs["replay"].tokens or (costs["method"].tokens and not schedule.algorithm)
    if schedule.name and schedule.algorithm and not record.replays:
        warnings.append(f"schedule={schedule.name} placed no pass, so this result says nothing about it.")
    elif method.memory and len(runner.stages) > 1 and not has_replayed:
        warnings.append(f"method={method.name} should replay, but never did, so this result says nothing about replay.")
    if not record.has_updated:
        warnings.append(f"method={method.name} never called model.update, so the optimiser took no step.")
    return warnings + runner.schedule.warn_of_summary()


def make_result(
    run: PlannedRun, runner: Runner, data: dict[str, Any], of_data: list[str], environments: list[dict[str, Any]]
) -> dict[str, Any]:
    """`of_data` holds the warnings about the tasks."""
    settings, record, adapter = run.settings, runner.record, runner.learner.adapter
    of_other_tasks = [adapter.extra[name][1:] for name in runner.method.weights_by_task]
    count = len(settings.tasks)
    scores = [row[:count] for row in record.scores]
    zero_shot = [record.zero_shot[column] for column in range(count)] if settings.eval.matrix == "all" else None
    return {
        "format_version": FORMAT_VERSION,
        "hash": run.hash,
        "stream": settings.stream.name,
        "order": settings.order,
        "seed": settings.seed,
        "method": settings.method.name,
        "label": run.label,
        "model": model_name(settings.model),
        "recipe": settings.recipe,
        "tags": run.folder.tags(),
        "tasks": settings.tasks,
        "stages": [stage.name for stage in runner.stages],
        "scores": scores,
        "invalid_labels": [row[:count] for row in record.invalid],
        "op": overall_performance(scores),
        "bwt": backward_transfer(scores),
        "zero_shot": zero_shot,
        "fwt": forward_transfer(scores, zero_shot) if zero_shot else None,
        "held_out_scores": {
            task: [record.zero_shot[column], *(row[column] for row in record.scores)]
            for column, task in enumerate(settings.held_out, count)
        },
        "perplexity": {  # before training, and after each stage
            task.name: [it and 100 / it for it in (record.zero_shot.get(at), *(row[at] for row in record.scores))]
            for at, task in enumerate(runner.tasks)
            if task.scored[0].is_raw_text
        },
        "replays": record.replays,
        "replay_passes": len(record.replays),
        "added_schedule": settings.schedule.name,
        "schedule": runner.schedule.summary(),
        "cost": {kind: asdict(cost) for kind, cost in (runner.costs | {"probe": runner.prober.cost}).items()},
        "first_task_seconds": record.first_task_seconds,
        "cache_seconds": record.cache_seconds,
        "resources": {
            "examples_kept": record.examples_kept,
            "bytes_kept": record.bytes_kept,
            "trainable_weights": adapter.trained_count - sum(rows.numel() for rows in of_other_tasks),
            "told_the_task": record.is_told_the_task,
        },
        "warnings": of_data + _warnings(runner),
        "data": data,
        "identity": run.identity,
        "provenance": {
            **environments[-1],
            "command": run.command,
            "date": now(),
            "plugin_code": run.plugin_code,
            "plugin_copies": sorted({place.parts[1] for place in run.plugin_copies}),
            "model_path": settings.model.path,
            "model_folder": str(run.model_folder),
            "lora_targets": adapter.targets,
            "model_revision": run.model_revision,
            "data_checksums": run.checksums,
            "first_task_reused": record.first_stage_reused,
            "first_format_version": record.first_format or FORMAT_VERSION,
            "earlier_environments": environments[:-1],
        },
    }
