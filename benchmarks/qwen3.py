"""python -m benchmarks.qwen3 TOKENIZER FOLDER [key=number ...]: a model of Qwen3-0.6B's shape, with random weights."""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from cl_sweep.model.loading import load_tokenizer

SHAPE: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def save_random_qwen3(tokenizer_folder: Path, folder: Path, **changes: int) -> None:
    load_tokenizer(tokenizer_folder).save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(Qwen3Config(**SHAPE | changes), dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    pairs = (word.split("=") for word in sys.argv[3:])
    save_random_qwen3(Path(sys.argv[1]), Path(sys.argv[2]), **{key: int(value) for key, value in pairs})
