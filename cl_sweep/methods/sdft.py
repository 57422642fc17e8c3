"""SDFT: Shenfeld, Damani, Hübotter and Agrawal, 2026, arXiv 2601.19897.

The model samples its own answer y to each prompt. The teacher is an average of its weights, which is shown the reference
answer first. There is no cross-entropy:

    loss = the mean over answers of the mean over y's positions of KL(teacher ‖ student)
    teacher <- decay × teacher + (1 - decay) × weights,   after each step

Departures: this is the forward KL, with which the authors got their results; the paper writes the reverse one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cl_sweep.methods import Count, Example, Method, Model, Positive, Share, Task, Whole

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Sdft(Method):
    decay: Share = 0.99
    temperature: Positive = 1.0
    skipped_tokens: Whole = 0
    shown: Count = 1

    def begin_task(self, model: Model, task: Task) -> None:
        self.teacher = model.weights.detach().clone()

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        written = model.answered(batch, self.temperature)
        with model.using(self.teacher):
            informed = [self.informed(example, own.answer) for example, own in zip(batch, written, strict=True)]
            teacher_logits = dict(zip(written, model.logits(informed), strict=True))
        mean_length = sum(len(example.answer) for example in written) / len(written)

        def loss(logits: "Tensor", example: Example) -> "Tensor":
            kl = divergence(teacher_logits[example], logits)
            weights = kl.new_zeros(len(kl))
            weights[self.skipped_tokens :] = mean_length / max(1, len(kl) - self.skipped_tokens)
            return kl * weights  # `gradient` takes the mean over tokens, which this makes one over answers

        model.update(model.gradient(written, loss))

    def informed(self, example: Example, answer: tuple[int, ...]) -> Example:
        return replace(example, prompt=(example.prompt + example.answer) * self.shown + example.prompt, answer=answer)

    def after_update(self, model: Model, gradient: "Tensor", step: int, replaying: bool) -> None:
        self.teacher = self.teacher.lerp(model.weights.detach(), 1 - self.decay)


def divergence(teacher_logits: "Tensor", logits: "Tensor") -> "Tensor":
    teacher = teacher_logits.log_softmax(-1)
    return (teacher.exp() * (teacher - logits.log_softmax(-1))).sum(-1)
