"""model=tiny: Qwen3's architecture with random weights and a byte tokenizer, written as an ordinary model folder.

Its files are the same bytes on every machine, so its runs have the same identity everywhere.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from cl_sweep.files import write_atomically

WIDTH, HEADS, KV_HEADS, HEAD_DIM, MLP_WIDTH, LAYERS, VOCABULARY = 64, 4, 2, 16, 128, 2, 257
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "eos_token_id": VOCABULARY - 1,
}

EOS = "<|endoftext|>"
EOS_FLAGS = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
# Byte-level tokenizers spell the printable bytes as themselves, and the other 68 from U+0100 up.
ALPHABET = [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [{"id": VOCABULARY - 1, "content": EOS, **EOS_FLAGS}],
    "pre_tokenizer": BYTE_LEVEL,
    "decoder": BYTE_LEVEL,
    "model": {"type": "BPE", "vocab": {chr(code): at for at, code in enumerate(ALPHABET)}, "merges": []},
}
TOKENIZER_CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "pad_token": EOS}


def tiny_folder(cache: Path) -> Path:
    folder = cache / "models" / "tiny"
    documents = {"config.json": CONFIG, "tokenizer.json": TOKENIZER, "tokenizer_config.json": TOKENIZER_CONFIG}
    files = {folder / name: json.dumps(document).encode() for name, document in documents.items()}
    files[folder / "model.safetensors"] = save(_weights(), metadata={"format": "pt"})
    for path, content in files.items():
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
    return folder


def _weights() -> dict[str, np.ndarray]:
    # NumPy has frozen RandomState's sequence, and integers scaled by powers of two round alike everywhere.
    random = np.random.RandomState(0)

    def matrix(rows: int, columns: int, bound: float = 0.125) -> np.ndarray:
        return (random.randint(-1024, 1025, (rows, columns), dtype=np.int32) / 1024 * bound).astype(np.float32)

    weights = {
        "model.embed_tokens.weight": matrix(VOCABULARY, WIDTH, 1.0),
        # Wide enough that the adapter can make a token certain through this frozen head.
        "lm_head.weight": matrix(VOCABULARY, WIDTH, 0.5),
        "model.norm.weight": np.ones(WIDTH, np.float32),
    }
    for layer in range(LAYERS):
        parts = {
            "self_attn.q_proj": matrix(HEADS * HEAD_DIM, WIDTH),
            "self_attn.k_proj": matrix(KV_HEADS * HEAD_DIM, WIDTH),
            "self_attn.v_proj": matrix(KV_HEADS * HEAD_DIM, WIDTH),
            "self_attn.o_proj": matrix(WIDTH, HEADS * HEAD_DIM),
            "self_attn.q_norm": np.ones(HEAD_DIM, np.float32),
            "self_attn.k_norm": np.ones(HEAD_DIM, np.float32),
            "mlp.gate_proj": matrix(MLP_WIDTH, WIDTH),
            "mlp.up_proj": matrix(MLP_WIDTH, WIDTH),
            "mlp.down_proj": matrix(WIDTH, MLP_WIDTH),
            "input_layernorm": np.ones(WIDTH, np.float32),
            "post_attention_layernorm": np.ones(WIDTH, np.float32),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": value for name, value in parts.items()}
    return weights
