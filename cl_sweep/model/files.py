"""Finding a model's files, on this machine or on the hub."""

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cl_sweep.config.run import ModelSettings
from cl_sweep.errors import UserError, first_line
from cl_sweep.files import user_path
from cl_sweep.model.fingerprint import CHAT_TEMPLATE, fingerprint, weight_files
from cl_sweep.model.tiny import TINY_PATH, tiny_folder

log = logging.getLogger(__name__)

SMALL_FILES = [
    "config.json",
    "*token*.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    CHAT_TEMPLATE,
]
WAY_OUT = "Check the name and the network, give a folder as model.path=, or try model=smollm2_135m or model=tiny."


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    fingerprint: str
    revision: str | None  # the hub's commit


def model_name(model: ModelSettings) -> str:
    return Path(model.path.removeprefix("builtin:")).name


def find_model(model: ModelSettings, cache: Path) -> ModelFiles | None:
    """The model if it is on this machine, or None if it has yet to be downloaded. No network is used."""
    if model.quantization and not find_spec("bitsandbytes"):
        raise UserError(
            f"model.quantization={model.quantization} needs bitsandbytes: pip install '.[4bit]' in a clone."
        )
    if model.path == TINY_PATH:
        return _identify(tiny_folder(cache), model, cache, revision=None)
    folder = user_path(model.path)
    if folder.is_dir():
        return _identify(folder.resolve(), model, cache, revision=None)
    if folder.is_absolute() or model.path.startswith(".") or model.path.count("/") > 1 or folder.exists():
        raise UserError(
            f"model.path={model.path} is not a folder. Give a model's folder, or a hub name such as org/name."
        )

    from huggingface_hub import try_to_load_from_cache

    with suppress(UserError, ValueError):  # half a download, or a name that the hub will refuse in its own words
        config = try_to_load_from_cache(model.path, "config.json", revision=model.revision)
        if isinstance(config, str):
            return _identify(Path(config).parent, model, cache, revision=Path(config).parent.name)
    return None


def fetch_model(model: ModelSettings, cache: Path) -> ModelFiles:
    if found := find_model(model, cache):
        return found
    from cl_sweep.model.loading import load_config

    log.info("Downloading %s", model.path)
    load_config(_download(model, []))  # which refuses a model that cannot be used, before its weights are fetched
    folder = _download(model, ["model*.safetensors", "model.safetensors.index.json"])
    if not weight_files(folder):
        folder = _download(model, ["pytorch_model*.bin*"])
    return _identify(folder, model, cache, revision=folder.name)


def fetch_tokenizer(model: ModelSettings, cache: Path) -> Path:
    """A folder with the model's config and tokenizer. No weights are downloaded."""
    found = find_model(model, cache)
    return found.folder if found else _download(model, [])


def _download(model: ModelSettings, weights: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()  # a log gets plain lines
    try:
        return Path(snapshot_download(model.path, revision=model.revision, allow_patterns=SMALL_FILES + weights))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(f"Cannot get the model {model.path}: {first_line(error)}.\n{WAY_OUT}") from error


def _identify(folder: Path, model: ModelSettings, cache: Path, revision: str | None) -> ModelFiles:
    return ModelFiles(folder, fingerprint(folder, model, cache), revision)
