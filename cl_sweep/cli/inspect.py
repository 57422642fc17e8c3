"""`inspect`: what a run would see of its stream, without loading any weights."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from cl_sweep.cli.settings import grid_of, parse, settings_parser
from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted, show
from cl_sweep.data.audit import check_it_can_be_scored, stream_warnings, task_warnings
from cl_sweep.data.encoding import EncodedTask, Example
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import TextTask
from cl_sweep.errors import UserError
from cl_sweep.methods.interface.memory import memory_size
from cl_sweep.metrics.matching import folded
from cl_sweep.model.files import fetch_tokenizer

log = logging.getLogger(__name__)

LABELS_SHOWN = 20


def main(arguments: list[str]) -> int:
    parser = settings_parser("inspect", "Audits the tasks that a run would see, without loading the model's weights.")
    sources, seen = Sources(), set()
    for point in grid_of(parse(parser, arguments)).points:
        settings = point.settings
        key = repr(
            (
                settings.stream,
                sorted(settings.tasks),
                settings.model,
                settings.data,
                settings.train.limit,
                settings.eval,
            )
        )
        if key not in seen:
            seen.add(key)
            _audit_stream(settings, sources.load(settings, sources.checksums(settings)))
    return 0


def _audit_stream(settings: RunSettings, tasks: Sequence[TextTask]) -> None:
    show(f"Stream {settings.stream.name}: {counted(len(tasks), 'task')}, as recipe={settings.recipe} reads them")
    for number, order in enumerate(settings.stream.orders, 1):
        show(f"  order {number}: {', '.join(order)}")
    for warning in stream_warnings(settings):
        show(f"  warning: {warning}")
    try:
        folder = fetch_tokenizer(settings.model, settings.data.cache)
    except UserError as error:
        log.warning("Token lengths and examples are left out. %s", error)
        for task in tasks:
            _show(task, _describe_rows(task, settings), task_warnings(task, None, settings))
        return

    from cl_sweep.model.loading import load_tokenizer
    from cl_sweep.train.build import build_encoder

    tokenizer = load_tokenizer(folder)
    encoder = build_encoder(settings, tokenizer, folder)
    pairs = [(task, encoder.encode_task(task)) for task in tasks]
    for task, encoded in pairs:
        lines = _describe_rows(task, settings) + _describe_tokens(encoded, settings, tokenizer)
        _show(task, lines, task_warnings(task, encoded, settings))
    for _, encoded in pairs:
        check_it_can_be_scored(encoded, settings)


def _show(task: TextTask, lines: list[tuple[str, str]], warnings: Iterable[str]) -> None:
    show(f"\n{task.name}")
    for name, text in [*lines, *(("warning", warning) for warning in warnings)]:
        show(f"  {name:<10}" + text.replace("\n", "\n" + " " * 12))


def _describe_rows(task: TextTask, settings: RunSettings) -> list[tuple[str, str]]:
    rows = f"trains on {len(task.train)} of {task.train_rows}, scores {len(task.scored)} of {task.scored_rows}"
    lines = [("rows", rows + (f", holds out {len(task.heldout)}" if task.heldout else "")), ("metric", task.metric)]
    if task.labels:
        by_case = {folded(label): label for label in task.labels}
        for name, examples in (("labels", task.train or task.scored), ("  scored", task.scored)):
            counts = Counter(dict.fromkeys(task.labels, 0))
            answers = (example.references[0] for example in examples)
            counts.update(
                answer if answer in task.labels else by_case.get(folded(answer), answer) for answer in answers
            )
            shares = [f"{label} {count / len(examples):.0%}" for label, count in counts.most_common(LABELS_SHOWN)]
            if len(counts) > LABELS_SHOWN:
                shares.append(f"and {len(counts) - LABELS_SHOWN} more")
            lines.append((name, ", ".join(shares)))
    lines.append(("overlap", f"{task.scored_in_train} of the {len(task.scored)} scored inputs also occur in train"))
    lines.append(("memory", counted(memory_size(len(task.train), settings.memory.fraction), "example")))
    return lines + [("note", note) for note in task.notes]


def _describe_tokens(task: EncodedTask, settings: RunSettings, tokenizer: Any) -> list[tuple[str, str]]:
    def spread(lengths: list[int]) -> str:
        return f"median {median(lengths):.0f}, longest {max(lengths)}"

    def cut(examples: Sequence[Example]) -> str:
        return f"{sum(example.tokens_cut > 0 for example in examples)} of {len(examples)}"

    examples, first = (*task.train, *task.scored), (task.train or task.scored)[0]
    prompts = spread([len(example.prompt) + example.tokens_cut for example in examples])
    lines = [
        ("tokens", f"prompt before cutting: {prompts}; answer: {spread([len(item.answer) for item in examples])}"),
        (
            "cut",
            f"{cut(task.train)} train and {cut(task.scored)} scored inputs, to {settings.data.max_input_tokens} tokens",
        ),
    ]
    text, answer = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (first.prompt + first.answer, first.answer)
    )
    return [*lines, ("example", text), ("loss on", repr(answer)), ("ceiling", f"{task.ceiling:g}")]
