"""ema.decay: a moving average of the weights, which is evaluated in their place and never trained."""

from typing import Any

from cl_sweep.model.adapter import Adapter
from cl_sweep.model.lora_adapter import LoraAdapter


class MovingAverage:
    def __init__(self, adapter: Adapter, decay: float) -> None:
        self.adapter, self.decay = adapter, decay
        self.snapshot = adapter.snapshot(adapter.weights)
        self._note_weights()

    def _note_weights(self) -> None:
        self.last, self.pairs_started = self.adapter.weights.detach().clone(), self.adapter.pairs_started

    def follow(self, has_stepped: bool) -> None:
        adapter, weights = self.adapter, self.adapter.weights.detach()
        average, *frozen = self.snapshot
        if not isinstance(adapter, LoraAdapter):
            frozen = adapter.frozen
        elif adapter.frozen_rank > len(frozen[0]):
            # A task goes on being evaluated with the average of its pair, or the switch would count as forgetting.
            with adapter.using(self.snapshot):
                frozen = adapter.all_ranks()
        if self.pairs_started != adapter.pairs_started:  # a new pair has nothing in common with the last
            average = weights.clone()
        elif has_stepped:
            average = self.decay * average + (1 - self.decay) * weights
        else:
            average = average + (weights - self.last)  # an edit between tasks, such as a merge, applies in full
        self.snapshot = [average, *frozen]
        self._note_weights()

    def state_dict(self) -> dict[str, Any]:
        return {"snapshot": self.snapshot}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.snapshot = [tensor.to(self.adapter.weights.device) for tensor in state["snapshot"]]
        self._note_weights()
