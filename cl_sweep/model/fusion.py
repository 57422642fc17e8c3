"""Puts compiled kernels into a GPU's blocks, if they can be built here and give what torch's own operations do."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_sweep.errors import first_line
from cl_sweep.model.decoder import Block
from cl_sweep.model.pointwise import swiglu, turn

log = logging.getLogger(__name__)

TRIED_TOKENS = 64


def fuse(blocks: Sequence[Block]) -> bool:
    """No timing decides this, since the kernels round differently, and a run's numbers must not depend on one."""
    try:
        fused = _compiled()
        _check(blocks[0], *fused)
    except Exception as error:  # Triton may be missing, lack a C compiler or not know the card, each with its own error
        log.warning("Going on without compiled kernels, which is slower: %s.", first_line(error))
        return False
    for block in blocks:
        block.turn, block.swiglu = fused
    return True


def _compiled() -> tuple[Any, Any]:
    from cl_sweep.model.triton_kernels import SwiGlu, Turn

    return Turn.apply, SwiGlu.apply


@torch.enable_grad()
def _check(block: Block, fused_turn: Any, fused_swiglu: Any) -> None:
    like, generator = block.attention_norm, torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(TRIED_TOKENS, *shape, generator=generator).to(like)

    qkv, angles = draw(block.heads + 2 * block.key_heads, block.head_size), draw(1, block.head_size // 2)
    rotation = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=-1)

    def turning(function: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.cat(function(x, block.key_heads, block.head_norm, block.epsilon, *rotation), dim=1)

    wide = draw(sum(block.gate_up.widths))
    for fused, plain, x in ((turning(fused_turn), turning(turn), qkv), (fused_swiglu, swiglu, wide)):
        for found, exact in zip(_both_ways(fused, x), _both_ways(plain, x.float()), strict=True):
            if not (found - exact).norm() <= max(torch.finfo(x.dtype).eps, 1e-5) * exact.norm():
                raise ArithmeticError("one gave another result than torch")


def _both_ways(function: Callable[[Tensor], Tensor], x: Tensor) -> list[Tensor]:
    x = x.detach().requires_grad_()
    output = function(x)
    return [output.detach(), *torch.autograd.grad(output, x, x.detach()[:, : output.shape[1]].flip(0))]
