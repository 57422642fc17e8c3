"""Streams and orders are told apart by their tasks and data, whatever names and numbers the runs gave them."""

import json
from collections.abc import Sequence
from typing import Any

from cl_sweep.report.collect import bunch
from cl_sweep.report.finished import Run


def settle_streams(runs: Sequence[Run]) -> list[str]:
    """Changes `stream` and `order` where they would mislead, and returns a line on each change."""
    return _join_renamed_streams(runs) + _join_renumbered_orders(runs) + _separate_streams(runs)


def _join_renamed_streams(runs: Sequence[Run]) -> list[str]:
    """A stream is named after its folder, and a folder may be renamed in the middle of a study."""
    first_names: dict[str, str] = {}
    renamed: dict[str, str] = {}
    for run in runs:
        first = first_names.setdefault(json.dumps([run.order, run.checksums]), run.stream)
        if run.checksums and first != run.stream and first not in renamed:
            renamed[run.stream] = first
    for run in runs:
        run.stream = renamed.get(run.stream, run.stream)
    return [
        f"Joined: {name} has the data and order of {first}, and is shown as that." for name, first in renamed.items()
    ]


def _join_renumbered_orders(runs: Sequence[Run]) -> list[str]:
    """Two studies may list one sequence of tasks under different numbers."""
    from_folders = [run for run in runs if run.checksums]
    sequences = bunch(from_folders, lambda run: (run.stream, json.dumps(run.checksums))).values()
    taken: set[tuple[str, str]] = set()
    problems = []
    # A sequence that has a choice of numbers leaves the others theirs.
    for members in sorted(sequences, key=lambda members: len({run.order for run in members})):
        stream, numbers = members[0].stream, sorted({run.order for run in members}, key=int)
        chosen = next((number for number in numbers if (stream, number) not in taken), numbers[0])
        taken.add((stream, chosen))
        for run in members:
            run.order = chosen
        if len(numbers) > 1:
            problems.append(
                f"Joined: {stream} has one sequence of tasks as orders {' and '.join(numbers)}, "
                f"which is shown as order {chosen}."
            )
    return problems


def _separate_streams(runs: Sequence[Run]) -> list[str]:
    """Two streams with one name but other data, tasks or orders get a row each."""
    problems = []
    for stream, members in bunch(runs, lambda run: run.stream).items():
        versions: list[dict[Any, Any]] = []
        for run in members:
            facts = {("order", run.order): run.tasks, "tasks": sorted(run.tasks)}
            facts |= {("task", task): checksums for task, checksums in run.checksums.items()}
            version = next((known for known in versions if all(known.get(k, v) == v for k, v in facts.items())), None)
            if version is None:
                version = {"name": f"{stream} (version {len(versions) + 1})" if versions else stream}
                versions.append(version)
                if len(versions) > 1:
                    problems.append(
                        f"Kept apart as {version['name']}: runs with other data or tasks, such as {run.source}."
                    )
            version.update(facts)
            run.stream = version["name"]
    return problems
