"""adapter=full: the model's own weights are trained, whole or as factors of its matrices."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cl_sweep.errors import UserError
from cl_sweep.model.adapter import Adapter, Snapshot, own_part
from cl_sweep.model.device import return_freed_memory
from cl_sweep.model.layer import FactoredLayer, FullLayer
from cl_sweep.model.loading import load_backbone, quiet
from cl_sweep.model.targets import block_layers

# A step needs a few copies of what it updates, so a large vector is updated in pieces of at least this size.
PIECE_WEIGHTS, MAX_PIECES = 2**20, 128


class FullAdapter(Adapter):
    """The backbone is in fp32. In bf16 most steps would be rounded away, so there only the products are."""

    kind = "full"

    def __init__(self, backbone: Any, precision: str, folder: Path) -> None:
        super().__init__(backbone.eval(), block_layers(backbone), precision)
        self.folder = folder  # of the pretrained model
        self._take_parameters()
        # T5's `generate` calls the encoder by itself.
        for module in (backbone, backbone.encoder) if backbone.config.is_encoder_decoder else (backbone,):
            if precision == "bf16" and self.shards == 1:
                module.forward = torch.autocast(backbone.device.type, torch.bfloat16)(module.forward)

    def _take_parameters(self) -> None:
        self._flatten(list(self.backbone.requires_grad_().parameters()))

    def layers(self, vector: Tensor) -> list[Any]:
        views = dict(zip(self.parts, self.views(vector), strict=True))
        matrices = [_matrix(module, views[module.weight]) for module in self.modules]
        return list(map(FullLayer, self.layer_names, matrices))

    def outputs_of(self, layer: int) -> list[tuple[nn.Module, int]]:
        return [(self.modules[layer], len(_matrix(self.modules[layer])))]

    def zero_gradient(self) -> None:
        self._point_gradients_at(None)  # freed first
        self._make_room()
        self._point_gradients_at(torch.zeros_like(self.weights))

    def take_gradient(self) -> Tensor:
        gradient: Any = self.weights.grad
        self._point_gradients_at(None)
        return gradient

    def pieces(self, vector: Tensor) -> Sequence[Tensor]:
        own = own_part(vector.detach())
        return own.split(max(PIECE_WEIGHTS, -(-len(own) // MAX_PIECES)))

    def snapshot(self, weights: Any, what: str = "weights") -> Snapshot:
        self._make_room()
        return super().snapshot(weights, what)

    def _make_room(self) -> None:
        if self.weights.is_cpu and len(self.weights) > PIECE_WEIGHTS:
            return_freed_memory()

    def untrained(self) -> Snapshot:
        return list(self._pretrained)

    @cached_property
    def _pretrained(self) -> Snapshot:
        """Read again when a method first asks for it, since most never do."""
        return self._snapshot_of(load_backbone(self.folder, "fp32", torch.device("cpu")).requires_grad_(False))

    def _snapshot_of(self, model: Any) -> Snapshot:
        return [torch.cat([weight.flatten() for weight in model.parameters()])]

    def save(self, folder: Path, tokenizer: Any, base_model: str, revision: str | None) -> None:
        """A whole model, as `from_pretrained` reads it."""
        self.before_passes()
        weights = self._whole_weights()
        if self.shard:
            return
        with quiet():
            self.backbone.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)  # ours is blank, and would hide the stop token
        for path in filter(Path.is_file, folder.iterdir()):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # on disk before result.json is

    def _whole_weights(self) -> dict[str, Any]:
        return self.backbone.state_dict()


class FactoredAdapter(FullAdapter):
    """Each matrix of the blocks is a frozen rest plus U diag(s) Vᵀ, and nothing but those factors is trained."""

    def __init__(self, backbone: Any, precision: str, folder: Path, trained_rank: Callable[[int], int]) -> None:
        self.trained_rank = trained_rank
        super().__init__(backbone, precision, folder)

    def _take_parameters(self) -> None:
        self.backbone.requires_grad_(False)
        self.rests = [_matrix(module).clone() for module in self.modules]
        factors = []
        for module, rest in zip(self.modules, self.rests, strict=True):
            module.weight.requires_grad_()
            rank = self.trained_rank(min(rest.shape))
            factors += [rest.new_zeros(shape) for shape in ((len(rest), rank), (rank,), (rest.shape[1], rank))]
        self._flatten(list(map(nn.Parameter, factors)))

    def layers(self, vector: Tensor) -> list[Any]:
        views = self.views(vector)
        return list(map(FactoredLayer, self.layer_names, views[::3], views[1::3], views[2::3], self.rests))

    def outputs_of(self, layer: int) -> list[tuple[nn.Module, int]]:
        raise UserError("The factors of a matrix have no outputs of their own to sum.")

    @torch.no_grad()
    def set_factors(self, factors: Sequence[Sequence[Tensor]]) -> None:
        """The rests take up the difference, so that the matrices stay as they are."""
        layers = self.layers(self.weights)
        if [[it.shape for it in own] for own in factors] != [[it.U.shape, it.s.shape, it.V.shape] for it in layers]:
            raise UserError("model.set_factors needs a (U, s, V) for each of model.layers(), in that layer's shapes.")
        self.rests = [layer.W - (u * s) @ v.T for layer, (u, s, v) in zip(layers, factors, strict=True)]
        self.set_weights(torch.cat([factor.flatten() for own in factors for factor in own]))
        self.pairs_started += 1

    @torch.no_grad()
    def before_passes(self) -> None:
        for module, layer in zip(self.modules, self.layers(self.weights), strict=True):
            _matrix(module).copy_(layer.W)

    def zero_gradient(self) -> None:
        self.backbone.zero_grad()

    @torch.no_grad()
    def take_gradient(self) -> Tensor:
        """By the chain rule, from the gradient of each whole matrix."""
        gradient = torch.zeros_like(self.weights)
        for module, now, into in zip(self.modules, self.layers(self.weights), self.layers(gradient), strict=True):
            if module.weight.grad is not None:
                whole, module.weight.grad = _matrix(module, module.weight.grad), None
                along_v = whole @ now.V
                into.U.copy_(along_v * now.s)
                into.s.copy_((now.U * along_v).sum(0))
                into.V.copy_(whole.T @ now.U * now.s)
        return gradient

    @property
    def frozen(self) -> list[Tensor]:
        return self.rests

    def set_frozen(self, frozen: Sequence[Tensor]) -> None:
        self.rests = [rest.to(self.weights.device) for rest in frozen]

    def reset(self, seed: int) -> None:
        raise UserError("Factors cannot start afresh, as those of the bare model are 0 and would get no gradient.")

    def _snapshot_of(self, model: Any) -> Snapshot:
        return [torch.zeros_like(self.weights), *(_matrix(model.get_submodule(name)) for name in self.layer_names)]


def _matrix(module: Any, weight: Tensor | None = None) -> Tensor:
    """The module's weight, or a tensor like it, as outputs × inputs."""
    matrix = module.weight.data if weight is None else weight
    return matrix.T if isinstance(module, Conv1D) else matrix
