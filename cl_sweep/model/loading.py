"""Loading the tokenizer and the frozen backbone, after every check that can be made without weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

from cl_sweep.config.run import LoraSettings
from cl_sweep.errors import UserError, first_line, is_out_of_memory

log = logging.getLogger(__name__)

FUSED_QKV_LAYERS = ("qkv_proj", "c_attn", "query_key_value", "Wqkv")
T5_TYPES = ("t5", "mt5", "umt5")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load_tokenizer(folder: Path) -> Any:
    with _reading(folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_config(folder: Path) -> Any:
    with _reading(folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if kind := _unusable_kind(config):
        raise UserError(
            f"The model in {folder} is {kind} ({config.model_type}), which cl_sweep cannot train.\n"
            "Name a causal language model, or a T5 or Flan-T5, with model.path=."
        )
    return config


def _unusable_kind(config: Any) -> str | None:
    if config.is_encoder_decoder:
        return None if config.model_type in T5_TYPES else "an encoder-decoder other than T5"
    # transformers loads BERT as a causal model too, and it would then read the answer that it is to predict.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_masked or config.model_type in T5_TYPES:
        return "an encoder, which sees the tokens after the one that it predicts"
    return None if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else "no language model that writes text"


def _model_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def last_blocks(model: Any, count: float | None) -> dict[str, Any]:
    """The arguments of LoraConfig that put the adapter on the last `count` blocks, in T5 of both stacks."""
    if count is None:
        return {}
    stacks = {
        (name.rpartition(".")[2], len(module))
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not any(map(str.isdecimal, name.split(".")))
    }
    if len(stacks) != 1:
        raise UserError("lora.layers needs a model with one stack of layers, or two of one depth. Set it to null.")
    [(name, depth)] = stacks
    count = int(count) or max(1, round(count * depth))
    if count > depth:
        raise UserError(f"lora.layers={count} is more than the model's {depth} layers. Lower it, or set it to null.")
    return {"layers_to_transform": list(range(depth - count, depth)), "layers_pattern": name}


def fit_targets(folder: Path, lora: LoraSettings) -> tuple[str, ...]:
    """Checks each target, since PEFT ignores a target that matches nothing as long as another one matches."""
    config, targets = load_config(folder), lora.targets
    with _reading(folder), torch.device("meta"):
        model = _model_class(config).from_config(config, trust_remote_code=False)
    last_blocks(model, lora.layers)
    if config.is_encoder_decoder and targets == ("q_proj", "v_proj"):
        return "q", "v"
    layers = [
        f".{name}"
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    ]

    def has(target: str) -> bool:
        return any(layer.endswith(f".{target}") for layer in layers)

    fused = next(filter(has, FUSED_QKV_LAYERS), None)
    if targets == ("q_proj", "v_proj") and not has("q_proj") and fused:
        log.info("This model computes q, k and v in one layer, so the adapter goes on %s.", fused)
        return (fused,)
    for target in targets:
        if not has(target):
            choices = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
            raise UserError(
                f"The model has no layer '{target}' for the adapter. Set lora.targets=[...] from: {choices}."
            )
    return targets


def load_backbone(folder: Path, precision: str, device: torch.device, quantization: str | None = None) -> Any:
    """Each weight goes straight to the device, so the host needs no room for the whole model."""
    config, dtype = load_config(folder), DTYPES[precision]
    # On a GPU, transformers would otherwise download kernels: a compute node cannot, and they would change the numbers.
    options: dict[str, Any] = {"use_kernels": False}
    if quantization:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quantization, bnb_4bit_compute_dtype=dtype
        )
    with _reading(folder):
        model, report = _model_class(config).from_pretrained(
            folder, dtype=dtype, device_map={"": device}, trust_remote_code=False, output_loading_info=True, **options
        )
    for layer in model.modules():
        # Or a pass without gradients would repack the weights, into a form that the backward pass misreads.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"The weights in {folder} lack {missing[0]}, which would be random. Use a whole model.")
    # The model's own config may ask for sampling or penalties; decoding here is always argmax.
    model.generation_config = GenerationConfig()
    return model


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    verbosity, has_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # transformers, tokenizers and safetensors each raise their own kinds
        way_out = "Fetch the model again, or name another with model.path=."
        if is_out_of_memory(error):
            way_out = "Try model.precision=bf16 or model.quantization=nf4, or a smaller model."
        elif any(words in str(error) for words in ("custom code", "does not recognize this architecture")):
            way_out = "transformers lacks this architecture, and remote code is never run. Upgrade it, or name another."
        raise UserError(f"Cannot load {folder} as a language model: {first_line(error)}.\n{way_out}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_bars:
            transformers.logging.enable_progress_bar()
