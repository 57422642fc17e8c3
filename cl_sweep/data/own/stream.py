"""From `stream=files` and its folder or YAML file to the stream's tasks and orders."""

import math
import unicodedata
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any

from cl_sweep.config.stream import ReadingSettings
from cl_sweep.data.own.layout import (
    ABOUT_DATA,
    DATASET_FILE,
    LABELS_FILE,
    NOT_DATA,
    by_split,
    data_files,
    files_of,
    find_tasks,
    whole_split,
)
from cl_sweep.data.own.records import dataset_split_names
from cl_sweep.data.yaml_file import NULLS, read_yaml
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.files import user_path
from cl_sweep.metrics.registry import PERPLEXITY
from cl_sweep.seeds import shuffled

DEFAULT_ORDERS, MAX_ORDERS, MAX_TASKS = 3, 1000, 1000
SPLITS = ("train", "dev", "test")
READING_KEYS = tuple(field.name for field in fields(ReadingSettings))
STREAM_KEYS = ("source", "path", "name", "orders", "held_out", "epochs", "tasks", *READING_KEYS)
TASK_KEYS = ("path", "dataset", *SPLITS, *READING_KEYS)

Keys = dict[str, Any]


def describe_stream(typed: Keys) -> Keys:
    """What StreamSettings validates. Typed keys go before a YAML file's, and a task's before the stream's."""
    typed = _given(typed, "stream", STREAM_KEYS)
    if "path" not in typed:
        raise UserError("stream=files needs stream.path=DIR: a folder with a subfolder for each task, or a YAML file.")
    path = _located(typed["path"], Path.cwd())
    is_file = path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()
    written = _given(read_yaml(path), str(path), STREAM_KEYS) if is_file else {"path": path}
    stream, root = written | typed, _located(written["path"], path.parent) if "path" in written else None
    if typed.get("epochs"):  # for some of the tasks
        stream["epochs"] = _given(written.get("epochs"), "stream.epochs") | _given(typed["epochs"], "stream.epochs")
    if root and not root.is_dir():
        raise UserError(f"{root} is not a folder. stream.path names a folder of tasks, or a stream's YAML file.")

    found = find_tasks(root) if root else {}
    sources: Keys = {_composed(name): {"path" if isinstance(it, Path) else "files": it} for name, it in found.items()}
    for keys, base in ((written, path.parent), (typed, Path.cwd())):
        for name, own in _given(keys.get("tasks"), "stream.tasks").items():
            own = _given(own, f"stream.tasks.{name}", TASK_KEYS)
            if name not in sources and own.keys() <= set(READING_KEYS):
                raise UserError(f"The stream has no task '{name}', nor a path for it.{did_you_mean(name, sources)}")
            sources[name] = _with_paths(sources.get(name, {}), own, base)
    tasks = {name: _task_settings(source, stream) for name, source in sources.items()}

    listed = stream.get("held_out", [])
    held_out = list(map(_composed, listed if isinstance(listed, list) else [listed]))
    held_out += [name for name, task in tasks.items() if "train" not in (task.get("splits") or task["files"])]
    if not (trained := [name for name in tasks if name not in held_out]):
        raise UserError(f"{path} has no task to train on. Give it one that has a train file, and is not held out.")
    orders = _orders(stream.get("orders", DEFAULT_ORDERS), trained)
    if len(set(held_out).union(*orders)) > MAX_TASKS:
        raise UserError(f"{path} holds more than {MAX_TASKS:,} tasks. Split the stream, or list its orders.")
    return {
        "name": stream.get("name") or _composed(path.stem if is_file else path.name),
        "source": "files",
        "orders": orders,
        "held_out": list(dict.fromkeys(held_out)),
        "epochs": _given(stream.get("epochs"), "stream.epochs") or None,
        "tasks": tasks,
        "unread": _unread(root, [source["path"] for source in sources.values() if "path" in source], tasks),
    }


def _given(keys: Any, section: str, known: tuple[str, ...] = ()) -> Keys:
    """Those that are set. An empty instruction means "none"; any other empty value means "not set"."""
    if not isinstance(keys or {}, dict):
        raise UserError(f"{section} should hold keys and their values, as `key: value`.")
    given = {_composed(key): value for key, value in (keys or {}).items()}
    if known and (unknown := [key for key in given if key not in known]):
        hint = did_you_mean(unknown[0], known)
        raise UserError(f"{section} has no key '{unknown[0]}'.{hint} It has {', '.join(known)}.")
    return {key: it for key, it in given.items() if it not in (None, *NULLS) and (it != "" or key == "instruction")}


