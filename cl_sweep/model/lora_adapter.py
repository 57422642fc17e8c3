"""LoRA, rsLoRA and DoRA: PEFT's layers, with any frozen ranks and gates, and the files that PEFT reads."""

import warnings
from collections.abc import Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.functional import pad

from cl_sweep.config.run import LoraSettings
from cl_sweep.errors import UserError, first_line
from cl_sweep.files import write_atomically
from cl_sweep.model.adapter import Adapter, Snapshot
from cl_sweep.model.layer import Layer
from cl_sweep.model.loading import DTYPES
from cl_sweep.model.lora import Factor, GivenDropout, Masks
from cl_sweep.model.targets import last_blocks

# No adapter_config.json stands beside it, or PEFT would load the pairs without their router and say nothing.
ROUTED_FILE = "routed.safetensors"


class LoraAdapter(Adapter):
    has_pairs = True

    def __init__(self, backbone: Any, settings: LoraSettings, seed: int, kind: str = "lora") -> None:
        config = LoraConfig(
            task_type="SEQ_2_SEQ_LM" if backbone.config.is_encoder_decoder else "CAUSAL_LM",
            r=settings.r,
            lora_alpha=settings.alpha,
            lora_dropout=settings.dropout,
            target_modules=list(settings.targets),
            use_dora=kind == "dora",
            use_rslora=kind == "rslora",
            **last_blocks(backbone, settings.layers),
        )
        # Drawn on the CPU, so that the start is the same on every device.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out")  # PEFT corrects it for GPT-2 by itself
            torch.default_generator.manual_seed(seed)
            try:
                self.model = get_peft_model(backbone, config, autocast_adapter_dtype=True).eval()
            except ValueError as error:  # for Mamba's out_proj, say
                raise UserError(f"{first_line(error)}.\nName other layers in lora.targets.") from error
        names = [name for name, module in backbone.named_modules() if isinstance(module, LoraLayer)]
        super().__init__(backbone, names, next(name for name, dtype in DTYPES.items() if dtype == backbone.dtype))
        self.kind, self.targets, self.scale = kind, settings.targets, self.modules[0].scaling["default"]

        self.factors: list[Factor] = []  # each layer's A, then its B
        for layer in self.modules:
            layer.lora_dropout["default"] = GivenDropout(layer.in_features, settings.dropout)
            for rank_dim, factors in enumerate((layer.lora_A, layer.lora_B)):
                factors["default"] = Factor(factors["default"].weight, rank_dim)
                self.factors.append(factors["default"])
        self.masks = Masks([layer.lora_dropout["default"] for layer in self.modules], settings.dropout, backbone.device)
        self.magnitudes = [_prepare_dora(layer) for layer in self.modules if kind == "dora"]
        self.first_magnitudes = [magnitude.detach().clone() for magnitude in self.magnitudes]
        self.add_weights({})

    def add_weights(self, initial: dict[str, Tensor]) -> None:
        """Before any optimiser exists, since `weights` becomes another vector."""
        self.extra |= {name: nn.Parameter(values.to(self.weights)) for name, values in initial.items()}
        self._flatten([*(factor.weight for factor in self.factors), *self.magnitudes, *self.extra.values()])
        self.gradient = torch.zeros_like(self.weights)
        self._point_gradients_at(self.gradient)

    def route(self, by_token: Any, by_example: Any) -> None:
        def set_gate(layer: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self.factors[2 * layer].gate = self.router.gate(layer, inputs[0])

        self.router.by_token, self.router.by_example = by_token, by_example
        if self.router.has_rule:
            for layer, module in enumerate(self.modules):
                module.register_forward_pre_hook(partial(set_gate, layer))

    def layers(self, vector: Tensor) -> list[Layer]:
        views = self.views(vector)
        return list(map(Layer, self.layer_names, views[::2], views[1::2], self.frozen[::2], self.frozen[1::2]))

    def layer(self, number: int) -> Layer:
        a, b = self.factors[2 * number : 2 * number + 2]
        return Layer(self.layer_names[number], a.weight, b.weight, a.frozen, b.frozen)

    def outputs_of(self, layer: int) -> list[tuple[nn.Module, int]]:
        a, b = self.factors[2 * layer : 2 * layer + 2]
        return [(a, len(a.weight)), (self.modules[layer], len(b.weight))]

    @property
    def trained_count(self) -> int:
        return sum(self.sizes) - sum(part.numel() for part in self.held_in(self.weights))

    def zero_gradient(self) -> None:
        self.gradient.zero_()

    def take_gradient(self) -> Tensor:
        return self.gradient.clone()

    def plus_gradient_of(self, penalty: Tensor, gradient: Tensor) -> Tensor:
        self.gradient.copy_(gradient)
        penalty.backward()
        return self.gradient

    @property
    def frozen(self) -> list[Tensor]:
        return [factor.frozen for factor in self.factors]

    @property
    def frozen_rank(self) -> int:
        return len(self.factors[0].frozen)

    def set_frozen(self, frozen: Sequence[Tensor]) -> None:
        for factor, ranks in zip(self.factors, frozen, strict=True):
            factor.frozen = ranks.to(self.weights.device)

    def all_ranks(self) -> list[Tensor]:
        return [factor.joined().detach().clone().contiguous() for factor in self.factors]

    def grow(self, seed: int) -> None:
        """Freezes the trainable pairs, and starts new ones."""
        self.set_frozen(self.all_ranks())
        self._start_pairs(seed)

    def reset(self, seed: int) -> None:
        self._start_pairs(seed)
        self._set_magnitudes(self.weights.detach(), self.first_magnitudes)

    @torch.no_grad()
    def _start_pairs(self, seed: int) -> None:
        """As PEFT does: A Kaiming-uniform with a = √5, and B zero."""
        self.pairs_started += 1
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers(self.weights):
            layer.A.copy_(nn.init.kaiming_uniform_(torch.empty(layer.A.shape), a=5**0.5, generator=generator))
            layer.B.zero_()

    def _set_magnitudes(self, vector: Tensor, magnitudes: Sequence[Tensor]) -> Tensor:
        for at, magnitude in enumerate(magnitudes, len(self.factors)):
            vector.narrow(0, sum(self.sizes[:at]), self.sizes[at]).copy_(magnitude)
        return vector

    def untrained(self) -> Snapshot:
        vector = self._set_magnitudes(torch.zeros_like(self.weights), self.first_magnitudes)
        return [vector, *(factor.no_ranks() for factor in self.factors)]

    def snapshot(self, weights: Any, what: str = "weights") -> Snapshot:
        """The adapter with a given trainable vector, or replaced by a given (A, B) for each layer."""
        if not isinstance(weights, list):
            return super().snapshot(weights, what)
        shapes = [(layer.B.shape[0], layer.A.shape[1]) for layer in self.layers(self.weights)]
        is_pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in weights)
        is_plain = not (self.router.has_rule or self.magnitudes)
        if not (is_plain and is_pairs) or [(len(b), a.shape[-1]) for a, b in weights] != shapes:
            raise UserError(
                f"A list given as {what} needs an (A, B) for each of model.layers(), and no router or DoRA."
            )
        rank = max(len(a) for a, _ in weights)  # PEFT has one rank for all layers
        padded = [(pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))) for a, b in weights]
        return [torch.zeros_like(self.weights), *(it.detach().to(self.weights) for pair in padded for it in pair)]

    def save(self, folder: Path, tokenizer: Any, base_model: str, revision: str | None) -> None:
        """As files that plain PEFT reads, unless the adapter has a router."""
        if self.router.has_rule:
            tensors = {f"{at:06d}": tensor.contiguous() for at, tensor in enumerate(self.snapshot(self.weights))}
            write_atomically(folder / ROUTED_FILE, save(tensors))
            return
        values = [*self.all_ranks(), *(magnitude.detach().clone() for magnitude in self.magnitudes)]
        tensors = dict(zip(self._peft_keys(), values, strict=True))
        write_atomically(folder / SAFETENSORS_WEIGHTS_NAME, save(tensors, metadata={"format": "pt"}))
        # One LoRA of all ranks. Its alpha grows with them, so that the scale stays as it was in training.
        config, rank = copy(self.model.peft_config["default"]), len(values[0])
        config.r, config.lora_alpha = rank, config.lora_alpha * (rank / config.r) ** (0.5 if config.use_rslora else 1)
        config.base_model_name_or_path, config.revision, config.inference_mode = base_model, revision, True
        config.target_modules = sorted(self.targets)  # PEFT shortens them, to names that may fit experts too
        config.save_pretrained(folder)
        write_atomically(folder / CONFIG_NAME, (folder / CONFIG_NAME).read_bytes())  # on disk before result.json is

    def load(self, folder: Path) -> None:
        if self.router.has_rule:
            self.restore([tensor for _, tensor in sorted(load_file(folder / ROUTED_FILE).items())])
            return
        tensors, count = load_file(folder / SAFETENSORS_WEIGHTS_NAME), len(self.factors)
        values = [tensors[key].to(self.weights) for key in self._peft_keys()]
        self.restore([self._set_magnitudes(torch.zeros_like(self.weights), values[count:]), *values[:count]])

    def _peft_keys(self) -> list[str]:
        layers = [f"base_model.model.{name}" for name in self.layer_names]
        of_pairs = [f"{layer}.lora_{factor}.weight" for layer in layers for factor in "AB"]
        return of_pairs + [f"{layer}.lora_magnitude_vector" for layer in layers if self.magnitudes]


def _prepare_dora(layer: Any) -> nn.Parameter:
    """Returns the layer's magnitudes."""

    def follow_dropout(module: Any, inputs: Any) -> None:  # PEFT's DoRA applies it in training mode only
        module.training = module.lora_dropout["default"].keep is not None

    layer.register_forward_pre_hook(follow_dropout)
    dora = layer.lora_magnitude_vector["default"]
    # PEFT would send an identity matrix through both factors, which is slow, and would count among their outputs.
    dora.get_lora_weight = lambda lora_A, lora_B, adapter_name: lora_B.joined() @ lora_A.joined()
    return dora.weight
