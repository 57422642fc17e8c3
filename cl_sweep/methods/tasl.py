"""TaSL: Feng, Chu, Xu, Shi, Liu and Wu, ACL 2024, arXiv 2408.09857.

A unit is one whole tensor, and its importance the mean of Recurrent-KIF's score over its weights. The fifth of
the units that matter most are marked, for this task and for the past. At a task's end, each unit becomes

    0.7 old + 0.3 new if both mark it,  old if only the past does,  new if only this task does,  and else their mean.

The past's importance then becomes 0.7 past + 0.3 present. The next task trains from the merged adapter.

Departures: none from the authors' code, which means to skip a task's first 50 steps in scoring, and skips one. A higher
`skipped_steps` skips at most half of a task.
"""

from dataclasses import dataclass

from cl_sweep.methods import Method, Model, Share, Task, Tensor, Whole
from cl_sweep.methods.recurrent_kif import Importance, above_quantile

OLD_SHARES = (0.5, 0.0, 1.0, 0.7)  # where neither marks a unit, this task alone, the past alone, and both


@dataclass
class Tasl(Method):
    smoothing: Share = 0.85
    quantile: Share = 0.8
    skipped_steps: Whole = 1

    needs_layers = True
    compares_weights = True

    def begin_task(self, model: Model, task: Task) -> None:
        self.old, self.importance = model.weights.detach().clone(), Importance(self.smoothing)

    def after_update(self, model: Model, gradient: Tensor, step: int, replaying: bool) -> None:
        if not replaying and step > min(self.skipped_steps, self.task.steps // 2):
            self.importance.add(model.weights, model.clipped(gradient))

    def end_task(self, model: Model, task: Task) -> None:
        scores = self.importance.scores()
        present = scaled(scores.new_tensor([unit.mean().item() for unit in model.tensors(scores)]))
        if task.index == 0:
            self.past = present
            return
        merged = model.weights.detach().clone()
        shares = self.old_shares(self.past, present)
        for new, old, share in zip(model.tensors(merged), model.tensors(self.old), shares, strict=True):
            new.lerp_(old, share)
        model.set_weights(merged)
        self.past = scaled(0.7 * self.past + 0.3 * present)

    def old_shares(self, past: Tensor, present: Tensor) -> list[float]:
        cases = 2 * above_quantile(past, self.quantile).long() + above_quantile(present, self.quantile).long()
        return [OLD_SHARES[case] for case in cases.tolist()]


def scaled(scores: Tensor) -> Tensor:
    """To the range from 0 to 1. Equal scores all become 0."""
    above_least = scores - scores.min()
    return above_least / above_least.max() if above_least.any() else above_least
