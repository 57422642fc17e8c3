"""The probes: a few examples of earlier tasks, on which cues measure forgetting."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from cl_sweep.data.encoding import Example
from cl_sweep.methods.interface.memory import take_in_turn
from cl_sweep.methods.interface.task import Task
from cl_sweep.metrics.registry import text_score
from cl_sweep.replay.cues import Cue, Reading
from cl_sweep.seeds import shuffled
from cl_sweep.store.costs import Cost

if TYPE_CHECKING:
    from cl_sweep.model.learner import Learner, Probed


def unreplayed_rows(old_tasks: Sequence[Task], memory: Iterable[Example], count: int) -> list[Example]:
    """Each old task's share of `count`, from its training rows that are not in the memory.

    A share only shrinks as tasks are added, and its rows come in one order, so a run need keep no others.
    """
    # By prompt, since a task may repeat a row, and a memory may hold copies.
    replayed = {example.given for example in memory}
    rows = []
    for task in old_tasks:
        order = shuffled(task.examples, task.seed, "probe rows", task.name)
        rows += [row for row in order if row.given not in replayed][: math.ceil(count / len(old_tasks))]
    return rows


def draw_probes(pool: Iterable[Example], count: int, seed: int, next_task: str) -> list[Example]:
    """Spread over the old tasks, and so is any leading part of the list, such as the KL probes."""
    by_task = defaultdict(list)
    for example in pool:
        by_task[example.task].append(example)
    return take_in_turn(by_task, count, seed, "probes", next_task)


class Prober:
    """One measurement of the probes serves all cues."""

    def __init__(self, learner: "Learner", cues: Sequence[Cue], kl_count: int) -> None:
        self.learner = learner
        self.generates = any(cue.needs_outputs for cue in cues)
        self.kl_count = kl_count
        self.cost = Cost()
        self.probes: Sequence[Example] = ()
        self.snapshot: list[Any] = []
        self.last_hidden: list[Any] = []
        self.baseline_score = self.baseline_loss = 0.0

    def use(self, probes: Sequence[Example]) -> None:
        self.probes = probes if self.generates else probes[: self.kl_count]

    def take_snapshot(self) -> None:
        if self.probes:
            started = self.learner.clock()
            probed = self.learner.probe(self.probes, self.generates)
            self.snapshot, self.last_hidden = probed.features[: self.kl_count], probed.hidden[: self.kl_count]
            losses = self.learner.measure(self.probes, probed.features, ()).loss
            self.baseline_score, self.baseline_loss = self._score(probed, losses), fmean(losses)
            self.cost.add(self.probes, self.learner.clock() - started)

    def measure(self) -> Reading:
        started = self.learner.clock()
        probed = self.learner.probe(self.probes, self.generates)
        hidden = probed.hidden[: self.kl_count]
        measures = self.learner.measure(self.probes, probed.features, self.snapshot)
        reading = Reading(
            kl=fmean(measures.kl),
            loss=fmean(measures.loss),
            baseline_loss=self.baseline_loss,
            entropy=fmean(measures.entropy),
            hidden_change=self.learner.distance(self.last_hidden, hidden),
            score=self._score(probed, measures.loss),
            baseline_score=self.baseline_score,
        )
        self.last_hidden = hidden
        self.cost.add(self.probes, self.learner.clock() - started)
        return reading

    def _score(self, probed: "Probed", losses: Sequence[float]) -> float:
        if not self.generates:
            return 0.0
        # Windows of raw text have their task's score, pooled as in evaluation.
        sizes = {it.task: [len(row.answer) * (row.task == it.task) for row in self.probes] for it in self.probes}
        pairs = zip(self.probes, probed.outputs, strict=True)
        return fmean(text_score(losses, sizes[it.task]) if it.is_raw_text else it.score(out) for it, out in pairs) / 100

    def state_dict(self) -> dict[str, Any]:
        names = "snapshot", "last_hidden", "baseline_score", "baseline_loss"
        return {name: getattr(self, name) for name in names} | {"cost": vars(self.cost)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, cost=Cost(**state["cost"]))
