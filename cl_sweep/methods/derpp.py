"""DER++: Buzzega, Boschini, Porrello, Abati and Calderara, NeurIPS 2020, arXiv 2004.07211.

A reservoir keeps examples together with the logits that they had when they were trained on. Each step draws two
batches from it, the first to match those logits and the second to replay its answers:

    loss = CE + strength × mean (logits - stored logits)² + replay_strength × CE on the memory

The reservoir fills during a task, so the current task is replayed too. As in the authors' code, an example is offered
in every epoch and may be held twice.

Departures: only the logits at the answer's positions are kept, as the input of the frozen head. They come from a pass
of their own without dropout, just before the update. The default strengths are the authors' for CIFAR-100.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cl_sweep.methods import Example, Method, Model, NonNegative, Task, Tensor


@dataclass
class DerPlusPlus(Method):
    strength: NonNegative = 0.3
    replay_strength: NonNegative = 0.5

    needs_memory = True

    def __post_init__(self) -> None:
        self.seen = 0
        self.stored_logits: dict[Example, Tensor] = {}

    def begin_task(self, model: Model, task: Task) -> None:
        self.store_logits(model)  # of examples that a memory.rule has chosen

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        gradient = model.gradient(batch)
        if self.strength:
            gradient += self.strength * model.gradient(self.memory.sample(step), partial(self.logit_loss, model))
        if self.replay_strength:
            gradient += self.replay_strength * model.gradient(self.memory.sample(step))
        if not self.memory.rule:
            self.offer(batch, step)
            self.store_logits(model)
        model.update(gradient)

    def logit_loss(self, model: Model, logits: Tensor, example: Example) -> Tensor:
        return (logits - model.logits_from(self.stored_logits[example])).square().mean(-1)

    def offer(self, batch: Sequence[Example], step: int) -> None:
        random = self.task.random("reservoir", step)
        for example in (example for example in batch if example not in self.stored_logits):  # not what is mixed in
            copy = replace(example, id=f"{example.id}#{self.seen}")  # each copy has logits of its own
            self.memory.offer(copy, self.seen, random)
            self.seen += 1

    def store_logits(self, model: Model) -> None:
        new = [example for example in self.memory if example not in self.stored_logits]
        known = self.stored_logits | dict(zip(new, model.features(new), strict=True))
        self.stored_logits = {example: known[example] for example in self.memory}

    def remember(self, model: Model, task: Task) -> Iterable[Example]:
        return ()  # the reservoir has made its choice