def _with_paths(source: Keys, own: Keys, base: Path) -> Keys:
    """A task's keys so far and its further ones, whose paths are relative to `base`."""
    source = source | own
    if "path" in own:
        source["path"] = _located(own["path"], base)
    if "dataset" in own:
        dataset = own["dataset"] if isinstance(own["dataset"], dict) else {"path": own["dataset"]}
        if "path" not in (dataset := _given(dataset, "A task's dataset", ("path", "name", "revision"))):
            raise UserError("A task's dataset needs a `path`: its name on the hub, or its folder.")
        folder = _located(dataset["path"], base)
        if any(folder.glob("*.[ct]sv")):
            raise UserError(f"`datasets` would read 007 in {folder} as 7, and NA as missing. Use `path:` for it.")
        source["dataset"] = dataset | {"path": str(folder)} if folder.is_dir() else dataset
    # Whether `train:` names a file or a dataset's split is not known yet.
    return source | {split: (str(own[split]), base) for split in SPLITS if split in own}


def _task_settings(source: Keys, stream: Keys) -> Keys:
    overruled = ("input", "template") if source.keys() & {"input", "template"} else ()
    task = {key: stream[key] for key in READING_KEYS if key in stream and key not in overruled}
    task |= {key: source[key] for key in READING_KEYS if key in source}
    folder, named = source.get("path"), {split: source[split] for split in SPLITS if split in source}
    if dataset := source.get("dataset") or (folder and (folder / DATASET_FILE).is_file() and {"path": str(folder)}):
        names = dataset_split_names(**dataset)
        splits = {split: found[-1] for split, found in by_split(zip(names, names, strict=True)).items()}
        splits |= {split: name for split, (name, _) in named.items()}
        if not splits or not set(splits.values()) <= set(names):
            raise UserError(f"The dataset {dataset['path']} has {', '.join(names)}. Name these as train, dev or test.")
        return task | {"dataset": dataset, "splits": splits}
    is_raw_text = task.get("metric") == PERPLEXITY
    files = files_of(folder, is_raw_text) if folder else source.get("files", {})
    files = files | {split: [_located(*path)] for split, path in named.items()}
    if folder and (folder / LABELS_FILE).is_file():
        task["labels_file"] = folder / LABELS_FILE
    return task | {"files": {split: whole_split(paths, is_raw_text) for split, paths in files.items()}}


def _unread(root: Path | None, folders: list[Path], tasks: dict[str, Keys]) -> list[str]:
    """The data files of no task, without the folders above them, since these names are published with a result."""
    read = {path.resolve() for task in tasks.values() for paths in task.get("files", {}).values() for path in paths}
    read |= {task["labels_file"].resolve() for task in tasks.values() if "labels_file" in task}
    datasets = [Path(task["dataset"]["path"]) for task in tasks.values() if "dataset" in task]
    bases = {root: root} if root else {}
    bases |= {folder: folder.parent for folder in folders if not (root and folder.is_relative_to(root))}
    no_data = ABOUT_DATA if any(task.get("metric") == PERPLEXITY for task in tasks.values()) else NOT_DATA
    return [
        path.relative_to(base).as_posix()
        for folder, base in bases.items()
        for path in data_files(folder, deep=True, other=no_data)
        if path.resolve() not in read and not any(map(path.is_relative_to, datasets))
    ]


def _orders(orders: Any, names: list[str]) -> list[list[str]]:
    """Those that are listed, or else the natural order and seeded shuffles of it."""
    if isinstance(orders, list) and orders:
        lists = orders if all(isinstance(order, list) for order in orders) else [orders]
        return [list(map(_composed, order)) for order in lists]
    if not str(orders).isdecimal() or not 1 <= int(orders) <= MAX_ORDERS:
        raise UserError(f"stream.orders={orders} should be a number from 1 to {MAX_ORDERS}, or lists of task names.")
    found, draws = [names], count()
    while len(found) < min(int(orders), math.factorial(min(len(names), 10))):
        if (order := shuffled(names, "order", next(draws))) not in found:
            found.append(order)
    return found


def _composed(name: Any) -> str:
    """macOS stores the accents of a folder's name apart from their letters."""
    return unicodedata.normalize("NFC", str(name))


def _located(path: Any, base: Path) -> Path:
    return (base / user_path(str(path))).resolve()
