"""T5 over flat rows of tokens, with the model's own layers: none of its products sees padding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from cl_sweep.config.run import ComputeSettings
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.engines import Seq2SeqEngine, recomputed
from cl_sweep.model.fast.kernels import Gather, Kernels, dropped, gathering, multiplies_bf16, rms_norm
from cl_sweep.model.layout import Batch, Layout, pack, to_device

# From queries, keys and values of the shape (tokens, heads, head size), and a rate of dropout.
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class PackedT5Engine(Seq2SeqEngine):
    """Decoding stays with transformers, since its batches are sorted by length and have little padding."""

    name = "fast encoder-decoder"

    def __init__(self, adapter: Adapter, eos: int, compute: ComputeSettings) -> None:
        super().__init__(adapter, eos, compute)
        self.recomputes = compute.gradient_checkpointing
        Kernels(self.model).install(self.model)
        for norm in (layer for name, layer in self.model.named_modules() if name.endswith("layer_norm")):
            norm.forward = partial(rms_norm, weight=norm.weight, epsilon=norm.variance_epsilon)
        for dropout in (it for it in self.model.modules() if type(it) is nn.Dropout and self.device.type == "cpu"):
            dropout.forward = partial(_dropout, dropout)  # type: ignore[method-assign]

    def layout(self, batch: Batch) -> Layout:
        if self.adapter.router.by_example:  # whose gates need a row for each example, in the encoder and the decoder
            return super().layout(batch)
        return replace(pack(self._decoder_inputs(batch)), source=pack([example.prompt for example in batch]))

    def _forward(self, batch: Batch, layout: Layout, **options: Any) -> Any:
        if self.adapter.router.by_example:
            return super()._forward(batch, layout, **options)
        assert layout.source is not None
        model = self.model
        hidden = self._stack(model.decoder, layout, self._stack(model.encoder, layout.source))[None]
        scale = model.model_dim**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else 1
        return SimpleNamespace(logits=model.lm_head(hidden * scale), decoder_hidden_states=[hidden])

    def _stack(self, stack: Any, layout: Layout, encoded: Tensor | None = None) -> Tensor:
        bias = stack.block[0].layer[0].SelfAttention.compute_bias(_width(layout), _width(layout))
        if stack.is_decoder:
            bias = bias + torch.full_like(bias, -torch.inf).triu(1)
        attention = _each_alone if self.device.type == "cpu" else partial(_all_padded, self.device)
        within = attention(layout, layout, bias.contiguous())
        across = attention(layout, layout.source, None) if layout.source else None

        def run(block: Any, hidden: Tensor) -> Tensor:
            hidden = _add_attention(block.layer[0], block.layer[0].SelfAttention, hidden, None, within)
            if across:
                hidden = _add_attention(block.layer[1], block.layer[1].EncDecAttention, hidden, encoded, across)
            return block.layer[-1](hidden)

        hidden = stack.dropout(stack.embed_tokens(to_device(layout.tokens, self.device)))
        for block in stack.block:
            hidden = (
                recomputed(run, block, hidden, has_dropout=block.training) if self.recomputes else run(block, hidden)
            )
        return stack.dropout(stack.final_layer_norm(hidden))


def _dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    return dropped(x, layer.p * layer.training)


def _add_attention(layer: Any, attention: Any, hidden: Tensor, source: Tensor | None, attend: Attend) -> Tensor:
    x = layer.layer_norm(hidden)
    source = x if source is None else source
    heads = (
        it.unflatten(1, (attention.n_heads, -1)) for it in (attention.q(x), attention.k(source), attention.v(source))
    )
    query, key, value = heads
    return hidden + layer.dropout(attention.o(attend(query, key, value, attention.dropout * attention.training)))


def _attended(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rate: float) -> Tensor:
    """For tensors of the shape (sequences, tokens, heads, head size). T5 does not scale its scores."""
    query, key, value = (it.transpose(1, 2) for it in (query, key, value))
    if not (rate and query.is_cpu):
        return scaled_dot_product_attention(query, key, value, bias, rate, scale=1.0).transpose(1, 2).flatten(2)
    # A CPU has no fused kernel with dropout.
    dtype = query.dtype if multiplies_bf16() else torch.float32
    scores = query.to(dtype) @ key.to(dtype).mT
    weights = dropped((scores if bias is None else scores.add_(bias)).softmax(-1), rate)
    return (weights @ value.to(dtype)).to(value.dtype).transpose(1, 2).flatten(2)


def _each_alone(queries: Layout, keys: Layout, bias: Tensor | None) -> Attend:
    """A CPU pays for each padded score, and little for a call."""
    lengths = [list(map(len, layout.slots)) for layout in (queries, keys, keys)]

    def attend(query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        outputs = []
        for q, k, v in zip(
            *(it[None].split(sizes, 1) for it, sizes in zip((query, key, value), lengths, strict=True)), strict=True
        ):
            outputs.append(_attended(q, k, v, None if bias is None else bias[..., : q.shape[1], : k.shape[1]], rate))
        return torch.cat(outputs, dim=1)[0]

    return attend


def _all_padded(device: torch.device, queries: Layout, keys: Layout, bias: Tensor | None) -> Attend:
    is_query, is_key = (np.arange(_width(it)) < [[len(slots)] for slots in it.slots] for it in (queries, keys))
    gatherings = [gathering(it.in_rows(_width(it)).ravel(), len(it.tokens)) for it in (queries, keys)]
    gatherings.append(gathering(np.flatnonzero(is_query), is_query.size))
    of_queries, of_keys, wanted = ([to_device(it, device) for it in indices] for indices in gatherings)
    mask = to_device(is_key[:, None, None], device)
    mask = mask if bias is None else torch.where(mask, bias, -torch.inf)

    def attend(query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        pairs = (query, of_queries), (key, of_keys), (value, of_keys)
        q, k, v = (Gather.apply(x, *indices).unflatten(0, (len(is_key), -1)) for x, indices in pairs)
        return Gather.apply(_attended(q, k, v, mask, rate).flatten(0, 1), *wanted)

    return attend


def _width(layout: Layout) -> int:
    """A multiple of 8, or a GPU's attention would pad the mask in every layer, and keep each copy."""
    return -(-max(map(len, layout.slots)) // 8) * 8
