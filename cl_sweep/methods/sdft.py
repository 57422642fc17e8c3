"""SDFT: Shenfeld, Damani, Hübotter and Agrawal, 2026, arXiv 2601.19897.

The model samples its own answer y to each prompt. The teacher is an average of its weights, which is shown the
reference answer first. There is no cross-entropy:

    loss = the mean over answers of the mean over y's positions of KL(teacher ‖ student)
    teacher <- decay × teacher + (1 - decay) × weights,   after each step

Departures: this is the forward KL, which gave the authors' results; the paper writes the reverse one. They skip an
answer's first 3 positions, which would erase a label. Their teacher is a chat model that is asked to answer afresh. T5
is asked as in SQuAD. A base model reads the solved example twice, and is made to stop where y has become the reference.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cl_sweep.methods import Count, Example, Method, Model, Positive, Share, Task, Tensor, UserError, Whole

CHAT_PROMPT = "{instruction}\n{input}\n\nHere is a sample answer:\n{answer}\n\nNow give an answer of your own."
T5_PROMPT = "question: what is the answer? context: {input} The answer is {answer}"


@dataclass
class Sdft(Method):
    decay: Share = 0.99
    temperature: Positive = 1.0
    skipped_tokens: Whole = 0
    prompt: str | None = None  # the teacher's, with {answer} and any of {instruction} and {input}
    input_characters: Count = 2000  # of {input}

    needs_answers = True

    def __post_init__(self) -> None:
        if self.prompt is not None and "{answer}" not in self.prompt:
            raise ValueError("its prompt needs {answer}, or the teacher would know no more than the student")
        self.instructions: dict[str, str] = {}  # by task, since a batch may hold the memory's examples

    def begin_task(self, model: Model, task: Task) -> None:
        if task.train.loss_shards > 1:
            raise UserError("SDFT weighs all answers alike, which train.loss_shards would undo. Set it to 1.")
        self.teacher = model.weights.detach().clone()
        self.instructions[task.name] = task.instruction

    def observe(self, model: Model, batch: Sequence[Example], step: int) -> None:
        written = model.answered(batch, self.temperature)
        teacher = dict(zip(written, self.teacher_logits(model, batch, written), strict=True))
        mean_length = sum(len(example.answer) for example in written) / len(written)

        def loss(logits: Tensor, example: Example) -> Tensor:
            kl = divergence(teacher[example], logits)
            weights = kl.new_zeros(len(kl))
            weights[self.skipped_tokens :] = mean_length / max(1, len(kl) - self.skipped_tokens)
            return kl * weights  # `gradient` takes the mean over tokens, which this makes one over answers

        model.update(model.gradient(written, loss))

    def teacher_logits(self, model: Model, batch: Sequence[Example], written: Sequence[Example]) -> list[Tensor]:
        template = self.prompt or (T5_PROMPT if model.is_encoder_decoder else CHAT_PROMPT if model.is_chat else None)
        prompts = [self.informed(model, example, template) for example in batch]
        with model.using(self.teacher):
            found = model.logits(replace(it, answer=own.answer) for it, own in zip(prompts, written, strict=True))
        # The student can learn no answer that the teacher does not give.
        knows = [logits[0].argmax() == it.answer[0] for logits, it in zip(found, batch, strict=True)]
        model.log(teacher_starts_right=sum(knows[1:], start=knows[0].float()) / len(batch))
        for logits, example, own in zip(found, batch, written, strict=True):
            *words, stop = example.answer
            if not template and len(logits) > len(words) and list(own.answer[: len(words)]) == words:
                logits[len(words), stop] += 1e4
        return found

    def informed(self, model: Model, example: Example, template: str | None) -> Example:
        if not template:
            return replace(example, prompt=2 * (example.prompt + example.answer) + example.prompt)
        texts = {
            "instruction": self.instructions.get(example.task, ""),
            "input": example.short_input(self.input_characters),
            "answer": example.references[0],
        }
        return model.as_prompt(re.sub(r"\{(instruction|input|answer)\}", lambda it: texts[it[1]], template).strip())

    def after_update(self, model: Model, gradient: Tensor, step: int, replaying: bool) -> None:
        self.teacher = self.teacher.lerp(model.weights.detach(), 1 - self.decay)


def divergence(teacher_logits: Tensor, logits: Tensor) -> Tensor:
    teacher = teacher_logits.log_softmax(-1)
    return (teacher.exp() * (teacher - logits.log_softmax(-1))).sum(-1)
