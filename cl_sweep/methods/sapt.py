"""SAPT: Zhao, Wang, Hu, Zhao, Qin, Zhang, Yang, Xu and Che, ACL 2024, arXiv 2401.08295.

Each task gets a LoRA pair and a key, which are frozen after it. A small shared network turns the maximum of an input's
token embeddings into a query, and all layers add the pairs with the weights

    w = softmax over tasks j of (key_j · query / √d).

After a task, its mean w is stored, and a separate adapter learns to write inputs like the task's. Later steps add

    strength × the sum over old tasks j of KL(stored w of j ‖ w of j's generated inputs),

which trains the router alone. No old answer is rehearsed.

Departures: the mean w is taken over the task's training inputs, where the authors take its evaluation inputs. The query
pools the prompt only, and no checkpoint is chosen by a validation score. The generator is prompted with the task's
instruction and not a new token, trains for `generator_epochs` and not 5,000 steps, and is sampled with top-p 0.9. It
learns the two ends of a long input. With a weight decay, which is off by default, the frozen keys decay too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cl_sweep.methods import Count, Example, Method, Model, NonNegative, Task, Tensor


@dataclass
class Sapt(Method):
    strength: NonNegative = 0.1
    hidden: Count = 100
    generator_epochs: Count = 1
    input_characters: Count = 600  # of each input that the generator learns

    needs_answers = True
    restarts_adapter = True
    weights_by_task = ("keys",)

    def __post_init__(self) -> None:
        self.targets: dict[str, Tensor] = {}
        self.old_inputs: dict[str, Tensor] = {}  # pooled once a task, since the embeddings are frozen

    def add_weights(self, model: Model, tasks: int) -> dict[str, Tensor]:
        import torch

        return {
            "keys": torch.empty(tasks, model.width).uniform_(-1, 1),
            "down": torch.nn.Linear(model.width, self.hidden, bias=False).weight.detach(),
            "up": torch.nn.Linear(self.hidden, model.width, bias=False).weight.detach(),
            "gain": torch.ones(model.width),
            "bias": torch.zeros(model.width),
        }

    def route_examples(self, model: Model, examples: Sequence[Example]) -> Tensor:
        return log_attention(model, pooled(model, examples)).exp()

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index > 0:
            model.grow()
        kept = {name: [example for example in self.memory if example.task == name] for name in self.targets}
        self.old_inputs = {name: pooled(model, examples) for name, examples in kept.items() if examples}

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        if not (self.strength and self.old_inputs):
            return None
        terms = [divergence(self.targets[name], log_attention(model, x)) for name, x in self.old_inputs.items()]
        return self.strength * sum(terms[1:], start=terms[0])

    def end_task(self, model: Model, task: Task) -> None:
        self.targets[task.name] = self.route_examples(model, task.examples).mean(0).detach()

    def remember(self, model: Model, task: Task) -> Iterable[Example]:
        to_write = [task.example("", example.short_input(self.input_characters)) for example in task.examples]
        size, random = task.train.batch_size, task.random("generator")
        with model.scratch_adapter():
            for _ in range(self.generator_epochs):
                random.shuffle(to_write)
                for start in range(0, len(to_write), size):
                    model.update(model.gradient(to_write[start : start + size]))
            longest = max(len(example.answer) for example in to_write)
            texts = model.generate([to_write[0]] * self.memory.share(task), longest, temperature=1.0, top_p=0.9)
        inputs = [task.example(text, "") for text in texts if text]
        # Their answers serve only the passes of a schedule.
        return [task.example(item.input, answer) for item, answer in zip(inputs, model.generate(inputs), strict=True)]


def pooled(model: Model, examples: Sequence[Example]) -> Tensor:
    import torch

    return torch.stack([model.embeddings(example).amax(0) for example in examples])


def log_attention(model: Model, inputs: Tensor) -> Tensor:
    import torch

    own, layer = model.extra_weights, model.layers()[0]
    old = len(layer.frozen_A) // len(layer.A)
    keys = torch.cat([own["keys"][:old].detach(), own["keys"][old : old + 1]])
    query = torch.nn.functional.silu(inputs @ own["down"].T @ own["up"].T)
    query = torch.nn.functional.layer_norm(query, [model.width], own["gain"], own["bias"])
    return (query @ keys.T / model.width**0.5).log_softmax(-1)


def divergence(target: Tensor, log_weights: Tensor) -> Tensor:
    """The mean KL(target ‖ weights) over rows. The target is 0 for the keys that came after it."""
    return (target.xlogy(target) - target * log_weights[:, : len(target)]).sum(-1).mean()
