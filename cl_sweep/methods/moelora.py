"""MoELoRA: Luo et al., 2024, arXiv 2402.12851, as continual-learning papers use it.

The rank is split among E experts, and each layer has a router G that weighs them for each token:

    W x + alpha / r × the sum over e of softmax(G x)_e B_e A_e x

All experts and routers train on every task. Nothing is frozen or replayed.

Departures: like those papers, this leaves out the original's contrastive loss between experts. The experts start
as any LoRA does here, and share one dropout mask.
"""

from dataclasses import dataclass

from cl_sweep.methods import Count, Method, Model, Tensor, UserError


@dataclass
class MoeLora(Method):
    experts: Count = 4

    def add_weights(self, model: Model, tasks: int) -> dict[str, Tensor]:
        import torch

        layers = model.layers()
        if len(layers[0].A) % self.experts:
            raise UserError(f"method.experts={self.experts} does not divide lora.r={len(layers[0].A)}. Change either.")
        return {
            f"router {number}": torch.nn.Linear(layer.A.shape[1], self.experts, bias=False).weight.detach()
            for number, layer in enumerate(layers)
        }

    def route_tokens(self, model: Model, layer: int, x: Tensor) -> Tensor:
        return (x @ model.extra_weights[f"router {layer}"].T).softmax(-1)
