"""One finished run as the analysis sees it, whether it came from a run folder or from a CSV file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from cl_sweep.metrics import backward_transfer, forward_transfer, overall_performance
from cl_sweep.store.folder import RunFolder

Matrix = list[list[float | None]]

# Where there is no label set to give a chance level.
LEARNED_FLOOR = 5.0


def chance_level(majority: float, examples: int) -> float:
    """What always giving the commonest label scores, plus two standard errors; a perfect score is never chance."""
    return min(majority + 2 * math.sqrt(majority * (100 - majority) / examples), 99.99)


def mean_of_all(values: Sequence[float | None]) -> float | None:
    """None if any value is lacking, since a mean of the others would be another measure."""
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


@dataclass
class Run:
    source: str
    stream: str
    order: str
    seed: str
    method: str
    label: str
    tasks: list[str]
    stages: list[str]
    scores: Matrix
    setting: dict[str, Any]  # all that determines the result, beside the method, the seed and the tasks
    setting_name: str
    method_settings: dict[str, Any] = field(default_factory=dict)
    checksums: dict[str, Any] = field(default_factory=dict)
    chance: dict[str, float] = field(default_factory=dict)
    evaluated: dict[str, int] = field(default_factory=dict)  # examples, by task
    invalid_labels: Matrix | None = None
    costs: dict[str, float] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    folder: RunFolder | None = None
    hash: str | None = None
    model: str | None = None
    recipe: str | None = None
    added_schedule: str | None = None
    tags: tuple[str, ...] = ()
    zero_shot: list[float | None] | None = None  # the untrained model's score on each task
    held_out_scores: dict[str, list[float | None]] = field(default_factory=dict)  # untrained, then after each stage
    held_out_checksums: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    labelled: str = ""  # when, if that is known
    plugin_code: dict[str, str] = field(default_factory=dict)  # by a plug-in's checksum, that without its comments

    @property
    def trial(self) -> tuple[str, str]:
        """What pairs it with a run of another method."""
        return self.order, self.seed

    @property
    def is_sequential(self) -> bool:
        return len(self.stages) == len(self.tasks)

    @property
    def has_predictions(self) -> bool:
        """An exported run has none."""
        return self.folder is not None and (self.folder.path / "predictions").is_dir()

    @cached_property
    def measured(self) -> dict[str, float | None]:
        """`measures`, computed once, for use after the scores have been read."""
        return self.measures()

    def measures(self) -> dict[str, float | None]:
        """None where a measure is undefined, or needs scores that were not taken."""
        scores, earlier = self.scores, range(len(self.stages) - 1)
        seen = [[score for score in row[: stage + 1] if score is not None] for stage, row in enumerate(scores)]
        is_full = len(self.stages) > 1 and all(len(row) == stage + 1 for stage, row in enumerate(seen))
        invalid = [share for share in (self.invalid_labels or [[]])[-1] if share is not None]
        return {
            "op": overall_performance(scores),
            "bwt": backward_transfer(scores),
            "learned": fmean(self.just_learned().values()),
            "forgetting": fmean(max(row[i] for row in seen[i:]) - seen[-1][i] for i in earlier) if is_full else None,
            "average": fmean(map(fmean, seen)) if is_full else None,
            "invalid": fmean(invalid) if invalid else None,
            **self._forward_transfer(),
            **self.costs,
        }

    def _forward_transfer(self) -> dict[str, float | None]:
        untrained = [score for score in self.zero_shot or () if score is not None]
        has_untrained = len(untrained) == len(self.tasks)
        # Each task but the first, just before it is trained.
        raw = mean_of_all([self.scores[at - 1][at] for at in range(1, len(self.stages))])
        return {
            "untrained": fmean(untrained) if has_untrained else None,
            "fwt": forward_transfer(self.scores, untrained) if has_untrained and raw is not None else None,
            "fwt_raw": raw,
        }

    @property
    def held_out_set(self) -> dict[str, Any]:
        """Scores on held-out tasks compare only between runs in which this is equal."""
        return {task: self.held_out_checksums.get(task) for task in self.held_out_scores}

    def held_out_mean(self, stage: int) -> float | None:
        """Stage 0 is the untrained model."""
        return mean_of_all([scores[stage] for scores in self.held_out_scores.values()])

    def just_learned(self) -> dict[str, float]:
        last = len(self.stages) - 1  # joint training learns every task in its one stage
        return {task: self.scores[min(at, last)][at] or 0.0 for at, task in enumerate(self.tasks)}

    def never_learned(self) -> list[str]:
        """The tasks that were at chance level, or near 0, even just after training on them."""
        return [task for task, score in self.just_learned().items() if score <= self.chance.get(task, LEARNED_FLOOR)]
