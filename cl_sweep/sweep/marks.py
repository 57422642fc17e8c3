"""Marks in a run's identity, which say that a fix to its tokens or its adapter changes this run.

Only then does it get another hash than before the fix. Finding out takes seconds, so the answers are remembered.
"""

from contextlib import suppress

from cl_sweep.config.run import RunSettings
from cl_sweep.data.benchmarks import REPEAT_INPUTS
from cl_sweep.data.chat import OPTIONS
from cl_sweep.data.encoding import Encoder
from cl_sweep.data.prompts import prompt_of
from cl_sweep.data.streams import Checksums, Sources
from cl_sweep.data.tasks import Selection, TextExample, TextTask
from cl_sweep.files import read_note, remembered
from cl_sweep.model.files import ModelFiles

TOKENS_BEYOND_BYTES = 2  # a tokenizer may put one of its own before the instruction and the input
SAMPLES = [
    TextExample("", text, (answer,))
    for text, answer in (("Why?", "Yes."), ("Name it", "(a)"), ("Add 1", "2"), ("Say ", "no"), ("", "So"))
]
HAVE_ONE_KIND_OF_BLOCK = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "t5", "mt5", "umt5")


def model_marks(settings: RunSettings, model: ModelFiles) -> dict[str, bool]:
    return {
        "own_turn_end": _has_own_turn_end(settings, model),
        "whole_text": _differs_from_its_pieces(settings, model),
        "fitted_targets": _has_fitted_targets(settings, model),
    }


def _has_own_turn_end(settings: RunSettings, model: ModelFiles) -> bool:
    """Whether the chat template ends an answer with another token than eos."""

    def find() -> bool:
        encoder = _encoder(settings, model)
        return encoder.stop_token != encoder.tokenizer.eos_token_id

    return settings.model.chat_template and remembered(("turn end", model.fingerprint), settings.data.cache, find)


def _differs_from_its_pieces(settings: RunSettings, model: ModelFiles) -> bool:
    """Whether a whole example has other tokens than its message, its answer and a chat template's texts have alone."""
    chat, template = settings.model.chat_template, settings.data.template or "plain"
    template = "bare" if template == "plain" and (chat or settings.stream.source == "trace") else template
    task = TextTask("t", "Answer this.", "exact_match", (), template=template)

    def find() -> bool:
        encoder = _encoder(settings, model)
        if encoder.has_encoder:
            return False
        before = after = ""
        if chat:
            options = OPTIONS | {"add_generation_prompt": True}
            with suppress(Exception):  # a template may raise anything
                text = encoder.tokenizer.apply_chat_template([{"role": "user", "content": "\ue000"}], **options)
                before, _, after = text.partition("\ue000")
        for row in SAMPLES:
            pieces = [before, prompt_of(task, row, None).text, after, row.references[0]]
            ids = sum(encoder.tokenizer(pieces, add_special_tokens=False)["input_ids"], [*encoder.opening])
            [item] = encoder.examples(task, [row], 0)
            if [*item.prompt, *item.answer[:-1]] != ids:
                return True
        return False

    was_whole = not chat and prompt_of(task, SAMPLES[0], None).space
    return not was_whole and remembered(("whole text", model.fingerprint, chat, template), settings.data.cache, find)


def _has_fitted_targets(settings: RunSettings, model: ModelFiles) -> bool:
    """Whether the adapter reaches blocks that lack the default targets, or spares layers outside the language model."""

    def find() -> bool:
        from cl_sweep.model.loading import load_outline  # these import torch
        from cl_sweep.model.targets import fit_targets

        targets = fit_targets(load_outline(model.folder), settings.lora)
        return targets != settings.lora.targets and len(targets) > 1

    if read_note(model.folder / "config.json").get("model_type") in HAVE_ONE_KIND_OF_BLOCK:
        return False
    question = "fitted targets", model.fingerprint, settings.lora.targets, settings.lora.layers
    return remembered(question, settings.data.cache, find)


def with_marks(checksums: Checksums, settings: RunSettings, model: ModelFiles) -> Checksums:
    find = _marks_of_own_task if settings.stream.source == "files" else _marks_of_benchmark
    return {name: own | dict.fromkeys(find(name, own, settings, model), "yes") for name, own in checksums.items()}


def _marks_of_benchmark(name: str, checksums: dict[str, str], settings: RunSettings, model: ModelFiles) -> list[str]:
    """It is not downloaded to see whether its answers outrun the limit, so all that have free text count."""
    marks = {
        "fits_answers": settings.eval.fit_answers and settings.stream.source in ("superni", "trace"),
        "keeps_signs": settings.eval.normalize == "punctuation" and name.startswith("NumGLUE"),
        "holds_out_copies": settings.stream.source in REPEAT_INPUTS and Selection.of(settings, name).holdout,
    }
    return [mark for mark in marks if marks[mark]]


def _marks_of_own_task(name: str, checksums: dict[str, str], settings: RunSettings, model: ModelFiles) -> list[str]:
    limit, room = settings.eval.max_new_tokens, settings.data.max_input_tokens

    def find() -> list[str]:
        [task] = Sources().load(settings, {name: checksums})
        rows = *task.train, *task.scored, *task.holdout
        # The tokenizer is loaded only if a text has enough bytes to reach its limit.
        cut = [row for row in rows if row.instruction and _may_exceed(row.instruction + row.input, room)]
        long = [row.references[0] for row in rows if _may_exceed(row.references[0], limit)]
        is_fitted = settings.eval.fit_answers and not task.labels and task.metric != "choice"
        marks = {
            "cuts_instructions": cut and any(it.tokens_cut for it in _encoder(settings, model).examples(task, cut, 0)),
            "fits_answers": is_fitted and long and _encoder(settings, model).longest(task, long) > limit,
            "has_turns": settings.model.chat_template and any(row.turns for row in rows),
        }
        return [mark for mark in marks if marks[mark]]

    rows = name, checksums, Selection.of(settings, name)
    encoding = model.fingerprint, settings.model.chat_template, settings.data.template, settings.eval, room
    return remembered(("marks", rows, encoding, settings.data.cut), settings.data.cache, find)


def _may_exceed(text: str, tokens: int) -> bool:
    return len(text.encode()) + TOKENS_BEYOND_BYTES > tokens


def _encoder(settings: RunSettings, model: ModelFiles) -> Encoder:
    from cl_sweep.model.loading import load_tokenizer  # these import torch
    from cl_sweep.train.build import build_encoder

    return build_encoder(settings, load_tokenizer(model.folder), model.folder)
