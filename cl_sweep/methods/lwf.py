"""Learning without Forgetting: Li and Hoiem, ECCV 2016, arXiv 1606.09282.

When a task begins, a copy of the adapter becomes the teacher. On the new task's batches, at the answer's positions:

    loss = (1 - strength) × CE + strength × T² × KL(softmax(teacher's logits / T) ‖ softmax(logits / T))

No old data is used.

Departures: the original is for images, with a head for each task. This is the form in which EasyCL applies it to
language models. `form=original` is CE + strength × KL, without T², for which the paper's strength is 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cl_sweep.methods import Example, Method, Model, NonNegative, Positive, Task, Tensor


@dataclass
class Lwf(Method):
    strength: NonNegative = 0.5
    temperature: Positive = 2.0
    form: Literal["mixture", "original"] = "mixture"

    def __post_init__(self) -> None:
        if self.form == "mixture" and self.strength > 1:
            raise ValueError("its strength is a share from 0 to 1, unless method.form=original")
        self.teacher: Tensor | None = None

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index > 0 and self.strength:
            self.teacher = model.weights.detach().clone()

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        if self.teacher is None:
            model.update(model.gradient(batch))
            return
        with model.using(self.teacher):
            teacher_logits = dict(zip(batch, model.logits(batch), strict=True))

        def loss(logits: Tensor, example: Example) -> Tensor:
            return self.combine(model.cross_entropy(logits, example), teacher_logits[example], logits)

        model.update(model.gradient(batch, loss))

    def combine(self, cross_entropy: Tensor, teacher_logits: Tensor, logits: Tensor) -> Tensor:
        teacher, student = ((values / self.temperature).log_softmax(-1) for values in (teacher_logits, logits))
        kl = (teacher.exp() * (teacher - student)).sum(-1)
        if self.form == "original":
            return cross_entropy + self.strength * kl
        return (1 - self.strength) * cross_entropy + self.strength * self.temperature**2 * kl
