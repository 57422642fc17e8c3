"""Self-Synthesized Rehearsal: Huang, Cui, Wang, Yang, Liao, Song, Yao and Su, ACL 2024, arXiv 2403.01244.

After a task, the backbone without its adapter is shown two of the task's examples, and writes new inputs like them.
These are clustered by k-means, and each cluster gives its share of the budget, nearest its centre first. The adapter
that has just learned the task answers them. Later tasks train on their own data and all such examples.

Departures: inputs are embedded by the backbone's last hidden state and not by a separate sentence encoder, and are
sampled without a repetition penalty. The budget is the memory's, not 200 a task. The generated examples join the task's
batches, each once in an epoch, so that the task keeps the steps that it has in other methods. A demonstration shows the
two ends of a long input.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cl_sweep.methods import Count, Example, Method, Model, Task, UserError, Whole


@dataclass
class Ssr(Method):
    budget: Whole | None = None  # examples for each task; None is the memory's share
    candidates: Count = 5  # generated for each one that is kept
    select: Literal["kmeans", "random"] = "kmeans"
    clusters: Count = 20
    input_characters: Count = 600  # of each demonstration
    keep_unfinished: bool = False  # texts that never reach "Output:", for a backbone too weak to follow the pattern

    needs_answers = True

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index + 1 < task.stream_length and (self.budget or 0) > self.memory.share(task):
            raise UserError(
                f"method.budget={self.budget} is more than the memory's {self.memory.share(task)} examples of "
                f"{task.name}. Lower it, or raise memory.fraction."
            )

    def choose_batch(self, model: Model, step: int) -> Sequence[Example]:
        steps = self.task.steps // self.task.train.epochs
        epoch, within = divmod(step - 1, steps)
        order = self.task.random("rehearsal", epoch).sample(self.memory, len(self.memory))
        joining = order[within * len(order) // steps : (within + 1) * len(order) // steps]
        return [*self.task.batch(step), *joining]

    def remember(self, model: Model, task: Task) -> Iterable[Example]:
        budget = self.memory.share(task) if self.budget is None else self.budget
        with model.without_adapter():
            written = [task.example(text, "") for text in self.write_inputs(model, task, budget * self.candidates)]
            if self.select == "kmeans" and len(written) > budget:
                rows = self.most_typical(model.hidden_states(written).cpu().numpy(), budget, task)
                written = [written[row] for row in rows]
        chosen = written[:budget]
        return [task.example(item.input, answer) for item, answer in zip(chosen, model.generate(chosen), strict=True)]

    def write_inputs(self, model: Model, task: Task, count: int) -> list[str]:
        random = task.random("demonstrations")
        pool = random.sample(task.examples, min(len(task.examples), max(2, len(task.examples) // 100)))
        shown = [f"Input: {item.short_input(self.input_characters)}\nOutput: {item.references[0]}\n\n" for item in pool]
        head = f"{task.instruction}\n\n" if task.instruction else ""
        prompts = [head + "".join(random.sample(shown, min(2, len(shown)))) + "Input:" for _ in range(count)]
        longest = max(len(item.prompt) for item in task.examples)
        texts = model.generate(prompts, min(longest, self.input_characters // 2) + 8, temperature=0.9, top_p=0.6)
        inputs = map(input_in_an_answer if model.is_encoder_decoder else self.input_in, texts)
        copies = {item.short_input(self.input_characters).strip() for item in pool}
        return [text for text in dict.fromkeys(inputs) if text and text not in copies]

    def input_in(self, text: str) -> str:
        written, mark, _ = f"\n{text}".partition("\nOutput:")
        return written.strip() if (mark or self.keep_unfinished) and "\nInput:" not in written else ""

    def most_typical(self, vectors: np.ndarray, budget: int, task: Task) -> list[int]:
        from scipy.cluster.vq import kmeans, vq

        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        first = task.random("clusters").sample(range(len(vectors)), min(self.clusters, budget))
        cluster, distance = vq(vectors, kmeans(vectors, vectors[first])[0])
        nearest = np.argsort(distance, kind="stable")
        quotas = shares(np.bincount(cluster).tolist(), budget)
        return [row for at, quota in enumerate(quotas) for row in nearest[cluster[nearest] == at][:quota].tolist()]


def input_in_an_answer(text: str) -> str:
    """T5 has no line breaks, and stops by itself."""
    written = text.removeprefix("Input:").partition("Output:")[0]
    return "" if "Input:" in written else written.strip()


def shares(sizes: Sequence[int], budget: int) -> list[int]:
    return [round(budget * size / sum(sizes)) for size in sizes]
