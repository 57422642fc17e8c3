"""Naming a model by the content of every file that can change a result."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cl_sweep.config.run import ModelSettings
from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
TOKENIZERS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"), ("spiece.model",))
CHAT_TEMPLATE = "chat_template.jinja"
CHAT_TEMPLATES = (CHAT_TEMPLATE, "additional_chat_templates/default.jinja")
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
# transformers loads an adapter that it finds beside the weights.
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def fingerprint(folder: Path, model: ModelSettings, cache: Path) -> str:
    tokenizer = next((list(names) for names in TOKENIZERS if all((folder / name).is_file() for name in names)), [])
    names = ["config.json", *(weight_files(folder) or [WEIGHTS[0]]), *(tokenizer or TOKENIZERS[0])]
    missing = [name for name in names if not (folder / name).is_file()]
    if missing == [*TOKENIZERS[0]] and (folder / TOKENIZER_CONFIG).is_file():
        raise UserError(
            f"The tokenizer in {folder} has no tokenizer.json, and one without it, such as ByT5's, is not supported.\n"
            "Add that file, or use another model."
        )
    if missing:
        raise UserError(
            f"{folder} is not a whole model: it lacks {missing[0]}. Give a folder that save_pretrained wrote."
        )
    optional = [TOKENIZER_CONFIG, *ADAPTER, *(CHAT_TEMPLATES if model.chat_template else ())]
    digests = _digests(folder, names + optional, cache)
    # Most models have these lists, which only repeat the other files. Counting those would orphan finished runs.
    lists = _digests(folder, list(TOKEN_LISTS), cache)
    if lists and _token_lists_matter(folder, model.chat_template, digests | lists, cache):
        digests |= lists
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _token_lists_matter(folder: Path, chat: bool, digests: dict[str, str], cache: Path) -> bool:
    if TOKENIZER_CONFIG in digests and b'"added_tokens_decoder"' in (folder / TOKENIZER_CONFIG).read_bytes():
        return False  # transformers then does not read them

    def tokenizer_without_them() -> str:
        with tempfile.TemporaryDirectory() as copy:
            for path in folder.absolute().iterdir():
                if path.name not in TOKEN_LISTS:
                    (Path(copy) / path.name).symlink_to(path)
            return _describe_tokenizer(Path(copy), chat)

    key = json.dumps([chat, digests], sort_keys=True)
    with_them = _remembered(f"with {key}", cache, lambda: _describe_tokenizer(folder, chat))
    return with_them != _remembered(f"without {key}", cache, tokenizer_without_them)


def _describe_tokenizer(folder: Path, chat: bool) -> str:
    from cl_sweep.model.loading import load_tokenizer  # slow, so its answer is remembered

    try:
        tokenizer = load_tokenizer(folder)
    except UserError:
        return hashlib.sha256(b"unreadable").hexdigest()  # the run itself says why
    rules: Any = getattr(tokenizer, "backend_tokenizer", None)
    # A chat template can quote any special token by its role.
    roles = tokenizer.special_tokens_map if chat else tokenizer.eos_token
    described = [rules.to_str() if rules else tokenizer.get_vocab(), roles]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def weight_files(folder: Path) -> list[str]:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return [name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise UserError(f"{index} is damaged. Fetch the model again.") from error
    return []


def _digests(folder: Path, names: list[str], cache: Path) -> dict[str, str]:
    return {name: file_digest(folder / name, cache) for name in names if (folder / name).is_file()}


def file_digest(path: Path, cache: Path) -> str:
    """Remembered while the file is untouched, since weights take seconds to read."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    return _remembered(f"{path.resolve()}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}", cache, read)


def _remembered(key: str, cache: Path, compute: Callable[[], str]) -> str:
    memo = cache / "digests" / hashlib.sha256(key.encode()).hexdigest()
    digest = memo.read_text() if memo.is_file() else ""
    if len(digest) != 64:
        digest = compute()
        with suppress(OSError):  # a read-only cache only costs time
            write_atomically(memo, digest.encode())
    return digest
