"""From `stream=files` and its folder or YAML file, to the stream's tasks and orders."""

import math
import unicodedata
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from cl_sweep.data.delimited import open_text
from cl_sweep.data.own.discovery import check_task_count, find_tasks, split_files
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.files import user_path
from cl_sweep.seeds import shuffled

DEFAULT_ORDERS = 3
MAX_ORDERS = 1000
READING_KEYS = ("instruction", "metric", "input", "template", "output", "encoding", "quotes")
SPLITS = ("train", "dev", "test")
STREAM_KEYS = ("source", "path", "name", "orders", "held_out", "epochs", "tasks", *READING_KEYS)
TASK_KEYS = ("path", "dataset", *SPLITS, *READING_KEYS)


def describe_stream(typed: dict[str, Any]) -> dict[str, Any]:
    """What StreamSettings validates. Typed keys go before a YAML file's, and a task's before the stream's."""
    if not typed.get("path"):
        raise UserError("stream=files needs stream.path=DIR: a folder with a subfolder for each task, or a YAML file.")
    path = user_path(typed["path"]).resolve()
    in_file = path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()
    described = _read_yaml(path) if in_file else {"path": path}
    typed = _checked(typed, STREAM_KEYS, "stream")
    stream = described | {key: value for key, value in typed.items() if key not in ("path", "tasks")}

    tasks: dict[str, dict[str, Any]] = {}
    if "path" in stream:
        tasks = {name: {"path": folder} for name, folder in find_tasks(stream["path"]).items()}
    for specs, base in ((described.get("tasks"), path.parent), (typed.get("tasks"), Path.cwd())):
        for name, spec in _task_specs(specs, base).items():
            if name not in tasks and not spec.keys() & {"path", "dataset", *SPLITS}:
                raise UserError(
                    f"The stream has no task '{name}', and none is described by path, train or dataset."
                    + did_you_mean(name, tasks)
                )
            tasks[name] = tasks.get(name, {}) | spec
    if not tasks:
        raise UserError(f"{path} names no tasks. Give it `path: FOLDER`, or a mapping `tasks:`.")
    check_task_count(len(tasks), path)

    shared = {key: stream[key] for key in READING_KEYS if key in stream}
    tasks = {name: _with_files(shared, spec) for name, spec in tasks.items()}
    listed = stream.get("held_out", [])
    held_out = [unicodedata.normalize("NFC", str(name)) for name in (listed if isinstance(listed, list) else [listed])]
    held_out += [name for name, task in tasks.items() if "files" in task and "train" not in task["files"]]
    trained = [name for name in tasks if name not in held_out]
    if not trained:
        raise UserError(f"{path} has no task to train on: each has no train file, or is listed in held_out.")
    return {
        "name": stream.get("name") or unicodedata.normalize("NFC", path.stem if in_file else path.name),
        "source": "files",
        "orders": _orders(stream.get("orders", DEFAULT_ORDERS), trained),
        "held_out": held_out,
        "epochs": stream.get("epochs"),
        "tasks": tasks,
    }


class _TextLoader(yaml.BaseLoader):
    """Every value stays text: a task called 007 or no, and an instruction that holds ${x}."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a name stands twice in the mapping", problem_mark=node.start_mark)
        return mapping


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        with open_text(path, "utf-8-sig", setting=None) as file:
            document = yaml.load(file, Loader=_TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    described = _checked(document or {}, STREAM_KEYS, str(path))
    return described | ({"path": _located(described["path"], path.parent)} if "path" in described else {})


def _task_specs(specs: Any, base: Path) -> dict[str, dict[str, Any]]:
    if isinstance(specs, list) and all(isinstance(spec, dict) and "name" in spec for spec in specs):
        if len({spec["name"] for spec in specs}) < len(specs):
            raise UserError("Two of the stream's tasks have the same name. Rename one.")
        specs = {spec["name"]: {key: value for key, value in spec.items() if key != "name"} for spec in specs}
    if not isinstance(specs or {}, dict):
        raise UserError("A stream's `tasks` should map each task's name to its settings.")
    checked = {}
    for name, given in (specs or {}).items():
        spec = _checked(given or {}, TASK_KEYS, f"The task '{name}'")
        if "dataset" in spec:
            spec["dataset"] = _dataset(spec["dataset"], base)
        else:
            spec |= {key: _located(spec[key], base) for key in ("path", *SPLITS) if key in spec}
        checked[unicodedata.normalize("NFC", str(name))] = spec
    return checked


def _dataset(source: Any, base: Path) -> Any:
    source = {"path": source} if isinstance(source, str) else source
    if isinstance(source, dict) and isinstance(source.get("path"), str) and (base / source["path"]).is_dir():
        folder = _located(source["path"], base)
        if any(folder.glob("*.[ct]sv")):
            raise UserError(f"`datasets` would read 007 in {folder} as 7, and NA as missing. Use `path:` for it.")
        return source | {"path": str(folder)}
    return source


def _with_files(shared: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    if spec.keys() & {"input", "template"}:
        shared = {key: value for key, value in shared.items() if key not in ("input", "template")}
    task = shared | {key: value for key, value in spec.items() if key not in ("path", *SPLITS)}
    splits = {split: spec[split] for split in SPLITS if split in spec}
    if "dataset" in spec:
        return task | {"splits": splits}
    files = {split: [path] for split, path in splits.items()}
    if "path" in spec:
        files = split_files(spec["path"]) | files
        if (labels := spec["path"] / "labels.json").is_file():
            task["labels_file"] = labels
    return task | {"files": files}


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


def _checked(mapping: Any, known: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(mapping, dict):
        raise UserError(f"{where} should hold keys and values, such as `path: FOLDER`.")
    for key in mapping:
        if key not in known:
            raise UserError(
                f"{where} has the unknown key '{key}'.{did_you_mean(key, known)} Known: {', '.join(known)}."
            )
    # An empty instruction means "none"; any other empty value means "not set".
    unset = (None, "null", "~")
    return {
        key: value for key, value in mapping.items() if value not in unset and (value != "" or key == "instruction")
    }


def _located(path: Any, base: Path) -> Path:
    if not isinstance(path, str):
        raise UserError(f"{path} should be one path.")
    return (base / user_path(path)).resolve()
