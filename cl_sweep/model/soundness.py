"""Checks that the model which runs is the one in its folder, and that it can be trained to write."""

import re
from pathlib import Path
from typing import Any

import torch

from cl_sweep.console import counted
from cl_sweep.errors import UserError
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.fingerprint import ADAPTER

# Older checkpoints hold these constants, which a model now computes.
STORED_CONSTANT = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.(causal_mask|inv_freq|position_ids)$")
SEEN = 2  # tokens of the trial's four


def check_no_adapter(folder: Path) -> None:
    if (folder / ADAPTER[0]).is_file():
        raise UserError(
            f"{folder} also holds an adapter, {ADAPTER[0]}, which training would partly overwrite.\n"
            "Move it away, or save the model with the adapter merged in, by PEFT's merge_and_unload."
        )


def check_weights(backbone: Any, folder: Path) -> list[str]:
    """Returns warnings."""
    weights = {name: weight for name, weight in backbone.named_parameters() if weight.is_floating_point()}
    sums = torch.stack([weight.detach().sum(dtype=torch.float32) for weight in weights.values()])
    if damaged := [name for name, is_finite in zip(weights, sums.isfinite().tolist(), strict=True) if not is_finite]:
        raise UserError(f"The weights in {folder} have NaN or infinity in {damaged[0]}. Use a sound copy of the model.")

    unused = [name for name in backbone.unused_weights if not STORED_CONSTANT.search(name)]
    # The head and the like are the model's too, but a checkpoint may have another task's beside them.
    prefix = f"{backbone.base_model_prefix}."
    stacks = {match[0].removeprefix(prefix) for name in weights if (match := re.match(r".+?\.(?=\d+\.)", name))}
    if dropped := [name for name in unused if name.removeprefix(prefix).startswith(tuple(stacks))]:
        raise UserError(
            f"The model's blocks would lose {counted(len(dropped), 'weight')} in {folder}, such as {dropped[0]}, for "
            "which config.json has no place.\nUse the config that was saved with these weights."
        )
    if not unused:
        return []
    return [f"The model does not use {counted(len(unused), 'weight')} in its files, such as {unused[0]}."]


@torch.enable_grad()
def check_a_pass(adapter: Adapter) -> None:
    """Follows the gradient of the first tokens' logits, through transformers' own forward pass."""
    model, embedded = adapter.model.get_base_model(), []

    def watch(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens = torch.arange(10, 18, device=model.device).view(2, 4)
    # With padding, as in training: a model may mask in another way without it.
    inputs = {"input_ids": tokens, "attention_mask": (tokens < 17).long()}
    with model.get_input_embeddings().register_forward_hook(watch):
        more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        logits = model(**inputs, **more, use_cache=False).logits[:, :SEEN].float()
    if not logits.isfinite().all():
        raise UserError(
            "The untrained model gives NaN or infinity. Check its config.json, or try model.precision=fp32."
        )
    factors = [factor.weight for factor in adapter.factors[1::2]]
    gradients = torch.autograd.grad(logits.logsumexp(-1).sum(), [*factors, *embedded[:1]], allow_unused=True)

    if embedded and not model.config.is_encoder_decoder:
        seen, later = (part.float().norm() for part in gradients[-1].tensor_split([SEEN], dim=1))
        if later > 1e-5 * seen:
            raise UserError(
                "This model attends both ways, so it sees the tokens after the one that it predicts, and cl_sweep "
                "cannot train it.\nName a causal language model, or a T5 or Flan-T5, with model.path=."
            )
    # By kind, since a few tokens reach only some of a block's experts.
    kinds = [re.sub(r"\.\d+\.", ".N.", name) for name in adapter.layer_names]
    reached = {kind for kind, gradient in zip(kinds, gradients, strict=False) if gradient is not None}
    if idle := [kind for kind in kinds if kind not in reached]:
        raise UserError(
            f"The adapter on {idle[0]} would get no gradient from text. Leave that layer out of lora.targets."
        )
