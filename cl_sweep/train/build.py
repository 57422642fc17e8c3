"""The one place where a run's settings become a model and a runner."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cl_sweep.config.run import RunSettings
from cl_sweep.data.audit import check_it_can_be_scored
from cl_sweep.data.encoding import EncodedTask, Encoder
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import TextTask
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.allocator import reuse_freed_memory
from cl_sweep.model.device import choose_device, choose_precision
from cl_sweep.model.learner import Learner
from cl_sweep.model.loading import load_backbone, load_config, load_outline, load_tokenizer
from cl_sweep.model.packed import PackedEngine
from cl_sweep.model.shelf import Shelf
from cl_sweep.model.soundness import check_a_pass, check_no_adapter, check_weights
from cl_sweep.model.targets import fit_targets
from cl_sweep.provenance import PACKAGE
from cl_sweep.seeds import derive_seed
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.code_checksums import code_checksum
from cl_sweep.train.loop import Runner
from cl_sweep.train.parts import build_parts
from cl_sweep.train.result import describe_environment, what_rounds
from cl_sweep.train.stages import Stages

DEFAULT_THREADS = torch.get_num_threads()
# The modules that compute the frozen blocks. An edit to any other leaves their cache valid.
FROZEN_BLOCKS_CODE = (
    "attention", "decoder", "frozen", "gpu_attention", "kernels", "loading",
    "packing", "pointwise", "projection", "shelf",
)  # fmt: skip


def build_encoder(settings: RunSettings, tokenizer: Any, model_folder: Path) -> Encoder:
    limits = settings.data.max_input_tokens, settings.eval.max_new_tokens
    encoder = encoder_for(load_config(model_folder), tokenizer, *limits, settings.model.chat_template)
    encoder.fits_answers = settings.eval.fit_answers
    return encoder


def encoder_for(config: Any, tokenizer: Any, max_input_tokens: int, max_new_tokens: int, chat: bool) -> Encoder:
    of_text = config if config.is_encoder_decoder else config.get_text_config()
    context, vocabulary = (getattr(of_text, key, None) for key in ("max_position_embeddings", "vocab_size"))
    return Encoder(tokenizer, max_input_tokens, max_new_tokens, context, chat, config.is_encoder_decoder, vocabulary)


def build_learner(settings: RunSettings, tokenizer: Any, model_folder: Path) -> Learner:
    torch.set_num_threads(settings.compute.threads or DEFAULT_THREADS)
    device = choose_device(settings.compute.device)
    if device.index is not None:
        torch.cuda.set_device(device)  # or whatever names no device would take memory on GPU 0
    check_no_adapter(model_folder)
    lora = replace(settings.lora, targets=fit_targets(load_outline(model_folder), settings.lora))
    precision = choose_precision(settings.model.precision, device)
    backbone = load_backbone(model_folder, precision, device, settings.model.quantization)
    warnings = check_weights(backbone, model_folder)
    adapter = Adapter(backbone, lora, derive_seed(settings.seed, "adapter"))
    check_a_pass(adapter)
    learner = Learner(adapter, tokenizer, settings.train, settings.compute)
    learner.warnings = warnings
    if device.type == "cpu" and not learner.why_plain:
        reuse_freed_memory()  # not in `load_model`, whose process is the caller's
    return learner


def build_runner(
    settings: RunSettings,
    encoder: Encoder,
    tasks: Sequence[EncodedTask],
    model_folder: Path,
    budgets: dict[str, int] | None = None,
) -> Runner:
    stages, parts = Stages(settings, tasks, budgets), build_parts(settings.method)
    learner = build_learner(settings, encoder.tokenizer, model_folder)
    learner.stop_token = encoder.stop_token
    return Runner(learner, encoder, stages, parts)


def load_runner(run: PlannedRun, budgets: dict[str, int] | None = None) -> tuple[list[TextTask], Runner]:
    assert run.model_folder is not None
    tasks = Sources().load(run.settings, run.checksums)
    encoder = build_encoder(run.settings, load_tokenizer(run.model_folder), run.model_folder)
    encoded = [encoder.encode_task(task) for task in tasks]
    for task in encoded:
        check_it_can_be_scored(task, run.settings)
    runner = build_runner(run.settings, encoder, encoded, run.model_folder, budgets)
    use_frozen_cache(run, runner.learner)
    return tasks, runner


def _frozen_blocks_code() -> str:
    return code_checksum(PACKAGE / "model" / f"{name}.py" for name in FROZEN_BLOCKS_CODE)


def use_frozen_cache(run: PlannedRun, learner: Learner) -> None:
    limit = round(run.settings.compute.frozen_cache_gb * 1e9)
    if limit and run.settings.lora.layers and isinstance(learner.engine, PackedEngine):
        # Another device or library rounds differently.
        machine = what_rounds(describe_environment(learner)) | {"code_version": _frozen_blocks_code()}
        maker = run.identity["model"], learner.engine.decoder.first_adapted, machine
        learner.engine.keep_frozen_blocks_on(Shelf(run.settings.study_dir / ".frozen_layers", digest(maker), limit))
