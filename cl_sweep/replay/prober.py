"""One measurement of the probes, which all cues share."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from cl_sweep.data.encoding import Example
from cl_sweep.replay.cues import Cue, Reading
from cl_sweep.replay.stateful import Stateful
from cl_sweep.store.costs import Cost

if TYPE_CHECKING:
    from cl_sweep.model.learner import Learner, Probed


class Prober(Stateful):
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
            self.baseline_score = self._score(probed)
            self.baseline_loss = fmean(self.learner.measure(self.probes, probed.features, ()).loss)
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
            score=self._score(probed),
            baseline_score=self.baseline_score,
        )
        self.last_hidden = hidden
        self.cost.add(self.probes, self.learner.clock() - started)
        return reading

    def _score(self, probed: "Probed") -> float:
        if not self.generates:
            return 0.0
        return fmean(probe.score(output) for probe, output in zip(self.probes, probed.outputs, strict=True)) / 100

    def state_dict(self) -> dict[str, Any]:
        return {
            "snapshot": self.snapshot,
            "last_hidden": self.last_hidden,
            "baseline_score": self.baseline_score,
            "baseline_loss": self.baseline_loss,
            "cost": vars(self.cost),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.snapshot, self.last_hidden = state["snapshot"], state["last_hidden"]
        self.baseline_score, self.baseline_loss = state["baseline_score"], state["baseline_loss"]
        self.cost = Cost(**state["cost"])
