"""Reading run folders. One that is damaged, failed or unfinished is named, and stops nothing."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from cl_sweep.console import counted
from cl_sweep.errors import UserError, first_line
from cl_sweep.report.collect import listed
from cl_sweep.report.finished import Run, chance_level
from cl_sweep.report.rescoring import Rescoring, rescore
from cl_sweep.report.withholding import without_template_text
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.identity import LATER_KEYS
from cl_sweep.sweep.status import statuses

Scores = list[Annotated[float, Field(ge=0, le=100 + 1e-9)] | None]
# OP and BWT are the same whichever part of the matrix, and whichever held-out tasks, were evaluated.
NO_PART_OF_THE_SETTING = ("method", "seed", "tasks", "held_out")
RUN_WARNING = "Warning from "


class StoredCost(BaseModel):
    tokens: int
    seconds: float


class StoredResult(BaseModel):
    """The part of result.json that the tables rest on."""

    format_version: int
    hash: str
    stream: str
    order: int
    seed: int
    method: str
    label: str
    relabelled: str = ""
    model: str
    recipe: str
    tags: tuple[str, ...] = ()
    tasks: list[str]
    stages: Annotated[list[str], Field(min_length=1)]
    scores: list[Scores]
    invalid_labels: list[Scores]
    zero_shot: Scores | None = None
    held_out_scores: dict[str, Scores] = {}
    replay_passes: int
    added_schedule: str | None = None
    schedule: dict[str, Any]
    cost: dict[str, StoredCost]
    first_task_seconds: float | None = None
    cache_seconds: float | None = None
    resources: dict[str, float] = {}  # format 1 has none
    warnings: list[str]
    data: dict[str, dict[str, Any]]
    identity: dict[str, Any]
    provenance: dict[str, Any]


def read_folders(folders: Sequence[RunFolder], rescoring: Rescoring | None = None) -> tuple[list[Run], list[str]]:
    """The finished runs, and a line on each thing that a reader of the tables should know."""
    runs, problems, unfinished = [], [], []
    for folder in folders:
        if not folder.is_finished:
            unfinished.append(folder)
            continue
        try:
            stored = StoredResult.model_validate(folder.read_result())
            run = _as_run(stored, folder)
            if rescoring:
                rescore(run, stored.data, rescoring)
            run.measures()
        except UserError as error:
            problems.append(f"Left out: {error}")
        except ValidationError as error:
            fault = error.errors()[0]
            problems.append(f"Left out: {folder.result_path} is damaged at '{fault['loc'][0]}': {fault['msg']}.")
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            problems.append(f"Left out: {folder.path} is damaged: {first_line(error)}.")
        else:
            runs.append(run)
    for status in statuses(unfinished):
        problems.append(f"Left out, {status.state}: {status.folder.path.name}  {status.detail}".rstrip())
    return runs, _warnings(runs) + problems


def _warnings(runs: Sequence[Run]) -> list[str]:
    """Each distinct warning once, with the runs that have it. Copies of one run count as one."""
    warned: dict[str, dict[str | None, Run]] = defaultdict(dict)
    for run in runs:
        for warning in run.warnings:
            warned[warning][run.hash] = run
    total, lines = len({run.hash for run in runs}), []
    for warning, found in warned.items():
        names = [Path(run.source).name if len(found) == 1 else run.label for run in found.values()]
        which = "" if len(found) == total else f" of {total} ({listed(names, '; ', most=3)})"
        lines.append(f"{RUN_WARNING}{counted(len(found), 'run')}{which}: {warning}")
    return lines


def _as_run(stored: StoredResult, folder: RunFolder) -> Run:
    if [len(row) for row in stored.scores] != [len(stored.tasks)] * len(stored.stages):
        raise ValueError("its scores do not have a row for each stage and a column for each task")
    if stored.zero_shot is not None and len(stored.zero_shot) != len(stored.tasks):
        raise ValueError("its zero_shot does not have a score for each task")
    if any(len(scores) != len(stored.stages) + 1 for scores in stored.held_out_scores.values()):
        raise ValueError("its held_out_scores do not have a score for the start and for each stage")
    identity, precision = stored.identity, stored.provenance["precision"]
    quantization = identity["model"].get("quantization")
    return Run(
        source=str(folder.path),
        stream=stored.stream,
        order=str(stored.order),
        seed=str(stored.seed),
        method=stored.method,
        label=stored.label,
        tasks=stored.tasks,
        stages=stored.stages,
        scores=stored.scores,
        setting=_setting(identity, precision),
        setting_name=f"{stored.model}, recipe {stored.recipe}, {_scored_on(identity)}, {precision}"
        + (f", {quantization}" if quantization else ""),
        method_settings=dict(identity["method"]),
        checksums={task["name"]: task["checksums"] for task in identity["tasks"]},
        chance={
            task: chance_level(facts["majority"], facts["scored"])
            for task, facts in stored.data.items()
            if len(facts["labels"]) > 1
        },
        evaluated={task: facts["scored"] for task, facts in stored.data.items()},
        invalid_labels=stored.invalid_labels,
        costs=_costs(stored),
        schedule=stored.schedule,
        device=str(stored.provenance["device"]),
        folder=folder,
        hash=stored.hash,
        model=stored.model,
        recipe=stored.recipe,
        tags=stored.tags,
        added_schedule=stored.added_schedule,
        zero_shot=stored.zero_shot,
        held_out_scores=stored.held_out_scores,
        held_out_checksums={task["name"]: task["checksums"] for task in identity.get("held_out", ())},
        warnings=stored.warnings,
        labelled=stored.relabelled or str(stored.provenance.get("date", "")),
        plugin_code=dict(stored.provenance.get("plugin_code", {})),
    )


def _setting(identity: dict[str, Any], precision: str) -> dict[str, Any]:
    setting = {key: value for key, value in identity.items() if key not in NO_PART_OF_THE_SETTING}
    for (section, key), default in LATER_KEYS.items():  # an identity leaves these out at their defaults
        if section in setting:
            setting[section] = setting[section] | {key: setting[section].get(key, default)}
    return setting | {
        "model": setting["model"] | {"precision": precision},
        "data": without_template_text(setting["data"]),
        "eval": {key: value for key, value in setting["eval"].items() if key != "matrix"},
    }


def _costs(stored: StoredResult) -> dict[str, float]:
    costs = {f"{kind}_{unit}": value for kind, cost in stored.cost.items() for unit, value in cost.model_dump().items()}
    others = [cost for kind, cost in stored.cost.items() if kind in ("penalty", "method")]
    costs["other_seconds"] = sum(cost.seconds for cost in others)
    # Format 1 did not count a penalty's passes, so their number is unknown, and not 0.
    began_in = stored.provenance.get("first_format_version", stored.format_version)
    if began_in > 1 or "penalty" not in stored.identity["method"]:
        costs["other_tokens"] = sum(cost.tokens for cost in others)
        costs["extra_tokens"] = costs["other_tokens"] + costs["replay_tokens"] + costs["probe_tokens"]
    if stored.first_task_seconds is not None:
        costs["first_task_seconds"] = stored.first_task_seconds
        costs["later_seconds"] = costs["train_seconds"] - stored.first_task_seconds
    if stored.cache_seconds is not None:
        costs["cache_seconds"] = stored.cache_seconds
    elif stored.identity["lora"].get("layers"):  # before format 4, any of these could hold the cache's filling
        costs = {name: value for name, value in costs.items() if not name.endswith("_seconds")}
    return {"passes": stored.replay_passes, **costs, **stored.resources}


def _scored_on(identity: dict[str, Any]) -> str:
    """A user's task may lack the file that eval.split names."""
    if identity["eval"]["split"] == "holdout":
        return "the holdout of train"
    splits = {
        next((f"{s} split" for s in ("dev", "test") if s in task["checksums"]), "rows set aside from train")
        for task in identity["tasks"]
    }
    return " and ".join(sorted(splits))
