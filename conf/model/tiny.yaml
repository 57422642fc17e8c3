# Qwen3's architecture with random weights and a byte tokenizer. Nothing is downloaded.
path: builtin:tiny
