"""Evaluating a run's stored predictions again. Its folder is only read."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from cl_sweep.errors import UserError
from cl_sweep.metrics.registry import EXACT_MATCHES, Metric, find_scorer, is_own, normalized, reads_source, score_answer
from cl_sweep.report.finished import Run


@dataclass(frozen=True)
class Rescoring:
    metric: Metric | None = None  # in place of each task's own
    normalize: str | None = None
    first_reference: bool = False
    config_dirs: tuple[Path, ...] = ()

    def __str__(self) -> str:
        parts = ["scored again" + (f" by {self.metric}" if self.metric else "")]
        if self.first_reference:
            parts.append("first references")
        if self.normalize:
            parts.append(f"normalize={self.normalize}")
        return ", ".join(parts)


def rescore(run: Run, data: dict[str, dict[str, Any]], how: Rescoring) -> None:
    """`data` is that of result.json."""
    for column, task in enumerate([*run.tasks, *run.held_out_scores]):
        predictions = TaskPredictions(run, column, task, data[task], how)
        if task in run.held_out_scores:
            stages = range(-1, len(run.stages))
            run.held_out_scores[task] = [predictions.score(stage) for stage in stages]
            continue
        if run.zero_shot:
            run.zero_shot[column] = predictions.score(-1)
        for stage, row in enumerate(run.scores):
            if row[column] is not None:
                row[column] = predictions.score(stage)
                if (how.normalize or how.metric) and predictions.matches_labels and run.invalid_labels:
                    run.invalid_labels[stage][column] = predictions.invalid_share(stage)
    run.setting_name += f", {how}"


class TaskPredictions:
    """Stage -1 is the untrained model."""

    def __init__(self, run: Run, column: int, task: str, facts: dict[str, Any], how: Rescoring) -> None:
        assert run.folder is not None
        self.folder, self.column, self.task, self.facts, self.how = run.folder, column, task, facts, how
        # As in a stream's settings, rouge_l reads any script in a user's own task.
        is_users_task = "reading" in (run.checksums | run.held_out_checksums)[task]
        asked = "rouge_l_unicode" if how.metric == "rouge_l" and is_users_task else how.metric
        answers = facts["labels"] or (row["references"][0] for row in self._predictions(len(run.stages) - 1))
        self.metric = normalized(asked or self._stored_metric(), how.normalize, answers)
        self.matches_labels = bool(facts["labels"]) and self.metric in EXACT_MATCHES.values()
        self.sources = self._read_sources() if reads_source(find_scorer(self.metric)) else None

    def score(self, stage: int) -> float:
        used = slice(1 if self.how.first_reference else None)
        return fmean(
            score_answer(self.metric, row["output"], row["references"][used], self.sources[at] if self.sources else "")
            for at, row in enumerate(self._predictions(stage))
        )

    def invalid_share(self, stage: int) -> float:
        labels = self.facts["labels"]
        return 100 - fmean(score_answer(self.metric, row["output"], labels) for row in self._predictions(stage))

    def _stored_metric(self) -> Metric:
        """A run folder may be somebody else's, so it alone never decides which code is imported."""
        metric = self.facts["metric"]
        module = metric.partition(".")[0]
        files = [folder / name for folder in self.how.config_dirs for name in (module, f"{module}.py")]
        if is_own(metric) and not (module.isidentifier() and any(map(Path.exists, files))):
            raise UserError(
                f"{self.folder.path} evaluated {self.task} by {metric}. Give the folder that holds {module} as "
                "--config-dir, or choose a --metric."
            )
        return str(metric)

    def _predictions(self, stage: int) -> list[dict[str, Any]]:
        return self._read(self.folder.predictions_path(stage, self.column, self.task))

    def _read_sources(self) -> list[str]:
        path = self.folder.sources_path(self.column, self.task)
        if not path.is_file():
            raise UserError(f"{self.metric} needs the inputs of {self.task}, which {self.folder.path} did not keep.")
        return [row["source"] for row in self._read(path)]

    def _read(self, path: Path) -> list[dict[str, Any]]:
        try:
            rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be scored again: it is missing or damaged.") from error
        if len(rows) != self.facts["scored"]:
            raise UserError(f"{path} cannot be scored again: it should have {self.facts['scored']} rows.")
        return rows
