"""The forward pass of a Llama-like model over a flat row of tokens, with the model's own weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cl_sweep.model.kernels import Kernels
from cl_sweep.model.pointwise import rms_norm, swiglu
from cl_sweep.model.projection import Projection
from cl_sweep.model.stacks import Updates

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
MLP_PIECE_TOKENS = 640


def why_not_packed(config: Any) -> str | None:
    """Why this forward pass would not be exact for a model, or None if it is."""
    if config.model_type not in ARCHITECTURES:
        return f"the fast path serves Llama, Mistral, Qwen2 and Qwen3, and this is {config.model_type}"
    if len(set(getattr(config, "layer_types", None) or ())) > 1:
        return "only some of the model's layers attend through a sliding window"
    if config.rope_parameters["rope_type"] not in STATIC_ROPE_TYPES:
        return "the model's position encoding depends on the length of the batch"
    if config.hidden_act != "silu":
        return f"the model's activation is {config.hidden_act}"
    if getattr(getattr(config, "quantization_config", None), "quant_method", "bitsandbytes") != "bitsandbytes":
        return "the model is quantised"
    return None


def sliding_window(model: Any) -> int | None:
    """How many tokens each one sees, itself included."""
    if model.config.model_type == "mistral":
        return model.config.sliding_window
    return getattr(model.model.layers[0].self_attn, "sliding_window", None)


class Block:
    def __init__(self, layer: Any, index: int, epsilon: float, kernels: Kernels) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.index, self.epsilon, self.head_size = index, epsilon, attention.head_dim
        self.qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj], kernels)
        self.out = Projection([attention.o_proj], kernels)
        self.gate_up = Projection([mlp.gate_proj, mlp.up_proj], kernels)
        self.down = Projection([mlp.down_proj], kernels)
        self.projections = (self.qkv, self.out, self.gate_up, self.down)
        self.attention_norm, self.mlp_norm = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.heads, self.key_heads, _ = (width // self.head_size for width in self.qkv.widths)
        self.head_norm = None
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm.weight, attention.k_norm.weight
            self.head_norm = torch.cat([query.expand(self.heads, -1), key.expand(self.key_heads, -1)])

    def __call__(
        self,
        hidden: Tensor,
        rotation: tuple[Tensor, Tensor],
        attend: Attention,
        updates: Updates,
        wanted: Tensor | None,
        in_pieces: bool,
    ) -> Tensor:
        qkv = self.qkv(rms_norm(hidden, self.attention_norm, self.epsilon), updates.get(self.qkv))
        turning, value = qkv.unflatten(1, (-1, self.head_size)).split([self.heads + self.key_heads, self.key_heads], 1)
        if self.head_norm is not None:
            turning = rms_norm(turning, self.head_norm, self.epsilon)
        cos, signed_sin = rotation
        turned = (turning * cos).addcmul_(turning.roll(self.head_size // 2, dims=-1), signed_sin)
        query, key = turned.split([self.heads, self.key_heads], 1)
        attended = attend(self.index, query, key, value).flatten(1)
        if wanted is not None:
            hidden, attended = hidden.index_select(0, wanted), attended.index_select(0, wanted)
        hidden = self.out(attended, updates.get(self.out), residual=hidden)
        if not in_pieces or len(hidden) <= MLP_PIECE_TOKENS:
            return self._add_mlp(hidden, updates)
        # The wide activations then stay in the processor's cache, and their memory is reused.
        for piece in hidden.tensor_split(-(-len(hidden) // MLP_PIECE_TOKENS)):
            piece.copy_(self._add_mlp(piece, updates))
        return hidden

    def _add_mlp(self, hidden: Tensor, updates: Updates) -> Tensor:
        wide = self.gate_up(rms_norm(hidden, self.mlp_norm, self.epsilon), updates.get(self.gate_up))
        return self.down(swiglu(wide), updates.get(self.down), residual=hidden)


class Decoder:
    def __init__(self, model: Any, kernels: Kernels, recomputes: bool) -> None:
        self.body, self.epsilon, self.recomputes = model.model, model.config.rms_norm_eps, recomputes
        self.blocks = [Block(layer, index, self.epsilon, kernels) for index, layer in enumerate(self.body.layers)]
        self.first_adapted = next(
            block.index for block in self.blocks if any(projection.adapted for projection in block.projections)
        )
        self.splits_mlp = True
        # Nothing reads the other tokens after the last attention, but an adapter there has dropout masks for all.
        self.can_narrow_last_block = not any(projection.adapted for projection in self.blocks[-1].projections[1:])

    def __call__(
        self,
        hidden: Tensor,
        positions: Tensor,
        attend: Attention,
        updates: Updates,
        start: int = 0,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """From the input of block `start` to the final hidden states of the `wanted` tokens, or of all."""
        early, late = (wanted, None) if self.can_narrow_last_block else (None, wanted)
        hidden = self.through(self.blocks[start:], hidden, positions, attend, updates, early)
        return rms_norm(hidden if late is None else hidden.index_select(0, late), self.body.norm.weight, self.epsilon)

    def through(
        self,
        blocks: list[Block],
        hidden: Tensor,
        positions: Tensor,
        attend: Attention,
        updates: Updates,
        wanted: Tensor | None = None,
    ) -> Tensor:
        cos, sin = (part[0, :, None] for part in self.body.rotary_emb(hidden, positions[None]))
        first_half, second_half = sin.chunk(2, dim=-1)
        rotation = cos, torch.cat([-first_half, second_half], dim=-1)
        trains = torch.is_grad_enabled()
        for block in blocks:
            # The frozen blocks' output is kept for other methods, so it must round alike in all.
            in_pieces = hidden.is_cpu and not trains and (self.splits_mlp or block.index < self.first_adapted)
            run: Any = block
            if self.recomputes and trains and block.index >= self.first_adapted:
                run = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
            hidden = run(hidden, rotation, attend, updates, wanted if block is blocks[-1] else None, in_pieces)
        return hidden
