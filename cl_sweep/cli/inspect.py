"""`inspect`: what a run would see of its stream, without loading any weights."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from cl_sweep.cli.settings import grid_of, parse, settings_parser
from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted, show
from cl_sweep.data.audit import check_it_can_be_scored, stream_warnings, task_warnings
from cl_sweep.data.encoding import EncodedTask
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import TextTask
from cl_sweep.errors import UserError
from cl_sweep.methods.interface.memory import memory_size
from cl_sweep.model.files import fetch_tokenizer

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = settings_parser("inspect", "Audits the tasks that a run would see, without loading the model's weights.")
    runs, sources = [point.settings for point in grid_of(parse(parser, arguments)).points], Sources()
    distinct = {repr((it.stream, sorted(it.tasks), it.model, it.data, it.train.limit, it.eval)): it for it in runs}
    for settings in distinct.values():
        _audit(settings, sources.load(settings, sources.checksums(settings)))
    return 0


def _audit(settings: RunSettings, tasks: Sequence[TextTask]) -> None:
    show(f"Stream {settings.stream.name}: {counted(len(tasks), 'task')}, as recipe={settings.recipe} reads them")
    for number, order in enumerate(settings.stream.orders, 1):
        show(f"  order {number}: {', '.join(order)}")
    for warning in stream_warnings(settings):
        show(f"  warning: {warning}")
    encoder = _encoder(settings)
    all_encoded = [encoder and encoder.encode_task(task) for task in tasks]
    for task, encoded in zip(tasks, all_encoded, strict=True):
        show(f"\n{task.name}")
        lines = [*_rows(task, settings), *(_tokens(encoded, settings, encoder.tokenizer) if encoded else ())]
        for name, text in [*lines, *(("warning", warning) for warning in task_warnings(task, encoded, settings))]:
            show(f"  {name:<10}" + text.replace("\n", "\n" + " " * 12))
    for encoded in filter(None, all_encoded):
        check_it_can_be_scored(encoded, settings)


def _encoder(settings: RunSettings) -> Any:
    try:
        folder = fetch_tokenizer(settings.model, settings.data.cache)
    except UserError as error:
        log.warning("Token lengths and examples are left out. %s", error)
        return None
    from cl_sweep.model.loading import load_tokenizer  # these import torch
    from cl_sweep.train.build import build_encoder

    return build_encoder(settings, load_tokenizer(folder), folder)


def _rows(task: TextTask, settings: RunSettings) -> Iterator[tuple[str, str]]:
    rows = f"trains on {len(task.train)} of {task.train_rows}, scores {len(task.scored)} of {task.scored_rows}"
    yield (
        "documents" if task.window_limits else "rows",
        rows + (f", holds out {len(task.holdout)}" if task.holdout else ""),
    )
    yield "metric", task.metric
    for name, examples in (("labels", task.train or task.scored), ("  scored", task.scored)) if task.labels else ():
        counts = Counter(example.references[0] for example in examples)
        shares = ", ".join(f"{label} {count / len(examples):.0%}" for label, count in counts.most_common(20))
        yield name, f"{shares} ({len(counts)} of {len(task.labels)} labels)"
    yield "overlap", f"{task.scored_in_train} of the {len(task.scored)} scored inputs also occur in train"
    if not task.window_limits:
        yield "memory", counted(memory_size(len(task.train), settings.memory.fraction), "example")
    yield from (("note", note) for note in task.notes)


def _tokens(task: EncodedTask, settings: RunSettings, tokenizer: Any) -> Iterator[tuple[str, str]]:
    examples = (*task.train, *task.scored)
    if examples[0].is_raw_text:
        sizes = (f"{len(rows)} ({sum(len(it.answer) for it in rows):,} tokens)" for rows in (task.train, task.scored))
        yield from (("windows", "trains on {}, scores {}".format(*sizes)), ("example", examples[0].input))
        return
    prompts, answers = [len(it.prompt) + it.tokens_cut for it in examples], [len(it.answer) for it in examples]
    yield "prompts", f"before cutting: median {median(prompts):.0f} tokens, longest {max(prompts)}"
    yield "answers", f"median {median(answers):.0f} tokens, longest {max(answers)}"
    train, scored = (f"{sum(it.tokens_cut > 0 for it in rows)} of {len(rows)}" for rows in (task.train, task.scored))
    yield "cut", f"{train} train and {scored} scored inputs, to {settings.data.max_input_tokens} tokens"
    yield "example", tokenizer.decode(examples[0].prompt + examples[0].answer, clean_up_tokenization_spaces=False)
    yield "loss on", repr(tokenizer.decode(examples[0].answer, clean_up_tokenization_spaces=False))
    yield "ceiling", f"{task.ceiling:g}"
