"""Evaluating a run's stored predictions again. Its folder is only read."""

import json
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import EXACT_MATCHES, find_scorer, is_own, normalized, reads_source, score_answer
from cl_sweep.store.folder import RunFolder


@dataclass(frozen=True)
class Rescoring:
    metric: str | None = None  # in place of each task's own
    normalize: str | None = None
    first_reference: bool = False
    config_dirs: tuple[Path, ...] = ()

    def __str__(self) -> str:
        parts = [f"scored again by {self.metric}" if self.metric else "scored again"]
        parts += ["first references"] if self.first_reference else []
        return ", ".join([*parts, f"normalize={self.normalize}"] if self.normalize else parts)

    def apply(self, result: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
        """A copy of the run's result, with new scores."""
        result = deepcopy(result)
        for column, task in enumerate([*result["tasks"], *result.get("held_out_scores", ())]):
            if task not in result.get("perplexity", ()):  # raw text has no outputs
                self._rescore_task(result, folder, column, task)
        return result

    def _rescore_task(self, result: dict[str, Any], folder: RunFolder, column: int, task: str) -> None:
        labels, examples = result["data"][task]["labels"], result["data"][task]["scored"]

        def predictions(stage: int) -> list[dict[str, Any]]:
            """Stage -1 is the untrained model."""
            return _read_rows(folder.predictions_path(stage, column, task), examples)

        answers = labels or (row["references"][0] for row in predictions(len(result["stages"]) - 1))
        metric = normalized(self._metric_of(task, result, folder), self.normalize, answers)
        sources = [""] * examples
        if reads_source(find_scorer(metric)):
            if not folder.sources_path(column, task).is_file():
                raise UserError(f"{metric} needs the inputs of {task}, which {folder.path} did not keep.")
            sources = [row["source"] for row in _read_rows(folder.sources_path(column, task), examples)]

        def score(stage: int) -> float:
            used, rows = slice(1 if self.first_reference else None), zip(predictions(stage), sources, strict=True)
            return fmean(score_answer(metric, row["output"], row["references"][used], source) for row, source in rows)

        if column >= len(result["tasks"]):
            result["held_out_scores"][task] = [score(stage) for stage in range(-1, len(result["stages"]))]
            return
        if result.get("zero_shot"):
            result["zero_shot"][column] = score(-1)
        for stage, scores in enumerate(result["scores"]):
            if scores[column] is not None:
                scores[column] = score(stage)
                if (self.normalize or self.metric) and labels and metric in EXACT_MATCHES.values():
                    valid = fmean(score_answer(metric, row["output"], labels) for row in predictions(stage))
                    result["invalid_labels"][stage][column] = 100 - valid

    def _metric_of(self, task: str, result: dict[str, Any], folder: RunFolder) -> str:
        if self.metric:
            # As in a stream's settings, rouge_l reads any script in a user's own task.
            entries = [*result["identity"]["tasks"], *result["identity"].get("held_out", ())]
            is_users = any(entry["name"] == task and "reading" in entry["checksums"] for entry in entries)
            return "rouge_l_unicode" if self.metric == "rouge_l" and is_users else self.metric
        # A run folder may be somebody else's, so it alone never decides which code is imported.
        metric = result["data"][task]["metric"]
        module = metric.partition(".")[0]
        files = [config_dir / name for config_dir in self.config_dirs for name in (module, f"{module}.py")]
        if is_own(metric) and not (module.isidentifier() and any(map(Path.exists, files))):
            raise UserError(
                f"{folder.path} evaluated {task} by {metric}. Give the folder that holds {module} as --config-dir, "
                "or choose a --metric."
            )
        return metric


def _read_rows(path: Path, examples: int) -> list[dict[str, Any]]:
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be scored again: it is missing or damaged.") from error
    if len(rows) != examples:
        raise UserError(f"{path} cannot be scored again: it should have {examples} rows.")
    return rows
