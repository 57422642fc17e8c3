"""The adapter as files, and back. Plain PEFT reads them, unless the adapter has a router."""

from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file, save

from cl_sweep.files import write_atomically
from cl_sweep.model.adapter import Adapter, Snapshot
from cl_sweep.model.factor import Factor

# No adapter_config.json stands beside it, or PEFT would load the pairs without their router and say nothing.
ROUTED_FILE = "routed.safetensors"
PEFT_FILE = "adapter_model.safetensors"


def save_adapter(adapter: Adapter, folder: Path, base_model: str, revision: str | None) -> None:
    if adapter.router.has_rule:
        tensors = {f"{at:06d}": tensor.contiguous() for at, tensor in enumerate(adapter.snapshot(adapter.weights))}
        write_atomically(folder / ROUTED_FILE, save(tensors))
        return
    trained = adapter.model.peft_config["default"]
    rank = adapter.frozen_rank + trained.r
    # One LoRA of all ranks. Its alpha grows with them, so that the scale alpha / r stays as it was in training.
    joined = replace(
        trained,
        r=rank,
        lora_alpha=trained.lora_alpha * (rank / trained.r),
        base_model_name_or_path=base_model,
        revision=revision,
    )
    joined.target_modules = sorted(trained.target_modules)
    factors = {name: module for name, module in adapter.model.named_modules() if isinstance(module, Factor)}
    weights = {f"{name}.weight": factor.joined().detach().clone() for name, factor in factors.items()}
    adapter.model.peft_config["default"] = joined
    try:
        # With "auto", PEFT asks the hub whether the vocabulary was resized.
        adapter.model.save_pretrained(folder, save_embedding_layers=False, state_dict=weights)
    finally:
        adapter.model.peft_config["default"] = trained
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    for path in list(folder.iterdir()):
        # On disk before result.json says that it is.
        write_atomically(path, path.read_bytes())


def read_adapter(adapter: Adapter, folder: Path) -> Snapshot:
    path = folder / (ROUTED_FILE if adapter.router.has_rule else PEFT_FILE)
    tensors = load_file(path)
    if adapter.router.has_rule:
        return [tensors[name] for name in sorted(tensors)]
    prefixes = [f"base_model.model.{name}" for name in adapter.layer_names]
    return adapter.snapshot([(tensors[f"{at}.lora_A.weight"], tensors[f"{at}.lora_B.weight"]) for at in prefixes])
