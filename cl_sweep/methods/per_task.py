"""One LoRA adapter for each task: "PerTaskFT" in O-LoRA and its successors, "SingleFT" in TRACE.

Each task trains a fresh adapter on the untouched backbone, and is evaluated with that adapter alone. Nothing can be
forgotten, but the method is told the task at test time. An adapter's start depends on the task's name and not on its
place, so every order gives the same scores.
"""

from dataclasses import dataclass

from cl_sweep.methods import Method, Model, Task, Tensor, Weights


@dataclass
class PerTask(Method):
    restarts_adapter = True

    def __post_init__(self) -> None:
        self.adapters: dict[str, Tensor] = {}

    def begin_task(self, model: Model, task: Task) -> None:
        model.reset()

    def end_task(self, model: Model, task: Task) -> None:
        self.adapters[task.name] = model.weights.detach().clone()

    def weights_for(self, model: Model, task: Task) -> Weights:
        return self.adapters[task.name]
