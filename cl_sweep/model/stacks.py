"""The adapter as each projection's `Update`, made for all blocks at once: a few operations, however deep the model."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from cl_sweep.model.adapter import Adapter
from cl_sweep.model.projection import Projection, Update

# Above this, as for a merge of dense updates, a second copy of the adapter would cost more than it saves.
MAX_RANK = 256

Updates = dict[Projection, Update]


class Stacks:
    def __init__(self, adapter: Adapter, blocks: Sequence[Sequence[Projection]], dtype: torch.dtype) -> None:
        self.adapter, self.dtype = adapter, dtype
        adapted = [[projection for projection in block if projection.adapted] for block in blocks]
        self.blocks = list(filter(None, adapted))
        projections = [projection for block in self.blocks for projection in block]
        patterns = {
            tuple(layer in part.adapted for part in block for layer in part.layers)
            for block, has_adapter in zip(blocks, adapted, strict=True)
            if has_adapter
        }
        self.is_regular = (
            len(patterns) == 1
            and all(projection.product for projection in projections)
            and [layer for projection in projections for layer in projection.adapted] == adapter.modules
        )

    @property
    def can_serve(self) -> bool:
        return self.is_regular and not self.adapter.router.has_rule and self.adapter.frozen_rank <= MAX_RANK

    def tensors(self) -> list[Tensor]:
        """An A and a B for each adapted projection of a block, with the blocks along the first dimension."""
        adapter, factors = self.adapter, iter(self._factors())
        scale = adapter.scale / (1 - adapter.dropout_rate if adapter.masks.drawn is not None else 1)
        tensors = []
        for projection in self.blocks[0]:
            downs, ups, total = [], [], sum(projection.widths)
            for layer, end in zip(projection.layers, accumulate(projection.widths), strict=True):
                if layer in projection.adapted:
                    down, up = next(factors), next(factors)
                    downs.append(down)
                    ups.append(torch.nn.functional.pad(up, (0, 0, end - up.shape[1], total - end)))
            tensors += [torch.stack(downs, dim=1).to(self.dtype), (torch.cat(ups, dim=2) * scale).to(self.dtype)]
        return tensors

    def updates(self, tensors: Sequence[Tensor], masks: Tensor | None) -> Updates:
        if not tensors:
            return {}
        by_block = zip(*(tensor.unbind() for tensor in tensors), strict=True)
        pairs = [pair for block in by_block for pair in zip(block[::2], block[1::2], strict=True)]
        keeps: Sequence[Tensor | None] = [None] * len(pairs)
        if masks is not None:
            widths = [len(down) * down.shape[2] for down, _ in pairs]
            pieces = masks.split([width * (len(masks) // sum(widths)) for width in widths])
            keeps = [piece.view(len(down), -1, down.shape[2]) for piece, (down, _) in zip(pieces, pairs, strict=True)]
        projections = [projection for block in self.blocks for projection in block]
        return {at: Update(*pair, keep) for at, pair, keep in zip(projections, pairs, keeps, strict=True)}

    def _factors(self) -> list[Tensor]:
        """Each A and B of a block, in the order of the adapter's vector."""
        adapter, count = self.adapter, len(self.adapter.factors) // len(self.blocks)
        sizes = [factor.weight.numel() for factor in adapter.factors[:count]]
        pieces = adapter.weights[: sum(sizes) * len(self.blocks)].view(len(self.blocks), -1).split(sizes, dim=1)
        stacks = []
        for at, (factor, piece) in enumerate(zip(adapter.factors, pieces, strict=False)):
            stack = piece.unflatten(1, factor.weight.shape)
            if adapter.frozen_rank:
                stack = torch.cat([torch.stack(adapter.frozen[at::count]), stack], dim=1 + factor.rank_dim)
            stacks.append(stack)
        return stacks
