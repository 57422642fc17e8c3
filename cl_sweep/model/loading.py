"""Loading the tokenizer and the frozen backbone, after every check that can be made without weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from cl_sweep.errors import UserError, first_line, is_out_of_memory

T5_TYPES = ("t5", "mt5", "umt5")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
ANOTHER_MODEL = "Name a causal language model, or a T5 or Flan-T5, with model.path=."


def load_tokenizer(folder: Path) -> Any:
    with _reading(folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_config(folder: Path) -> Any:
    with _reading(folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # transformers loads BERT as a causal model too, and it would then read the answer that it is to predict.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_masked
    if not (config.model_type in T5_TYPES if config.is_encoder_decoder else is_causal):
        kind = "an encoder-decoder other than T5" if config.is_encoder_decoder else "an encoder, or writes no text"
        raise UserError(f"The model in {folder} ({config.model_type}) is {kind}.\n{ANOTHER_MODEL}")
    return config


def load_outline(folder: Path) -> Any:
    """The model without its weights."""
    config = load_config(folder)
    with _reading(folder), torch.device("meta"):
        return _model_class(config).from_config(config, trust_remote_code=False)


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
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"The weights in {folder} lack {missing[0]}, which would be random. Use a whole model.")
    model.unused_weights = sorted(report["unexpected_keys"])
    for layer in model.modules():
        # Or a pass without gradients would repack 4-bit weights, into a form that the backward pass misreads.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if config.is_encoder_decoder and getattr(model.config, "decoder_start_token_id", None) is None:
        start = model.generation_config.decoder_start_token_id
        model.config.decoder_start_token_id = model.config.pad_token_id if start is None else start  # as T5 was trained
    # The model's own config may ask for sampling or penalties.
    model.generation_config = GenerationConfig()
    return model


def _model_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


@contextmanager
def quiet() -> Iterator[None]:
    verbosity, has_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_bars:
            transformers.logging.enable_progress_bar()


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turns transformers' errors into the user's."""
    try:
        with quiet():
            yield
    except Exception as error:  # transformers, tokenizers and safetensors each raise their own kinds
        way_out = "Fetch the model again, upgrade transformers (remote code is never run), or name another model."
        if is_out_of_memory(error):
            way_out = "Try model.precision=bf16 or model.quantization=nf4, or a smaller model."
        raise UserError(f"Cannot load {folder} as a language model: {first_line(error)}.\n{way_out}") from error
