"""The cues: signs of forgetting, read from the probes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    kl: float  # KL(snapshot ‖ now), averaged within a KL probe and then over them
    hidden_change: float  # how far the KL probes' final hidden states have moved since the last reading
    loss: float  # of the gold answers, averaged within a probe and then over them
    baseline_loss: float  # the same, at the snapshot
    entropy: float  # of the next token at the gold answers' positions, averaged likewise
    score: float  # the probes' mean score, from 0 to 1; 0 if no cue needs outputs
    baseline_score: float  # the same, at the snapshot


class Cue(ABC):
    name: str  # in the trace
    label: str  # in tables
    needs_outputs = False

    @abstractmethod
    def value(self, reading: Reading) -> float: ...


class KlCue(Cue):
    name = "kl"
    label = "KL"

    def value(self, reading: Reading) -> float:
        return reading.kl


class PerfCue(Cue):
    name = "perf"
    label = "Perf"
    needs_outputs = True

    def value(self, reading: Reading) -> float:
        return max(0.0, reading.baseline_score - reading.score)
