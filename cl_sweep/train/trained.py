"""The model of a finished run, with the adapter and any router that were evaluated."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cl_sweep.config.method import MethodSettings, ScheduleSettings
from cl_sweep.config.run import ComputeSettings, DataSettings, LoraSettings, ModelSettings, TrainSettings
from cl_sweep.data.batches import scoring_batches
from cl_sweep.errors import UserError
from cl_sweep.methods import Model
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.device import choose_device
from cl_sweep.model.files import fetch_model
from cl_sweep.model.full import FullAdapter
from cl_sweep.model.learner import Learner
from cl_sweep.model.loading import load_backbone, load_tokenizer
from cl_sweep.model.lora_adapter import ROUTED_FILE, LoraAdapter
from cl_sweep.plugins.identity import plugin_files
from cl_sweep.plugins.sources import code_checksum
from cl_sweep.plugins.strategy import Strategy
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.identity import HASH_LENGTH
from cl_sweep.train.build import encoder_for
from cl_sweep.train.router import install_router


class TrainedModel:
    def __init__(self, folder: RunFolder, task: str | None, device: str) -> None:
        if not folder.is_finished:
            raise UserError(f"{folder.path} is not the folder of a finished run.")
        result = folder.read_result()
        identity, provenance = result["identity"], result["provenance"]
        adapter_folder = _adapter_folder(folder, result["tasks"], task)
        kind, precision, place = identity.get("adapter", "lora"), provenance["precision"], choose_device(device)
        model_folder = adapter_folder if kind == "full" else _backbone_folder(result)

        tokenizer = load_tokenizer(model_folder)
        quantization = identity["model"].get("quantization")
        backbone = load_backbone(model_folder, "fp32" if kind == "full" else precision, place, quantization)
        if kind == "full":
            adapter: Adapter = FullAdapter(backbone, precision, model_folder)
        else:
            lora = LoraSettings(**identity["lora"] | {"targets": provenance["lora_targets"]})
            adapter = LoraAdapter(backbone, lora, 0, kind)
        compute = ComputeSettings(device=device)
        self._learner = Learner(adapter, tokenizer, TrainSettings(**identity["train"] | {"epochs": 1}), compute)
        fitted = [facts.get("max_new_tokens", 0) for facts in result["data"].values()]
        limits = identity["data"]["max_input_tokens"], max(identity["eval"]["max_new_tokens"], *fitted)
        self._encoder = encoder_for(backbone.config, tokenizer, *limits, identity["model"]["chat_template"])
        if identity["model"].get("own_turn_end"):  # or else the run was trained to end with eos
            self._learner.stop_token = self._encoder.stop_token
        if (adapter_folder / ROUTED_FILE).is_file():
            _check_plugins(result, folder.path.parent)
            own = {key: identity["method"].get(key) for key in ("name", "algorithm", "memory")}
            method = Strategy(MethodSettings(**own), ScheduleSettings()).method
            install_router(method, Model(self._learner, self._encoder), adapter, result["seed"], len(result["stages"]))
        if isinstance(adapter, LoraAdapter):
            adapter.load(adapter_folder)

    def generate(self, prompts: Sequence[str], max_new_tokens: int | None = None) -> list[str]:
        """The greedy continuation of each whole prompt, such as "Instruction\\ninput\\nAnswer:"."""
        if isinstance(prompts, str):
            raise UserError("generate takes a list of prompts. Put brackets around a single one.")
        examples = [
            self._encoder.encode_prompt(text, max_new_tokens or self._encoder.max_new_tokens) for text in prompts
        ]
        outputs: dict[int, str] = {}
        for rows in scoring_batches(examples, self._learner.score_tokens):
            with self._learner.kernels():
                outputs.update(zip(rows, self._learner.generate([examples[row] for row in rows]), strict=True))
        return [outputs[row] for row in range(len(examples))]


def _check_plugins(result: dict[str, Any], study: Path) -> None:
    """A router is code, and an edited one would give other outputs. The study's copy is never run unasked."""
    method, copies = result["identity"]["method"], result["provenance"].get("plugin_copies")
    for target in (it for it in method.get("plugins", ()) if copies and it in str(method["algorithm"])):
        with suppress(UserError):  # it cannot be imported
            if code_checksum(plugin_files(target).values())[:HASH_LENGTH] in copies:
                continue
        folders = " and ".join(str(study / "plugins" / name) for name in copies)
        raise UserError(
            f"This run needs {target} as it was then, which is missing or has been edited.\n"
            f"In a new process, put its config folder or the copy in {folders} first on sys.path."
        )


def _adapter_folder(folder: RunFolder, tasks: list[str], task: str | None) -> Path:
    if task is not None and task not in tasks:
        raise UserError(f"The run has no task '{task}'. It has {', '.join(tasks)}.")
    if not folder.adapter_path.is_dir():
        raise UserError(f"{folder.adapter_path} is missing. An exported run has no adapter; name the run's own folder.")
    if not folder.task_adapter_path(0, tasks[0]).is_dir():
        return folder.adapter_path
    if task is None:
        raise UserError(f"This run has an adapter for each task. Choose one with task=, from {', '.join(tasks)}.")
    return folder.task_adapter_path(tasks.index(task), task)


def _backbone_folder(result: dict[str, Any]) -> Path:
    named, provenance = result["identity"]["model"], result["provenance"]
    folder = provenance.get("model_folder")  # the path as it was typed may be relative
    model = ModelSettings(
        path=folder if folder and Path(folder).is_dir() else provenance["model_path"],
        revision=provenance["model_revision"],
        chat_template=named["chat_template"],
        quantization=named.get("quantization"),
    )
    cache_dir: Any = os.environ.get("CL_SWEEP_CACHE") or None
    files = fetch_model(model, DataSettings(mirror=None, cache_dir=cache_dir, max_input_tokens=1, holdout=0).cache)
    if files.fingerprint != named["fingerprint"]:
        raise UserError(f"The model in {files.folder} is not the one that this run trained on: its files differ.")
    return files.folder
