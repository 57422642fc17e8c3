"""CLoRA: Lu, Qian, Yuan, Jiang and Wang, ACL 2025, arXiv 2410.16801.

Each layer draws, once, random P_A and P_B with k orthonormal columns, and the adapter is kept out of their span:

    loss = CE + strength / 2 × the sum over layers of ‖A P_A‖² + ‖Bᵀ P_B‖²

Where k reaches a matrix's width, its term is the plain squared norm.

Departures: the authors' release has the penalty alone. We train one adapter, with the same P for all tasks.
They have no default for k. Ours is half of each width, which in T5-large is the 512 of their example.
"""

from dataclasses import dataclass

from cl_sweep.methods import Count, Method, Model, NonNegative, Task, Tensor


@dataclass
class CLora(Method):
    strength: NonNegative = 1.0
    k: Count | None = None

    needs_pairs = True

    def begin_task(self, model: Model, task: Task) -> None:
        import torch

        if task.index == 0:
            generator = torch.Generator().manual_seed(task.seed)  # on the CPU, so that all devices draw alike
            self.spans = []
            for layer in model.layers():
                drawn = [torch.randn(n, self.k or n // 2, generator=generator) for n in (len(layer.A.T), len(layer.B))]
                self.spans.append([torch.linalg.qr(columns).Q.to(model.device) for columns in drawn])

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        if not self.strength:
            return None
        layers = zip(model.layers(), self.spans, strict=True)
        terms = [(it.A @ of_a).square().sum() + (it.B.T @ of_b).square().sum() for it, (of_a, of_b) in layers]
        return self.strength / 2 * sum(terms[1:], start=terms[0])
