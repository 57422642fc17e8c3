"""The layers that get the adapter: some in every block of the language model, and none outside it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from peft import LoraConfig
from transformers.pytorch_utils import Conv1D

from cl_sweep.config.run import LoraSettings
from cl_sweep.errors import UserError

ALL_LINEAR = "all-linear"
DEFAULT_TARGETS = ("q_proj", "v_proj")
# What a block without them has in their place: T5's names, or one layer for all that the block's mixer reads.
STAND_INS = ("q", "v", "qkv_proj", "c_attn", "query_key_value", "Wqkv", "in_proj_qkv", "in_proj_qkvz", "in_proj")
IN_A_BLOCK = re.compile(r"(?P<stack>.+?)\.(?P<number>\d+)\..+")

Block = tuple[str, int]  # its stack's name, and its number


def fit_targets(model: Any, lora: LoraSettings) -> tuple[str, ...]:
    """The targets to give PEFT, which itself is content as long as any one target matches any one layer."""
    numbers = last_blocks(model, lora.layers).get("layers_to_transform")
    own = _language_layers(model)
    layers = [layer for layer, block in own.items() if numbers is None or (block and block[1] in numbers)]
    blocks: dict[Block, list[str]] = {}
    for layer in layers:
        if block := own[layer]:
            blocks.setdefault(block, []).append(layer)

    targets = lora.targets
    if targets == DEFAULT_TARGETS:
        targets = tuple(sorted({name for block in blocks.values() for name in _usual_targets(block)}))
    elif ALL_LINEAR in targets:
        if len(targets) > 1:
            raise UserError(f"lora.targets mixes {ALL_LINEAR} with other names. Give it alone, or name the layers.")
        # Some routers of experts are linear layers by descent, but return their choice of experts too.
        layers = [layer for layer in layers if not type(model.get_submodule(layer)).__name__.endswith("Router")]
        targets = tuple(sorted(short_names(layers)))
    else:
        _check_typed(targets, layers, list(blocks.values()))
    others = (name for name, _ in model.named_modules() if name not in own)
    if _matching(targets, others) or _reach_fused_experts(targets, model):
        return tuple(_matching(targets, layers))  # a vision tower, say, has the same short names
    return targets


def last_blocks(model: Any, count: float | None) -> dict[str, Any]:
    """The arguments of LoraConfig that put the adapter on the last `count` blocks, in T5 of both stacks."""
    if count is None:
        return {}
    stacks = {(name.rpartition(".")[2], len(model.get_submodule(name))) for name in stack_names(model)}
    if len(stacks) != 1:
        raise UserError("lora.layers needs a model with one stack of layers, or two of one depth. Set it to null.")
    [(name, depth)] = stacks
    count = int(count) or max(1, round(count * depth))
    if count > depth:
        raise UserError(f"lora.layers={count} is more than the model's {depth} layers. Lower it, or set it to null.")
    return {"layers_to_transform": list(range(depth - count, depth)), "layers_pattern": name}


def block_layers(model: Any) -> list[str]:
    """The linear layers inside the language model's blocks, in the order of the modules."""
    return [layer for layer, block in _language_layers(model).items() if block]


def stack_names(model: Any) -> set[str]:
    """The lists of the language model's blocks, such as model.layers."""
    return {block[0] for block in _language_layers(model).values() if block}


def _usual_targets(block: Sequence[str]) -> list[str]:
    names = short_names(block)
    return [it for it in names if it in DEFAULT_TARGETS] or [it for it in names if it in STAND_INS] or names[:1]


def _check_typed(targets: Sequence[str], layers: Sequence[str], blocks: Sequence[Sequence[str]]) -> None:
    if unknown := [target for target in targets if not _matching([target], layers)]:
        choices = ", ".join(short_names(layers))
        raise UserError(f"The language model has no layer '{unknown[0]}'. Set lora.targets=[...] from: {choices}.")
    missed = [block for block in blocks if not _matching(targets, block)]
    if missed and not any("." in target for target in targets):
        choices, with_place = ", ".join(short_names(missed[0])), ".".join(_matching(targets, layers)[0].split(".")[-2:])
        raise UserError(
            f"lora.targets misses {len(missed)} of the model's {len(blocks)} blocks, which have {choices}.\n"
            f"Add one of those. To choose the other blocks, name a target with its place, as in {with_place}."
        )


def _reach_fused_experts(targets: Sequence[str], model: Any) -> bool:
    """PEFT may take a name like up_proj to mean the experts' stacked weights too, where no layer's input is seen."""
    config = LoraConfig(target_modules=list(targets))
    try:
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        convert_peft_config_for_transformers(config, model, conversions=None)
    except ImportError:  # a PEFT that takes names as they are
        return False
    except ValueError:  # the targets name half of a fused weight
        return True
    return bool(config.target_parameters)


def _language_layers(model: Any) -> dict[str, Block | None]:
    """The linear layers of the smallest module that has both the token embeddings and a stack of blocks."""
    modules, head, embeddings = dict(model.named_modules()), model.get_output_embeddings(), model.get_input_embeddings()
    linear = [name for name, it in modules.items() if isinstance(it, torch.nn.Linear | Conv1D) and it is not head]
    # Llama 3.2 Vision skips these blocks where there is no image.
    skipped = tuple({layer.partition("cross_attn.")[0] for layer in linear if ".cross_attn." in layer})
    layers = [layer for layer in linear if not layer.startswith(skipped)]
    path = next(name for name, module in modules.items() if module is embeddings).split(".")
    for end in reversed(range(len(path))):
        prefix = "".join(f"{part}." for part in path[:end])
        found = {layer: IN_A_BLOCK.fullmatch(layer) for layer in layers if layer.startswith(prefix)}
        if depths := [match["stack"].count(".") for match in found.values() if match]:
            return {
                layer: (match["stack"], int(match["number"])) if match else None
                for layer, match in found.items()
                if not match or match["stack"].count(".") == min(depths)
            }
    raise UserError(f"The model ({model.config.model_type}) has no blocks with linear layers for an adapter.")


def _matching(targets: Sequence[str], layers: Iterable[str]) -> list[str]:
    return [layer for layer in layers if f".{layer}".endswith(tuple(f".{target}" for target in targets))]


def short_names(layers: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
