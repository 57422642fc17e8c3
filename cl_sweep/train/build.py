"""The one place where a run's settings become a model and a runner."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cl_sweep.config.run import RunSettings
from cl_sweep.data.audit import check_it_can_be_scored
from cl_sweep.data.encoding import EncodedTask, Encoder
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import TextTask
from cl_sweep.model.build import build_learner, cache_frozen_blocks
from cl_sweep.model.learner import Learner
from cl_sweep.model.loading import load_config, load_tokenizer
from cl_sweep.plugins.strategy import Strategy
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.loop import Runner
from cl_sweep.train.result import describe_environment, what_rounds
from cl_sweep.train.stages import Stages


def build_encoder(settings: RunSettings, tokenizer: Any, model_folder: Path) -> Encoder:
    limits = settings.data.max_input_tokens, settings.eval.max_new_tokens
    encoder = encoder_for(load_config(model_folder), tokenizer, *limits, settings.model.chat_template)
    encoder.fits_answers = settings.eval.fit_answers
    return encoder


def encoder_for(config: Any, tokenizer: Any, max_input_tokens: int, max_new_tokens: int, chat: bool) -> Encoder:
    of_text = config if config.is_encoder_decoder else config.get_text_config()
    context, vocabulary = (getattr(of_text, key, None) for key in ("max_position_embeddings", "vocab_size"))
    return Encoder(tokenizer, max_input_tokens, max_new_tokens, context, chat, config.is_encoder_decoder, vocabulary)


def build_runner(
    settings: RunSettings,
    encoder: Encoder,
    tasks: Sequence[EncodedTask],
    model_folder: Path,
    budgets: dict[str, int] | None = None,
) -> Runner:
    stages, strategy = Stages(settings, tasks, budgets), Strategy.of(settings)
    learner = build_learner(settings, encoder.tokenizer, model_folder, strategy.trained_rank)
    learner.stop_token = encoder.stop_token
    return Runner(learner, encoder, stages, settings, strategy)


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


def use_frozen_cache(run: PlannedRun, learner: Learner) -> None:
    cache_frozen_blocks(learner, run.settings, run.identity["model"], what_rounds(describe_environment(learner)))
