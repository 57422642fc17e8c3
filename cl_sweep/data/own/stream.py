"""From `stream=files` and its folder or YAML file, to the stream's tasks and orders."""

import math
import unicodedata
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from cl_sweep.config.stream import DatasetSettings
from cl_sweep.data.own.dataset import splits_of_dataset
from cl_sweep.data.own.discovery import (
    LABELS_FILE,
    check_task_count,
    data_files,
    find_tasks,
    is_saved_dataset,
    split_files,
)
from cl_sweep.data.own.stream_file import ReadingKeys, StreamKeys, TaskKeys, read_stream_file, stream_keys
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.files import user_path
from cl_sweep.seeds import shuffled

DEFAULT_ORDERS = 3
MAX_ORDERS = 1000
SPLITS = ("train", "dev", "test")

Spec = dict[str, Any]  # a task's keys


def describe_stream(typed_keys: dict[str, Any]) -> dict[str, Any]:
    """What StreamSettings validates. Typed keys go before a YAML file's, and a task's before the stream's."""
    typed = stream_keys(typed_keys)
    if not typed.path:
        raise UserError("stream=files needs stream.path=DIR: a folder with a subfolder for each task, or a YAML file.")
    path = _located(typed.path, Path.cwd())
    in_file = path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()
    described = read_stream_file(path) if in_file else StreamKeys(path=str(path))
    stream = described.given() | typed.given()
    root = _located(described.path, path.parent) if described.path else None

    specs = _found_in(root) if root else {}
    for keys, base in ((described, path.parent), (typed, Path.cwd())):
        for name, task in keys.tasks.items():
            if name not in specs and not task.model_fields_set & {"path", "dataset", *SPLITS}:
                raise UserError(
                    f"The stream has no task '{name}', and none is described by path, train or dataset."
                    + did_you_mean(name, specs)
                )
            specs[name] = _changed(specs.get(name, {}), task, base)
    if not specs:
        raise UserError(f"{path} names no tasks. Give it `path: FOLDER`, or a mapping `tasks:`.")

    shared = {key: stream[key] for key in ReadingKeys.model_fields if key in stream}
    tasks = {name: _with_files(shared, spec) for name, spec in specs.items()}
    held_out = stream.get("held_out", [])
    held_out += [name for name, task in tasks.items() if name not in held_out and not _has_train(task)]
    trained = [name for name in tasks if name not in held_out]
    if not trained:
        raise UserError(f"{path} has no task to train on: each has no train file, or is listed in held_out.")
    orders = _orders(stream.get("orders", DEFAULT_ORDERS), trained)
    check_task_count(len(set(held_out).union(*orders)), path)
    return {
        "name": stream.get("name") or unicodedata.normalize("NFC", path.stem if in_file else path.name),
        "source": "files",
        "orders": orders,
        "held_out": held_out,
        "epochs": stream.get("epochs"),
        "tasks": tasks,
        "unread": _unread(root, specs, tasks),
    }


def _found_in(root: Path) -> dict[str, Spec]:
    return {
        name: {"files": task.files} if task.files else {"path": task.place} for name, task in find_tasks(root).items()
    }


def _changed(spec: Spec, keys: TaskKeys, base: Path) -> Spec:
    given = keys.given()
    if keys.dataset:
        given["dataset"] = _located_dataset(keys.dataset, base)
    if keys.path:
        given["path"] = _located(keys.path, base)
    spec = spec | given
    if not _dataset_of(spec):  # whose splits are names, and not files
        spec |= {split: _located(given[split], base) for split in SPLITS if split in given}
    return spec


def _located_dataset(source: DatasetSettings, base: Path) -> DatasetSettings:
    folder = _located(source.path, base)
    if any(folder.glob("*.[ct]sv")):
        raise UserError(f"`datasets` would read 007 in {folder} as 7, and NA as missing. Use `path:` for it.")
    return replace(source, path=str(folder)) if folder.is_dir() else source


def _dataset_of(spec: Spec) -> DatasetSettings | None:
    if "dataset" not in spec and "path" in spec and is_saved_dataset(spec["path"]):
        return DatasetSettings(path=str(spec["path"]))
    return spec.get("dataset")


def _with_files(shared: Spec, spec: Spec) -> Spec:
    if spec.keys() & {"input", "template"}:
        shared = {key: value for key, value in shared.items() if key not in ("input", "template")}
    task = shared | {key: value for key, value in spec.items() if key not in ("path", "files", *SPLITS)}
    splits = {split: spec[split] for split in SPLITS if split in spec}
    if dataset := _dataset_of(spec):
        return task | {"dataset": dataset, "splits": splits}
    found = spec.get("files", {})
    if "path" in spec:
        found = split_files(spec["path"])
        if (labels := spec["path"] / LABELS_FILE).is_file():
            task["labels_file"] = labels
    return task | {"files": found | {split: [path] for split, path in splits.items()}}


def _has_train(task: Spec) -> bool:
    return "train" in (splits_of_dataset(task["dataset"], task["splits"]) if "dataset" in task else task["files"])


def _unread(root: Path | None, specs: dict[str, Spec], tasks: dict[str, Spec]) -> list[str]:
    """Each from its task's or the stream's folder on, since these names are published with a result."""
    read = {path.resolve() for task in tasks.values() for paths in task.get("files", {}).values() for path in paths}
    read |= {task["labels_file"].resolve() for task in tasks.values() if "labels_file" in task}
    datasets = [Path(task["dataset"].path) for task in tasks.values() if "dataset" in task]
    bases = {spec["path"]: spec["path"].parent for spec in specs.values() if "path" in spec}
    if root:
        bases = {root: root} | {folder: base for folder, base in bases.items() if not folder.is_relative_to(root)}
    return [
        path.relative_to(base).as_posix()
        for folder, base in bases.items()
        for path in data_files(folder)
        if path.resolve() not in read and not any(map(path.is_relative_to, datasets))
    ]


def _orders(orders: Any, names: list[str]) -> list[list[str]]:
    if isinstance(orders, list) and orders:
        lists = orders if all(isinstance(order, list) for order in orders) else [orders]
        return [[unicodedata.normalize("NFC", str(name)) for name in order] for order in lists]
    if not str(orders).isdecimal() or not 1 <= int(orders) <= MAX_ORDERS:
        raise UserError(
            f"stream.orders={orders} is not valid: give a number from 1 to {MAX_ORDERS}, or lists of task names."
        )
    found, draws = [names], count()
    while len(found) < min(int(orders), math.factorial(min(len(names), 10))):
        if (order := shuffled(names, "order", next(draws))) not in found:
            found.append(order)
    return found


def _located(path: str, base: Path) -> Path:
    return (base / user_path(path)).resolve()
