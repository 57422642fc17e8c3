"""The LoRA adapter: PEFT's layers, with all trainable weights in one flat fp32 vector, and any frozen ranks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from cl_sweep.config.run import LoraSettings
from cl_sweep.errors import UserError
from cl_sweep.model.dropout import GivenDropout, Masks
from cl_sweep.model.factor import Factor
from cl_sweep.model.layer import Layer
from cl_sweep.model.routing import Router
from cl_sweep.model.targets import last_blocks

Snapshot = list[Tensor]  # the trainable weights, and then each factor's frozen ranks


class Adapter:
    """One vector makes the optimiser, the clip and `l2` a few operations each, however many layers there are."""

    def __init__(self, backbone: Any, settings: LoraSettings, seed: int) -> None:
        self.targets, self.scale, self.dropout_rate = settings.targets, settings.alpha / settings.r, settings.dropout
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
            self.model = get_peft_model(backbone, config, autocast_adapter_dtype=True)
        self.model.eval()

        self.swaps = 0  # how many `using` blocks are open
        self.pairs_started = 1
        self.router = Router()
        self.extra: dict[str, nn.Parameter] = {}  # a method's own, after the pairs in the vector
        self.layer_names: list[str] = []
        self.modules: list[Any] = []
        self.factors: list[Factor] = []  # each layer's A, then its B
        self.dropouts: list[GivenDropout] = []
        for name, layer in list(self.model.get_base_model().named_modules()):
            if isinstance(layer, LoraLayer):
                self.layer_names.append(name)
                self.modules.append(layer)
                for rank_dim, modules in enumerate((layer.lora_A, layer.lora_B)):
                    modules["default"] = Factor(modules["default"].weight, rank_dim)
                    self.factors.append(modules["default"])
                if settings.dropout:
                    self.dropouts.append(GivenDropout(layer.in_features, settings.dropout))
                    layer.lora_dropout["default"] = self.dropouts[-1]

        self._flatten()
        self.masks = Masks(self.dropouts, self.weights.device)
        # In T5, these layers see the prompt's tokens, and the others the answer's.
        self.reads_source = [
            name.startswith("encoder.") or name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
            for name in self.layer_names
        ]

    @property
    def _parts(self) -> list[nn.Parameter]:
        return [*(factor.weight for factor in self.factors), *self.extra.values()]

    def _flatten(self) -> None:
        parts = self._parts
        self.weights = nn.Parameter(torch.cat([part.detach().float().flatten() for part in parts]))
        self.weights.grad = self.gradient = torch.zeros_like(self.weights)
        sizes = [part.numel() for part in parts]
        for part, values, gradient in zip(
            parts, self.weights.data.split(sizes), self.gradient.split(sizes), strict=True
        ):
            part.data, part.grad = values.view_as(part), gradient.view_as(part)

    def add_weights(self, initial: dict[str, Tensor]) -> None:
        """Before any optimiser exists, since `weights` becomes another vector."""
        if initial:
            self.extra |= {name: nn.Parameter(values.to(self.weights)) for name, values in initial.items()}
            self._flatten()

    def route(self, by_token: Any, by_example: Any) -> None:
        self.router.by_token, self.router.by_example = by_token, by_example
        if self.router.has_rule:
            for number, module in enumerate(self.modules):
                module.register_forward_pre_hook(partial(self._set_gate, number))

    def _set_gate(self, layer: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.factors[2 * layer].gate = self.router.gate(layer, inputs[0])

    def set_weights(self, weights: Tensor) -> None:
        self.weights.data.copy_(self.checked(weights, "weights"))

    def checked(self, vector: Any, what: str) -> Tensor:
        """torch would silently broadcast a vector of another shape."""
        if not isinstance(vector, Tensor) or vector.shape != self.weights.shape:
            given = (
                f"has shape {tuple(vector.shape)}" if isinstance(vector, Tensor) else f"is a {type(vector).__name__}"
            )
            raise UserError(f"What the method gave as {what} {given}. It should be a vector like model.weights.")
        return vector.detach()

    def layers(self, vector: Tensor) -> list[Layer]:
        """Views of the weights, or of any vector like them."""
        self.checked(vector, "a vector")
        # The views that `split` gives cannot be used once the optimiser has stepped, and a method may keep these.
        pieces = torch.unsafe_split_with_sizes(vector, [part.numel() for part in self._parts])
        views = [piece.view_as(factor.weight) for piece, factor in zip(pieces, self.factors, strict=False)]
        return list(map(Layer, self.layer_names, views[::2], views[1::2], self.frozen[::2], self.frozen[1::2]))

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
            vector = self.checked(weights, what)
            return [vector.to(self.weights, copy=True), *self.frozen]
        shapes = [(layer.B.shape[0], layer.A.shape[1]) for layer in self.layers(self.weights)]
        is_pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in weights)
        if self.router.has_rule or not is_pairs or [(len(b), a.shape[-1]) for a, b in weights] != shapes:
            raise UserError(f"A list given as {what} needs an (A, B) for each of model.layers(), and no router.")
        rank = max(len(a) for a, _ in weights)  # PEFT has one rank for all layers
        padded = [
            (nn.functional.pad(a, (0, 0, 0, rank - len(a))), nn.functional.pad(b, (0, rank - len(a))))
            for a, b in weights
        ]
        return [
            torch.zeros_like(self.weights),
            *(factor.detach().to(self.weights) for pair in padded for factor in pair),
        ]

    def restore(self, snapshot: Snapshot) -> None:
        self.set_weights(snapshot[0])
        self.set_frozen(snapshot[1:])

    @contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        before, pairs_started = self.snapshot(self.weights), self.pairs_started
        self.restore(snapshot)
        self.swaps += 1
        try:
            yield
        finally:
            self.swaps, self.pairs_started = self.swaps - 1, pairs_started
            self.restore(before)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        was_suspended, self.router.is_suspended = self.router.is_suspended, True
        try:
            with self.using([torch.zeros_like(self.weights), *(factor.no_ranks() for factor in self.factors)]):
                yield
        finally:
            self.router.is_suspended = was_suspended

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
