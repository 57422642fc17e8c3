"""Finding a model's files, on this machine or on the hub, and naming the model by their content."""

import hashlib
import json
import logging
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub

from cl_sweep.config.run import ModelSettings
from cl_sweep.errors import UserError, first_line
from cl_sweep.files import remembered, user_path
from cl_sweep.model.tiny import tiny_folder

log = logging.getLogger(__name__)

TOKENIZERS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"), ("spiece.model",))
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
CHAT_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/default.jinja")
# transformers loads an adapter that it finds beside the weights.
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
SMALL_FILES = ("config.json", "*token*.json", CHAT_TEMPLATES[0], *(name for names in TOKENIZERS for name in names))


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    fingerprint: str
    revision: str | None = None  # the hub's commit


def model_name(model: ModelSettings) -> str:
    return Path(model.path.removeprefix("builtin:")).name


def find_model(model: ModelSettings, cache: Path) -> ModelFiles | None:
    """The model if it is on this machine, or None if it has yet to be downloaded. No network is used."""
    if model.quantization and not find_spec("bitsandbytes"):
        raise UserError("model.quantization needs bitsandbytes: pip install '.[4bit]' in a clone.")
    folder = tiny_folder(cache) if model.path == "builtin:tiny" else user_path(model.path)
    if folder.is_dir():
        return ModelFiles(folder.resolve(), fingerprint(folder, model, cache))
    if folder.is_absolute() or model.path.startswith(".") or model.path.count("/") > 1 or folder.exists():
        raise UserError(f"model.path={model.path} is not a folder. Give a model's folder, or a hub name like org/name.")
    with suppress(UserError, ValueError):  # half a download, or a name that the hub will refuse in its own words
        config = huggingface_hub.try_to_load_from_cache(model.path, "config.json", revision=model.revision)
        if isinstance(config, str):
            folder = Path(config).parent
            return ModelFiles(folder, fingerprint(folder, model, cache), revision=folder.name)
    return None


def fetch_model(model: ModelSettings, cache: Path) -> ModelFiles:
    if found := find_model(model, cache):
        return found
    from cl_sweep.model.loading import load_config

    log.info("Downloading %s", model.path)
    load_config(_download(model))  # which refuses a model that cannot be used, before its weights are fetched
    folder = _download(model, "model*.safetensors", "model.safetensors.index.json")
    if not _weight_files(folder):
        folder = _download(model, "pytorch_model*.bin*")
    return ModelFiles(folder, fingerprint(folder, model, cache), revision=folder.name)


def fetch_tokenizer(model: ModelSettings, cache: Path) -> Path:
    """A folder with the model's config and tokenizer. No weights are downloaded."""
    found = find_model(model, cache)
    return found.folder if found else _download(model)


def _download(model: ModelSettings, *weights: str) -> Path:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()  # a log gets plain lines
    patterns = [*SMALL_FILES, *weights]
    try:
        return Path(huggingface_hub.snapshot_download(model.path, revision=model.revision, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(
            f"Cannot get the model {model.path}: {first_line(error)}.\n"
            "Check the name and the network, give a folder as model.path=, or try model=smollm2_135m or model=tiny."
        ) from error


def fingerprint(folder: Path, model: ModelSettings, cache: Path) -> str:
    """A digest of every file that can change a result."""

    def digests_of(names: Sequence[str]) -> dict[str, str]:
        return {name: file_digest(folder / name, cache) for name in names if (folder / name).is_file()}

    tokenizer = next((names for names in TOKENIZERS if all((folder / name).is_file() for name in names)), TOKENIZERS[0])
    needed = ["config.json", *(_weight_files(folder) or ["model.safetensors"]), *tokenizer]
    if missing := [name for name in needed if not (folder / name).is_file()]:
        note = " A tokenizer without it, such as ByT5's, is not supported." if missing[0] in tokenizer else ""
        raise UserError(
            f"{folder} is not a whole model: it lacks {missing[0]}.{note}\nGive a folder that save_pretrained wrote."
        )
    digests = digests_of([*needed, TOKENIZER_CONFIG, *ADAPTER, *(CHAT_TEMPLATES if model.chat_template else ())])
    # In most models these lists only repeat the other files, and transformers skips them if the config has its own.
    lists = digests_of(TOKEN_LISTS)
    are_skipped = TOKENIZER_CONFIG in digests and b'"added_tokens_decoder"' in (folder / TOKENIZER_CONFIG).read_bytes()
    if lists and not are_skipped:
        key = model.chat_template, digests | lists
        if remembered(key, cache, lambda: _token_lists_matter(folder, model.chat_template)):
            digests |= lists
    return _digest(digests)


def _token_lists_matter(folder: Path, chat: bool) -> bool:
    from cl_sweep.model.loading import load_tokenizer

    def behaviour(place: Path) -> object:
        try:
            tokenizer = load_tokenizer(place)
        except UserError:
            return None  # the run itself says why
        rules = getattr(tokenizer, "backend_tokenizer", None)
        # A chat template can quote any special token by its role.
        roles = tokenizer.special_tokens_map if chat else tokenizer.eos_token
        return rules.to_str() if rules else tokenizer.get_vocab(), roles

    with tempfile.TemporaryDirectory() as without_them:
        for path in folder.absolute().iterdir():
            if path.name not in TOKEN_LISTS:
                Path(without_them, path.name).symlink_to(path)
        return behaviour(folder) != behaviour(Path(without_them))


def _weight_files(folder: Path) -> list[str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise UserError(f"{index} is damaged. Fetch the model again.") from error
    return []


def file_digest(path: Path, cache: Path) -> str:
    """Remembered while the file is untouched, since weights take seconds to read."""
    stat = path.stat()
    key = str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    with path.open("rb") as file:
        return remembered(key, cache, lambda: hashlib.file_digest(file, "sha256").hexdigest())


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
