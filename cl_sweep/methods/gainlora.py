"""GainLoRA: Liang et al., NeurIPS 2025, arXiv 2505.15424.

InfLoRA, in which all layers weigh each task's pair by a gate of that task. From the prompt's mean embedding p:

    h1 = SiLU(G1 p),   h2 = SiLU(G2 h1),   gate = |2 sigmoid(4 cos(key, h2)) - 1|

A new task copies the last G1 and G2, and its key is the top direction of h2 that old tasks lack. Bases of the old
tasks' p, h1 and h2 grow as InfLoRA's do. Each step of G1, G2 and the key is projected away from the basis of its input,
so that the new gate stays near 0 for old inputs. Each row then gets back the length that the step gave it.

Departures: this is the gate of the authors' code; the paper's has no cosine. Their p depends on the batch's padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cl_sweep.methods import Count, Example, Model, Task, Tensor
from cl_sweep.methods.inflora import InfLora, no_basis, outside, top_directions, unit_rows

GATE = ("G1", "G2", "key")  # each has a first dimension for the tasks


@dataclass
class GainLora(InfLora):
    hidden: Count = 100

    needs_answers = True  # a window of raw text has no prompt for the gates to read
    weights_by_task = GATE

    def add_weights(self, model: Model, tasks: int) -> dict[str, Tensor]:
        import torch

        return {
            "G1": torch.nn.Linear(model.width, self.hidden).weight.detach().repeat(tasks, 1, 1),
            "G2": torch.nn.Linear(self.hidden, model.width).weight.detach().repeat(tasks, 1, 1),
            "key": torch.empty(tasks, 1, model.width).uniform_(-1, 1),
        }

    def route_examples(self, model: Model, examples: Sequence[Example]) -> Tensor:
        import torch

        p, newest = pooled(model, examples), len(model.layer(0).frozen_A) // len(model.layer(0).A)
        gates = [gate(model.extra_weights["key"][at], gate_inputs(model, p, at)[2]) for at in range(newest + 1)]
        return torch.stack([*(old.detach() for old in gates[:-1]), gates[-1]], dim=1)

    def begin_task(self, model: Model, task: Task) -> None:
        super().begin_task(model, task)
        own = {name: model.extra_weights[name].detach() for name in GATE}  # views, so these edits are the model's
        if task.index == 0:
            self.gate_bases = [no_basis(own[name]) for name in GATE]
        else:
            for name in ("G1", "G2"):
                own[name][task.index] = own[name][task.index - 1]
        key = own["key"][task.index]
        key.copy_(top_directions(self.gate_moments(model)[2], self.gate_bases[2], 1) * key.norm())
        self.before = [own[name].clone() for name in GATE]

    def after_update(self, model: Model, gradient: Tensor, step: int, replaying: bool) -> None:
        at = self.task.index
        for name, before, basis in zip(GATE, self.before, self.gate_bases, strict=True):
            now = model.extra_weights[name].detach()
            before[at] = projected(before[at], now[at], basis) if at else now[at]
            now.copy_(before)  # which also takes any weight decay off the other tasks' gates

    def end_task(self, model: Model, task: Task) -> None:
        super().end_task(model, task)
        if task.index + 1 < task.stream_length:
            self.gate_bases = self.grown(self.gate_bases, self.gate_moments(model))

    def gate_moments(self, model: Model) -> list[Tensor]:
        return [(x.T @ x).detach() for x in gate_inputs(model, pooled(model, self.measured()), self.task.index)]


def pooled(model: Model, examples: Sequence[Example]) -> Tensor:
    import torch

    return torch.stack([model.embeddings(example).mean(0) for example in examples])


def gate_inputs(model: Model, p: Tensor, task: int) -> list[Tensor]:
    """p, h1 and h2."""
    from torch.nn.functional import silu

    h1 = silu(p @ model.extra_weights["G1"][task].T)
    return [p, h1, silu(h1 @ model.extra_weights["G2"][task].T)]


def gate(key: Tensor, h2: Tensor) -> Tensor:
    cosine = (unit_rows(key) * unit_rows(h2)).sum(-1)
    return (2 * (4 * cosine).sigmoid() - 1).abs()


def projected(before: Tensor, after: Tensor, basis: Tensor) -> Tensor:
    return unit_rows(before + outside(basis, (after - before).T).T) * after.norm(dim=-1, keepdim=True)
