"""Finding the tasks in a folder, and each task's files."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from cl_sweep.errors import UserError

MAX_TASKS = 1000
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
SPLIT_NAMES = {"train": "train", "test": "test", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev"}
SHARD = re.compile(r"-\d+-of-(\d+)$")
FORMAT_NAMES = "JSON Lines, JSON, CSV, TSV or Parquet"


def check_task_count(count: int, where: Path) -> None:
    if count > MAX_TASKS:
        raise UserError(f"{where} holds more than {MAX_TASKS:,} tasks, which is the limit. Split the stream.")


def find_tasks(root: Path) -> dict[str, Path]:
    """Each task's folder by name, in natural order: task2 before task10."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. stream.path names a folder of tasks, or a stream's YAML file.")
    folders = []
    for folder in _task_folders(root, root):
        folders.append(folder)
        check_task_count(len(folders), root)
    # O-LoRA keeps its tasks a level down, in a folder for each kind.
    uses = Counter(folder.name for folder in folders)
    names = [folder.name if uses[folder.name] == 1 else folder.relative_to(root).as_posix() for folder in folders]
    return {unicodedata.normalize("NFC", name): folder for name, folder in zip(names, folders, strict=True)}


def split_files(folder: Path) -> dict[str, list[Path]]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. A task's `path` names the folder that holds its train file.")
    named, readable = defaultdict(list), defaultdict(list)
    for path in _visible(folder):
        if path.is_file() and (split := _split_of(path)):
            named[split].append(path)
            if path.suffix.lower() in FORMATS:
                readable[split].append(path)
    for split, paths in named.items():
        # Ignoring test.xlsx would quietly score on something else.
        if split not in readable:
            raise UserError(f"{paths[0]} cannot be read. Save it as {FORMAT_NAMES}.")
        paths = readable[split]
        if len(paths) > 1 and not all(SHARD.search(path.stem) and path.suffix == paths[0].suffix for path in paths):
            raise UserError(f"{folder} has both {paths[0].name} and {paths[1].name}. Keep one of them.")
        if (shard := SHARD.search(paths[0].stem)) and int(shard[1]) != len(paths):
            raise UserError(f"{folder} has {len(paths)} of the {int(shard[1])} parts of {split}. Add the others.")
    if not readable:
        raise UserError(f"{folder} has no train file. A task needs train.csv, train.jsonl or the like: {FORMAT_NAMES}.")
    return dict(readable)


def _task_folders(folder: Path, root: Path) -> Iterator[Path]:
    children = _visible(folder)
    subfolders = [path for path in children if path.is_dir()]
    if any(path.is_file() and _split_of(path) for path in children):
        if folder == root and any(_split_of(path) for subfolder in subfolders for path in _visible(subfolder)):
            raise UserError(f"{root} holds both task folders and a task's own files. Move those into a subfolder.")
        yield folder
    elif subfolders:
        for subfolder in subfolders:
            yield from _task_folders(subfolder, root)
    elif folder == root:
        raise UserError(f"{root} holds no tasks. Give each task a subfolder with a train file: {FORMAT_NAMES}.")
    else:
        yield folder  # split_files says what it lacks


def _split_of(path: Path) -> str | None:
    return SPLIT_NAMES.get(SHARD.sub("", path.name.partition(".")[0]).strip().lower())


def _visible(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__"))), key=_natural)


def _natural(path: Path) -> tuple[list[int | str], str]:
    name = unicodedata.normalize("NFC", path.name)
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name.casefold()))], name
