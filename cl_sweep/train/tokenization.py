"""What a run's identity needs from its tokenizer: whether certain fixes to the encoding change this run.

Only then does it get another hash than before them. Loading a tokenizer takes seconds, so the answers are remembered.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cl_sweep.config.run import RunSettings
from cl_sweep.data.encoding import Encoder
from cl_sweep.data.streams import CUTS_INSTRUCTIONS, FITS_ANSWERS, Checksums, Sources
from cl_sweep.data.tasks import Selection
from cl_sweep.files import read_note, write_json
from cl_sweep.model.files import ModelFiles

TOKENS_BEYOND_BYTES = 2  # a tokenizer may put one of its own before the instruction and the input


def has_own_turn_end(settings: RunSettings, model: ModelFiles) -> bool:
    """Whether the chat template ends an answer with another token than eos."""

    def find() -> bool:
        encoder = _encoder(settings, model)
        return encoder.stop_token != encoder.tokenizer.eos_token_id

    return settings.model.chat_template and _remembered(("turn end", model.fingerprint), settings.data.cache, find)


def with_marks(checksums: Checksums, settings: RunSettings, model: ModelFiles) -> Checksums:
    return {
        name: own | {FITS_ANSWERS: "yes"} if _may_outrun_limit(name, checksums[name], settings, model) else own
        for name, own in _with_cuts_marked(checksums, settings, model).items()
    }


def _may_outrun_limit(name: str, checksums: dict[str, str], settings: RunSettings, model: ModelFiles) -> bool:
    """A benchmark is not downloaded to see, so all that have free text count."""
    if not settings.eval.fit_answers or settings.stream.source != "files":
        return settings.eval.fit_answers and settings.stream.source in ("superni", "trace")
    limit = settings.eval.max_new_tokens

    def find() -> bool:
        [task] = Sources().load(settings, {name: checksums})
        answers = [row.references[0] for row in (*task.train, *task.scored, *task.heldout)]
        long = [answer for answer in answers if len(answer.encode()) > limit - TOKENS_BEYOND_BYTES]
        is_free_text = not task.labels and task.metric != "choice"
        return is_free_text and bool(long) and _encoder(settings, model).outruns_limit(task, long)

    used_rows = name, checksums, Selection.of(settings, name)
    encoding = model.fingerprint, settings.model.chat_template, settings.data.template, limit
    return _remembered(("outruns", used_rows, encoding), settings.data.cache, find)


def _with_cuts_marked(checksums: Checksums, settings: RunSettings, model: ModelFiles) -> Checksums:
    """Marks each task in which data.max_input_tokens cuts a row that has its own instruction."""
    if settings.stream.source != "files":
        return checksums
    data = settings.data

    def is_cut(name: str) -> bool:
        def find() -> bool:
            [task] = Sources().load(settings, {name: checksums[name]})
            shortest = data.max_input_tokens - TOKENS_BEYOND_BYTES
            rows = [
                row
                for row in (*task.train, *task.scored, *task.heldout)
                if row.instruction and len((row.instruction + row.input).encode()) > shortest
            ]
            return bool(rows) and _encoder(settings, model).cuts_any(task, rows)

        used_rows = name, checksums[name], Selection.of(settings, name)
        encoding = model.fingerprint, settings.model.chat_template, data.template, data.max_input_tokens
        return _remembered(("cuts", used_rows, encoding), data.cache, find)

    return {name: own | {CUTS_INSTRUCTIONS: "yes"} if is_cut(name) else own for name, own in checksums.items()}


def _encoder(settings: RunSettings, model: ModelFiles) -> Encoder:
    from cl_sweep.model.loading import load_tokenizer  # these import torch
    from cl_sweep.train.build import build_encoder

    return build_encoder(settings, load_tokenizer(model.folder), model.folder)


def _remembered(question: tuple[object, ...], cache: Path, find: Callable[[], bool]) -> bool:
    path = cache / "digests" / f"{hashlib.sha256(ascii(question).encode()).hexdigest()}.json"
    if (answer := read_note(path).get("answer")) is None:
        answer = find()
        with suppress(OSError):  # a read-only cache only costs time
            write_json(path, {"answer": answer})
    return answer
