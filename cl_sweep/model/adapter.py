"""The LoRA adapter: PEFT's layers, with all trainable weights in one flat fp32 vector, and any frozen ranks."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.functional import pad

from cl_sweep.config.run import LoraSettings
from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically
from cl_sweep.model.layer import Layer
from cl_sweep.model.layout import Layout, to_device
from cl_sweep.model.lora import Factor, GivenDropout, Masks, Router
from cl_sweep.model.targets import last_blocks

Snapshot = list[Tensor]  # the trainable weights, and then each factor's frozen ranks

# The layers of T5 that read the prompt. The others read the answer.
READS_SOURCE = re.compile(r"^encoder\.|EncDecAttention\.[kv]$")
# No adapter_config.json stands beside it, or PEFT would load the pairs without their router and say nothing.
ROUTED_FILE = "routed.safetensors"


class Adapter:
    """One vector makes the optimiser, the clip and `l2` a few operations each, however many layers there are."""

    def __init__(self, backbone: Any, settings: LoraSettings, seed: int) -> None:
        self.targets, self.scale = settings.targets, settings.alpha / settings.r
        config = LoraConfig(
            task_type="SEQ_2_SEQ_LM" if backbone.config.is_encoder_decoder else "CAUSAL_LM",
            r=settings.r,
            lora_alpha=settings.alpha,
            lora_dropout=settings.dropout,
            target_modules=list(settings.targets),
            **last_blocks(backbone, settings.layers),
        )
        # Drawn on the CPU, so that the start is the same on every device.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out")  # PEFT corrects it for GPT-2 by itself
            torch.default_generator.manual_seed(seed)
            self.model = get_peft_model(backbone, config, autocast_adapter_dtype=True).eval()

        self.layer_names = [name for name, module in backbone.named_modules() if isinstance(module, LoraLayer)]
        self.modules = [backbone.get_submodule(name) for name in self.layer_names]
        self.factors: list[Factor] = []  # each layer's A, then its B
        for layer in self.modules:
            layer.lora_dropout["default"] = GivenDropout(layer.in_features, settings.dropout)
            for rank_dim, factors in enumerate((layer.lora_A, layer.lora_B)):
                factors["default"] = Factor(factors["default"].weight, rank_dim)
                self.factors.append(factors["default"])
        self.masks = Masks([layer.lora_dropout["default"] for layer in self.modules], settings.dropout, backbone.device)
        self.router = Router()
        self.extra: dict[str, nn.Parameter] = {}  # a method's own weights, after the pairs in the vector
        self.swaps = 0  # how many `using` blocks are open
        self.pairs_started = 1
        self._flatten()

    def _flatten(self) -> None:
        """Makes each parameter, and its gradient, a view of one vector."""
        parts = [*(factor.weight for factor in self.factors), *self.extra.values()]
        self.sizes = [part.numel() for part in parts]
        self.weights = nn.Parameter(torch.cat([part.detach().float().flatten() for part in parts]))
        self.weights.grad = self.gradient = torch.zeros_like(self.weights)
        values, gradients = self.weights.data.split(self.sizes), self.gradient.split(self.sizes)
        for at, part in enumerate(parts):
            part.data, part.grad = values[at].view_as(part), gradients[at].view_as(part)

    def add_weights(self, initial: dict[str, Tensor]) -> None:
        """Before any optimiser exists, since `weights` becomes another vector."""
        if initial:
            self.extra |= {name: nn.Parameter(values.to(self.weights)) for name, values in initial.items()}
            self._flatten()

    def route(self, by_token: Any, by_example: Any) -> None:
        def set_gate(layer: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self.factors[2 * layer].gate = self.router.gate(layer, inputs[0])

        self.router.by_token, self.router.by_example = by_token, by_example
        if self.router.has_rule:
            for layer, module in enumerate(self.modules):
                module.register_forward_pre_hook(partial(set_gate, layer))

    def set_weights(self, weights: Tensor) -> None:
        self.weights.data.copy_(self.checked(weights, "weights"))

    def checked(self, vector: Any, what: str) -> Tensor:
        """torch would silently broadcast a vector of another shape."""
        if isinstance(vector, Tensor) and vector.shape == self.weights.shape:
            return vector.detach()
        given = f"has shape {tuple(vector.shape)}" if isinstance(vector, Tensor) else f"is a {type(vector).__name__}"
        raise UserError(f"What the method gave as {what} {given}. It should be a vector like model.weights.")

    def layers(self, vector: Tensor) -> list[Layer]:
        """Views of the weights, or of any vector like them."""
        self.checked(vector, "a vector")
        # The views that `split` gives cannot be used once the optimiser has stepped, and a method may keep these.
        pieces = torch.unsafe_split_with_sizes(vector, self.sizes)
        views = [piece.view_as(factor.weight) for piece, factor in zip(pieces, self.factors, strict=False)]
        return list(map(Layer, self.layer_names, views[::2], views[1::2], self.frozen[::2], self.frozen[1::2]))

    def for_each_layer(self, layout: Layout, function: Callable[[Layout], np.ndarray]) -> list[Tensor]:
        """`function` of the tokens that the layer reads: in T5, either the prompt's or the answer's."""
        own = to_device(function(layout), self.weights.device)
        of_source = to_device(function(layout.source), self.weights.device) if layout.source else own
        return [of_source if READS_SOURCE.search(name) else own for name in self.layer_names]

    @property
    def frozen(self) -> list[Tensor]:
        return [factor.frozen for factor in self.factors]

    @property
    def frozen_rank(self) -> int:
        return len(self.factors[0].frozen)

    def set_frozen(self, frozen: Sequence[Tensor]) -> None:
        for factor, ranks in zip(self.factors, frozen, strict=True):
            factor.frozen = ranks.to(self.weights.device)

    def grow(self, seed: int) -> None:
        """Freezes the trainable pairs, and starts new ones."""
        self.set_frozen([factor.joined().detach().clone() for factor in self.factors])
        self.reset(seed)

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        """Starts the trainable pairs as PEFT does: A Kaiming-uniform with a = √5, and B zero."""
        self.pairs_started += 1
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers(self.weights):
            layer.A.copy_(nn.init.kaiming_uniform_(torch.empty(layer.A.shape), a=5**0.5, generator=generator))
            layer.B.zero_()

    def snapshot(self, weights: Any, what: str = "weights") -> Snapshot:
        """The adapter with a given trainable vector, or replaced by a given (A, B) for each layer."""
        if not isinstance(weights, list):
            return [self.checked(weights, what).to(self.weights, copy=True), *self.frozen]
        shapes = [(layer.B.shape[0], layer.A.shape[1]) for layer in self.layers(self.weights)]
        is_pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in weights)
        if self.router.has_rule or not is_pairs or [(len(b), a.shape[-1]) for a, b in weights] != shapes:
            raise UserError(f"A list given as {what} needs an (A, B) for each of model.layers(), and no router.")
        rank = max(len(a) for a, _ in weights)  # PEFT has one rank for all layers
        padded = [(pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))) for a, b in weights]
        return [torch.zeros_like(self.weights), *(it.detach().to(self.weights) for pair in padded for it in pair)]

    def restore(self, snapshot: Snapshot) -> None:
        self.set_weights(snapshot[0])
        self.set_frozen(snapshot[1:])

    @contextmanager
    def using(self, snapshot: Snapshot, routed: bool = True) -> Iterator[None]:
        before, state = self.snapshot(self.weights), (self.swaps, self.pairs_started, self.router.is_suspended)
        self.restore(snapshot)
        self.swaps += 1
        self.router.is_suspended |= not routed
        try:
            yield
        finally:
            self.swaps, self.pairs_started, self.router.is_suspended = state
            self.restore(before)

    def switched_off(self) -> AbstractContextManager[None]:
        return self.using([torch.zeros_like(self.weights), *(it.no_ranks() for it in self.factors)], routed=False)

    @contextmanager
    def pass_set_aside(self) -> Iterator[None]:
        """For other passes between a forward pass and its backward one, which may compute it again."""
        masks, gates = self.masks.drawn, (self.router.example_gates, self.router.token_gates)
        self.masks.use(None)
        yield
        self.masks.use(masks)
        self.router.example_gates, self.router.token_gates = gates


def are_equal(one: Snapshot, other: Snapshot) -> bool:
    return all(a is b or a.equal(b.to(a.device)) for a, b in zip(one, other, strict=True))


def save_adapter(adapter: Adapter, folder: Path, base_model: str, revision: str | None) -> None:
    """As files that plain PEFT reads, unless the adapter has a router."""
    if adapter.router.has_rule:
        tensors = {f"{at:06d}": tensor.contiguous() for at, tensor in enumerate(adapter.snapshot(adapter.weights))}
        write_atomically(folder / ROUTED_FILE, save(tensors))
        return
    factors = [factor.joined().detach().clone().contiguous() for factor in adapter.factors]
    tensors = dict(zip(_peft_keys(adapter), factors, strict=True))
    write_atomically(folder / SAFETENSORS_WEIGHTS_NAME, save(tensors, metadata={"format": "pt"}))
    # One LoRA of all ranks. Its alpha grows with them, so that the scale alpha / r stays as it was in training.
    config, rank = copy(adapter.model.peft_config["default"]), len(factors[0])
    config.r, config.lora_alpha = rank, config.lora_alpha * (rank / config.r)
    config.base_model_name_or_path, config.revision, config.inference_mode = base_model, revision, True
    config.target_modules = sorted(config.target_modules)
    config.save_pretrained(folder)
    write_atomically(folder / CONFIG_NAME, (folder / CONFIG_NAME).read_bytes())  # on disk before result.json says so


def read_adapter(adapter: Adapter, folder: Path) -> Snapshot:
    if adapter.router.has_rule:
        return [tensor for _, tensor in sorted(load_file(folder / ROUTED_FILE).items())]
    tensors = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    factors = [tensors[key] for key in _peft_keys(adapter)]
    return adapter.snapshot(list(zip(factors[::2], factors[1::2], strict=True)))


def _peft_keys(adapter: Adapter) -> list[str]:
    return [f"base_model.model.{name}.lora_{factor}.weight" for name in adapter.layer_names for factor in "AB"]
