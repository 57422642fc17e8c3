"""From a run's settings to its Learner, with checks that the model is the one in its folder and can learn to write."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.errors import UserError
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.device import choose_device, choose_precision, reuse_freed_memory
from cl_sweep.model.fast.engine import PackedEngine
from cl_sweep.model.fast.frozen import DiskCache
from cl_sweep.model.files import ADAPTER
from cl_sweep.model.full import FactoredAdapter, FullAdapter
from cl_sweep.model.learner import Learner
from cl_sweep.model.loading import ANOTHER_MODEL, load_backbone, load_config, load_outline
from cl_sweep.model.lora_adapter import LoraAdapter
from cl_sweep.model.targets import fit_targets, short_names, stack_names
from cl_sweep.seeds import derive_seed
from cl_sweep.store.identity import digest

log = logging.getLogger(__name__)

DEFAULT_THREADS = torch.get_num_threads()
CODE = digest([path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("[a-z]*.py"))])
# Older checkpoints hold these constants, which a model now computes.
STORED_CONSTANT = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.(causal_mask|inv_freq|position_ids)$")


def build_learner(
    settings: RunSettings, tokenizer: Any, folder: Path, trained_rank: Callable[[int], int] | None = None
) -> Learner:
    """With `trained_rank`, adapter=full trains factors of the matrices."""
    # `doctor` and `check` start no other processes, and try the run on one device.
    shards = settings.shards if torch.distributed.is_initialized() else 1
    torch.set_num_threads(settings.compute.threads or max(1, DEFAULT_THREADS // shards))
    device = choose_device(settings.compute.device)
    if device.index is not None:
        torch.cuda.set_device(device)  # or whatever names no device would take memory on GPU 0
    if (folder / ADAPTER[0]).is_file():
        raise UserError(
            f"{folder} also holds an adapter, {ADAPTER[0]}, which training would partly overwrite.\n"
            "Move it away, or save the model with the adapter merged in, by PEFT's merge_and_unload."
        )
    precision = choose_precision(settings.model.precision, device)
    if settings.adapter == "full":
        adapter, warnings = _full_adapter(folder, precision, device, trained_rank, shards)
    else:
        adapter, warnings = _lora_adapter(folder, precision, device, settings)
    learner = Learner(adapter, tokenizer, settings.train, settings.compute)
    learner.warnings = warnings
    if device.type == "cpu" and not learner.why_plain:
        reuse_freed_memory()
    return learner


def _lora_adapter(folder: Path, precision: str, device: torch.device, run: RunSettings) -> tuple[Adapter, list[str]]:
    lora = replace(run.lora, targets=fit_targets(load_outline(folder), run.lora))
    if lora.targets != run.lora.targets:
        log.info("In this model, the adapter goes on %s.", ", ".join(short_names(lora.targets)))
    backbone = load_backbone(folder, precision, device, run.model.quantization)
    warnings = _check_weights(backbone, folder)
    adapter = LoraAdapter(backbone, lora, derive_seed(run.seed, "adapter"), run.adapter)
    _check_a_pass(backbone, dict(zip(adapter.layer_names, (it.weight for it in adapter.factors[1::2]), strict=True)))
    return adapter, warnings


def _full_adapter(
    folder: Path, precision: str, device: torch.device, trained_rank: Callable[[int], int] | None, shards: int
) -> tuple[Adapter, list[str]]:
    if getattr(load_config(folder), "quantization_config", None):
        raise UserError(f"The weights in {folder} are quantised, so adapter=full cannot train them. Use adapter=lora.")
    backbone = load_backbone(folder, "fp32", device if shards == 1 else torch.device("cpu"))
    warnings = _check_weights(backbone, folder)
    _check_a_pass(backbone, {})
    if shards > 1:
        from cl_sweep.model.sharded import ShardedAdapter  # FSDP2 takes a second to import

        return ShardedAdapter(backbone, precision, folder, device), warnings
    if trained_rank:
        return FactoredAdapter(backbone, precision, folder, trained_rank), warnings
    return FullAdapter(backbone, precision, folder), warnings


def cache_frozen_blocks(
    learner: Learner, settings: RunSettings, model: dict[str, Any], environment: dict[str, Any]
) -> None:
    """Keeps the output of the blocks below the adapter, for all runs of the study with this model and environment."""
    engine, limit = learner.engine, round(settings.compute.frozen_cache_gb * 1e9)
    if limit and settings.lora.layers and isinstance(engine, PackedEngine):
        # Of the package's code, only this part's bears on that output.
        name = digest([model, engine.decoder.first_adapted, environment | {"code_version": CODE}])
        engine.cache_frozen_blocks(DiskCache(settings.study_dir / ".frozen_layers", name, limit))


def _check_weights(backbone: Any, folder: Path) -> list[str]:
    """Returns warnings."""
    for name, weight in backbone.named_parameters():
        if weight.is_floating_point() and not weight.detach().sum(dtype=torch.float32).isfinite():
            raise UserError(f"The weights in {folder} have NaN or infinity in {name}. Use a sound copy of the model.")
    unused = [name for name in backbone.unused_weights if not STORED_CONSTANT.search(name)]
    # Outside the blocks, a checkpoint may well hold more than the model, such as another task's head.
    prefix = f"{backbone.base_model_prefix}."
    stacks = tuple(f"{name}.".removeprefix(prefix) for name in stack_names(backbone))
    if dropped := [name for name in unused if name.removeprefix(prefix).startswith(stacks)]:
        raise UserError(
            f"The model's blocks would lose {counted(len(dropped), 'weight')} in {folder}, such as {dropped[0]}, for "
            "which config.json has no place.\nUse the config that was saved with these weights."
        )
    if not unused:
        return []
    return [f"The model does not use {counted(len(unused), 'weight')} in its files, such as {unused[0]}."]


@torch.enable_grad()
def _check_a_pass(model: Any, ups: dict[str, Any]) -> None:
    """Follows the gradient of the logits of two tokens out of four, to the input and to each layer's B."""
    embedded = []

    def watch(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens = torch.arange(10, 18, device=model.device).view(2, 4)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with model.get_input_embeddings().register_forward_hook(watch):
        # With padding, as in training: a model may mask in another way without it.
        logits = model(input_ids=tokens, attention_mask=(tokens < 17).long(), use_cache=False, **more).logits[:, :2]
    if not logits.isfinite().all():
        raise UserError("The untrained model gives NaN or infinity. Check config.json, or try model.precision=fp32.")
    watched = [*ups.values(), *embedded[:1]]
    gradients = torch.autograd.grad(logits.float().logsumexp(-1).sum(), watched, allow_unused=True) if watched else ()

    if embedded and not model.config.is_encoder_decoder:
        seen, later = (part.float().norm() for part in gradients[-1].tensor_split([2], dim=1))
        if later > 1e-5 * seen:
            raise UserError(f"This model sees the tokens after the one that it predicts.\n{ANOTHER_MODEL}")
    # By kind, since a few tokens reach only some of a block's experts.
    kinds = [re.sub(r"\.\d+\.", ".N.", name) for name in ups]
    reached = {kind for kind, gradient in zip(kinds, gradients, strict=False) if gradient is not None}
    if idle := [kind for kind in kinds if kind not in reached]:
        raise UserError(f"The adapter on {idle[0]} would get no gradient from text. Leave it out of lora.targets.")
