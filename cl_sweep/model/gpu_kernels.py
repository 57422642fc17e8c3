"""A GPU's fused kernels. Each is used only if it runs here, and gives what torch's plain operations give in fp32.

No timing decides this: the kernels round differently, and a run's numbers must not depend on the machine's load.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_sweep.errors import first_line
from cl_sweep.model.decoder import Block
from cl_sweep.model.gpu_attention import PaddedAttention, VarlenAttention
from cl_sweep.model.packing import pack, pad_layout
from cl_sweep.model.pointwise import swiglu, turn

log = logging.getLogger(__name__)
Function = Callable[[Tensor], Tensor]

TOKENS = 256


def choose_attention(block: Block, window: int | None) -> Any:
    like = block.attention_norm
    if like.dtype == torch.float32:  # which FlashAttention does not take
        return PaddedAttention
    two_with_one_instruction = pack([(*range(30), *[1] * 150), (*range(30), *[2] * 50)], [30, 30])
    layout, real = pad_layout(two_with_one_instruction, TOKENS), len(two_with_one_instruction.tokens)
    heads = [block.heads, block.key_heads, block.key_heads]

    def attending(kind: Any) -> Function:
        return lambda x: kind.of(layout, like.device, window)(0, *x.split(heads, dim=1))[:real]

    def check() -> None:
        _hold(attending(VarlenAttention), attending(PaddedAttention), _random(like, sum(heads), block.head_size))

    return VarlenAttention if _passes(check, "variable-length attention") else PaddedAttention


def compile_blocks(blocks: Sequence[Block]) -> bool:
    """True if the blocks now have Triton's kernels."""
    block, like = blocks[0], blocks[0].attention_norm
    angles = _random(like, 1, block.head_size // 2)
    rotation = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=-1)

    def turning(function: Any) -> Function:
        return lambda x: torch.cat(function(x, block.key_heads, block.head_norm, block.epsilon, *rotation), dim=1)

    def install() -> None:
        compiled_turn, compiled_swiglu = _compiled()
        _hold(turning(compiled_turn), turning(turn), _random(like, block.heads + 2 * block.key_heads, block.head_size))
        _hold(compiled_swiglu, swiglu, _random(like, sum(block.gate_up.widths)))
        for each in blocks:
            each.turn, each.swiglu = compiled_turn, compiled_swiglu

    return _passes(install, "compiled kernels")


def _compiled() -> tuple[Any, Any]:
    from cl_sweep.model.triton_kernels import SwiGlu, Turn

    return Turn.apply, SwiGlu.apply


def _passes(check: Callable[[], None], what: str) -> bool:
    try:
        check()
    except Exception as error:  # a missing package or C compiler and an unknown card each raise their own kind
        log.warning("Going on without %s, which is slower: %s.", what, first_line(error))
        return False
    return True


def _random(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(TOKENS, *shape, generator=torch.Generator().manual_seed(0)).to(like)


def _hold(fused: Function, plain: Function, x: Tensor) -> None:
    for found, exact in zip(_both_ways(fused, x), _both_ways(plain, x.float()), strict=True):
        if not (found - exact).norm() <= max(2 * torch.finfo(x.dtype).eps, 1e-5) * exact.norm():
            raise ArithmeticError("the result differs from that of torch's plain operations")


@torch.enable_grad()
def _both_ways(function: Function, x: Tensor) -> list[Tensor]:
    x = x.detach().requires_grad_()
    output = function(x)
    slope = x.detach().flip(0)[: len(output), : output.shape[1]].contiguous()
    return [output.detach(), *torch.autograd.grad(output, x, slope)]
