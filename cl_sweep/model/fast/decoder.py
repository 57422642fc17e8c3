"""The forward pass of a Llama-like model over a flat row of tokens, with the model's own weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from cl_sweep.model.engines import recomputed
from cl_sweep.model.fast.kernels import Kernels, SwiGlu, rms_norm
from cl_sweep.model.lora import Router
from cl_sweep.model.lora_adapter import LoraAdapter

MLP_PIECE_TOKENS = 640
# Above this, as for a merge of dense updates, a second copy of the adapter would cost more than it saves.
MAX_STACKED_RANK = 256

# For each adapted projection, three tensors with the adapters of its layers:
#   A     adapters × rank × inputs
#   B     outputs × (adapters × rank), scaled, and zero where a rank is another layer's
#   keep  adapters × tokens × inputs, or None without dropout
Updates = dict["Projection", tuple[Tensor, Tensor, Tensor | None]]
# From a layer's number and its queries, keys and values, each of the shape (tokens, heads, head size).
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Projection:
    """Linear layers that read the same input, such as q, k and v, as one product with one low-rank update."""

    def __init__(self, layers: Sequence[Any], kernels: Kernels) -> None:
        self.layers = layers
        self.adapted = [layer for layer in layers if isinstance(layer, LoraLayer)]
        bases = [layer.get_base_layer() if isinstance(layer, LoraLayer) else layer for layer in layers]
        self.widths: list[int] = [base.out_features for base in bases]
        self.product = None
        if all(type(base) is nn.Linear for base in bases):  # and not quantised
            bias = None if bases[0].bias is None else _joined([base.bias for base in bases])
            self.product = kernels.product(_joined([base.weight for base in bases]), bias)

    def __call__(self, x: Tensor, updates: Updates, residual: Tensor | None = None) -> Tensor:
        if self.product is None or (self.adapted and not updates):
            output = torch.cat([layer(x) for layer in self.layers], dim=-1)
            return output if residual is None else residual + output
        output = self.product(x, residual)
        if not self.adapted:
            return output
        A, B, keep = updates[self]
        x = x.to(A.dtype)
        if keep is None:
            ranks = x @ A.flatten(0, 1).t()
        elif x.is_cpu:
            # A CPU multiplies by booleans one at a time, and the batched product's backward pass reads across rows.
            kept = keep.view(torch.uint8).to(x.dtype)
            ranks = torch.cat([(x * mask) @ down.t() for mask, down in zip(kept, A, strict=True)], dim=1)
        else:
            ranks = torch.bmm(A, (x * keep).transpose(1, 2)).flatten(0, 1).t()
        return output.addmm_(ranks, B.t()) if output.dtype == x.dtype else output.add_(ranks @ B.t())


def _joined(parts: Sequence[nn.Parameter]) -> Tensor:
    """The parts become views of the result, so that no weight is held twice."""
    joined = torch.cat([part.data for part in parts]) if len(parts) > 1 else parts[0].data
    for part, view in zip(parts, joined.split([len(part) for part in parts]), strict=True):
        part.data = view
    return joined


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
        self, hidden: Tensor, rope: list[Tensor], attend: Attend, updates: Updates, only: Tensor | None, in_pieces: bool
    ) -> Tensor:
        qkv = self.qkv(rms_norm(hidden, self.attention_norm, self.epsilon), updates)
        turning, value = qkv.unflatten(1, (-1, self.head_size)).split([self.heads + self.key_heads, self.key_heads], 1)
        if self.head_norm is not None:
            turning = rms_norm(turning, self.head_norm, self.epsilon)
        cos, signed_sin = rope
        turned = (turning * cos).addcmul_(turning.roll(self.head_size // 2, dims=-1), signed_sin)
        query, key = turned.split([self.heads, self.key_heads], 1)
        attended = attend(self.index, query, key, value).flatten(1)
        if only is not None:
            hidden, attended = hidden.index_select(0, only), attended.index_select(0, only)
        hidden = self.out(attended, updates, residual=hidden)
        if not in_pieces or len(hidden) <= MLP_PIECE_TOKENS:
            return self._add_mlp(hidden, updates)
        # The wide activations then stay in the processor's cache, and their memory is reused.
        for piece in hidden.tensor_split(-(-len(hidden) // MLP_PIECE_TOKENS)):
            piece.copy_(self._add_mlp(piece, updates))
        return hidden

    def _add_mlp(self, hidden: Tensor, updates: Updates) -> Tensor:
        wide = self.gate_up(rms_norm(hidden, self.mlp_norm, self.epsilon), updates)
        return self.down(SwiGlu.apply(wide), updates, residual=hidden)


class Decoder:
    def __init__(self, model: Any, kernels: Kernels, router: Router, recomputes: bool) -> None:
        self.body, self.embed, self.epsilon = model.model, model.model.embed_tokens, model.config.rms_norm_eps
        self.router, self.recomputes, self.device, self.dtype = router, recomputes, model.device, model.dtype
        self.blocks = [Block(layer, index, self.epsilon, kernels) for index, layer in enumerate(self.body.layers)]
        self.first_adapted = next(block.index for block in self.blocks if any(it.adapted for it in block.projections))
        # How many tokens each one sees, itself included. None is all.
        has_window = model.config if model.config.model_type == "mistral" else self.body.layers[0].self_attn
        self.window: int | None = getattr(has_window, "sliding_window", None)
        # Nothing reads the other tokens after the last attention, but an adapter there has dropout masks for all.
        self.can_narrow_last_block = not any(projection.adapted for projection in self.blocks[-1].projections[1:])

    def __call__(
        self, hidden: Tensor, positions: Tensor, attend: Attend, updates: Updates, start: int = 0, only: Any = None
    ) -> Tensor:
        """From the input of block `start` to the final hidden states of all tokens, or `only` of those places."""
        early, late = (only, None) if self.can_narrow_last_block else (None, only)
        hidden = self.through(self.blocks[start:], hidden, positions, attend, updates, early)
        return rms_norm(hidden if late is None else hidden.index_select(0, late), self.body.norm.weight, self.epsilon)

    def through(
        self, blocks: list[Block], hidden: Tensor, positions: Tensor, attend: Attend, updates: Updates, only: Any = None
    ) -> Tensor:
        cos, sin = (part[0, :, None] for part in self.body.rotary_emb(hidden, positions[None]))
        first_half, second_half = sin.chunk(2, dim=-1)
        rope = [cos, torch.cat([-first_half, second_half], dim=-1)]
        for block in blocks:
            is_frozen = block.index < self.first_adapted
            # Gates by example fit the whole row only. Frozen blocks have none, and must round alike for all methods.
            in_pieces = hidden.is_cpu and not torch.is_grad_enabled() and (is_frozen or not self.router.by_example)
            run: Any = partial(recomputed, block) if self.recomputes and not is_frozen else block
            hidden = run(hidden, rope, attend, updates, only if block is blocks[-1] else None, in_pieces)
        return hidden


class StackedAdapter:
    """Makes the `Updates` for all blocks at once: a few operations, however deep the model is."""

    def __init__(self, adapter: LoraAdapter, blocks: Sequence[Sequence[Projection]], dtype: torch.dtype) -> None:
        self.adapter, self.dtype = adapter, dtype
        self.blocks = [block for block in blocks if any(part.adapted for part in block)]
        self.projections = [part for block in self.blocks for part in block if part.adapted]
        patterns = {tuple(it in part.adapted for part in block for it in part.layers) for block in self.blocks}
        has_all_layers = [layer for part in self.projections for layer in part.adapted] == adapter.modules
        self.is_regular = len(patterns) == 1 and has_all_layers and all(part.product for part in self.projections)

    @property
    def can_serve(self) -> bool:
        return self.is_regular and not self.adapter.router.has_rule and self.adapter.frozen_rank <= MAX_STACKED_RANK

    def pairs(self) -> list[Tensor]:
        """An A and a B for each adapted projection of a block, with the blocks along the first dimension."""
        masks, factors, pairs = self.adapter.masks, self._factors(), []
        scale = self.adapter.scale / (1 if masks.drawn is None else 1 - masks.rate)
        for projection in (part for part in self.blocks[0] if part.adapted):
            downs, ups, total = [], [], sum(projection.widths)
            for layer, end in zip(projection.layers, accumulate(projection.widths), strict=True):
                if layer in projection.adapted:
                    downs.append(next(factors))
                    ups.append(nn.functional.pad(next(factors), (0, 0, end - layer.out_features, total - end)))
            pairs += [torch.stack(downs, dim=1).to(self.dtype), (torch.cat(ups, dim=2) * scale).to(self.dtype)]
        return pairs

    def updates(self, pairs: Sequence[Tensor], masks: Tensor | None) -> Updates:
        """Views only, so that a CUDA graph can take the pairs as its inputs."""
        if not pairs:
            return {}
        flat = [factor for block in zip(*(stack.unbind() for stack in pairs), strict=True) for factor in block]
        downs, ups = flat[::2], flat[1::2]
        keeps: Sequence[Tensor | None] = [None] * len(downs)
        if masks is not None:
            widths = [len(down) * down.shape[2] for down in downs]
            pieces = masks.split([width * (len(masks) // sum(widths)) for width in widths])
            keeps = [piece.view(len(down), -1, down.shape[2]) for piece, down in zip(pieces, downs, strict=True)]
        return dict(zip(self.projections, zip(downs, ups, keeps, strict=True), strict=True))

    def _factors(self) -> Iterator[Tensor]:
        """Each A and B of a block with its frozen ranks, in the order of the adapter's vector."""
        adapter, count = self.adapter, len(self.adapter.factors) // len(self.blocks)
        by_block = adapter.weights[: sum(adapter.sizes[:count]) * len(self.blocks)].view(len(self.blocks), -1)
        for at, piece in enumerate(by_block.split(adapter.sizes[:count], dim=1)):
            stack = piece.unflatten(1, adapter.factors[at].weight.shape)
            if adapter.frozen_rank:
                stack = torch.cat([torch.stack(adapter.frozen[at::count]), stack], 1 + adapter.factors[at].rank_dim)
            yield stack
