"""Finding the tasks in a folder, each task's files, and the data files that belong to none.

A task is a folder with a file for each split; or the files of one name in a folder for each split; or, in a flat
folder, a file of its own.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path

from cl_sweep.errors import UserError

MAX_TASKS = 1000
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
FORMAT_NAMES = "JSON Lines, JSON, CSV, TSV or Parquet"
OTHER_DATA = (".xlsx", ".xls", ".ods", ".arrow", ".tab", ".xml", ".pkl", ".gz", ".bz2", ".zst", ".zip")
NOT_DATA = re.compile(r"(readme|licen[cs]e|notes?|citation|changelog|requirements)\b.*\.txt", re.IGNORECASE)
LABELS_FILE = "labels.json"

SPLIT_NAMES = {"train": "train", "test": "test", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev"}
# These count for a split that nothing above names.
OTHER_SPLIT_NAMES = {
    "training": "train",
    "testing": "test",
    "test_matched": "test",
    **dict.fromkeys(("eval", "evaluation", "development", "dev_matched", "validation_matched"), "dev"),
}
SPLIT_WORDS = SPLIT_NAMES | OTHER_SPLIT_NAMES
BIG_BENCH_FILE = "task.json"
SHARD = re.compile(r"-\d+-of-(\d+)$")
_WORD = "|".join(sorted(SPLIT_WORDS, key=len, reverse=True))
NAME_AND_SPLIT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (rf"(?P<name>.+?)[-_. ](?P<split>{_WORD})", rf"(?P<split>{_WORD})[-_. ](?P<name>.+)")
]

# As in mnli_dev_mismatched or cb_test2.
EVALUATION_WORD = re.compile(r"(?:^|[-_. ])(?:test|dev|val|valid|validation|eval)\d*(?:$|[-_. ])", re.IGNORECASE)

Files = dict[str, list[Path]]  # by split


@dataclass(frozen=True)
class FoundTask:
    place: Path  # its folder, or a path that ends in its name
    files: Files = field(default_factory=dict)  # none for a folder, until the user has had a say


def check_task_count(count: int, where: Path) -> None:
    if count > MAX_TASKS:
        raise UserError(
            f"{where} holds more than {MAX_TASKS:,} tasks, which is the limit. Split the stream, or list its orders."
        )


def find_tasks(root: Path) -> dict[str, FoundTask]:
    """By name, in natural order: task2 before task10."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. stream.path names a folder of tasks, or a stream's YAML file.")
    tasks, folders = [], 0
    for task in _tasks_in(root, root):
        tasks.append(task)
        folders += not task.files
        check_task_count(folders, root)  # at once, in case this is a whole disk
    # O-LoRA keeps its tasks a level down, in a folder for each kind.
    uses = Counter(task.place.name for task in tasks)
    names = [
        task.place.name if uses[task.place.name] == 1 else task.place.relative_to(root).as_posix() for task in tasks
    ]
    return {unicodedata.normalize("NFC", name): task for name, task in zip(names, tasks, strict=True)}


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file()


def split_files(folder: Path) -> Files:
    """Of a folder that is one task."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. A task's `path` names the folder that holds its train file.")
    paths = [path for path in _visible(folder) if path.is_file()]
    files = _named_splits(paths)
    if "train" not in files and len(tasks := _flat_tasks(folder, paths, only_marked=True)) == 1:
        files = tasks[0].files | files  # sst2_train.csv and sst2_test.csv
    if "train" not in files and (folder / BIG_BENCH_FILE).is_file():
        files["train"] = [folder / BIG_BENCH_FILE]
    if not files:
        raise UserError(f"{folder} has no train file. A task needs train.csv, train.jsonl or the like: {FORMAT_NAMES}.")
    return {split: _whole(split, paths) for split, paths in files.items()}


def data_files(folder: Path) -> Iterator[Path]:
    """At any depth, whether or not they can be read."""
    for path in _visible(folder):
        if path.is_dir():
            if not (is_saved_dataset(path) or folder.resolve().is_relative_to(path.resolve())):  # a link may lead back
                yield from data_files(path)
        elif _is_data(path):
            yield path


def _tasks_in(folder: Path, root: Path) -> Iterator[FoundTask]:
    children = _visible(folder)
    paths, subfolders = [path for path in children if path.is_file()], [path for path in children if path.is_dir()]
    if any(map(_split_of, paths)):
        if folder == root and any(_split_of(path) for subfolder in subfolders for path in _visible(subfolder)):
            raise UserError(f"{root} holds both task folders and a task's own files. Move those into a subfolder.")
        yield FoundTask(folder)
    elif is_saved_dataset(folder):
        yield FoundTask(folder)
    elif by_split := _split_folders(subfolders):
        yield from _tasks_by_split(folder, by_split, root)
    elif folder == root and (not subfolders or any(map(_is_task_file, paths))) and not any(map(_has_task, subfolders)):
        if not (tasks := _flat_tasks(folder, paths, only_marked=False)):
            raise UserError(f"{root} holds no tasks. Give each task a file, or a subfolder of files: {FORMAT_NAMES}.")
        yield from [FoundTask(folder)] if (folder / BIG_BENCH_FILE).is_file() else tasks
    elif subfolders and not (folder / BIG_BENCH_FILE).is_file():
        for subfolder in subfolders:
            yield from _tasks_in(subfolder, root)
    else:
        yield FoundTask(folder)  # split_files says what it lacks


def _has_task(folder: Path) -> bool:
    return is_saved_dataset(folder) or any(
        _name_and_split(path)[1] or path.parent.name.lower() in SPLIT_WORDS or path.name == BIG_BENCH_FILE
        for path in data_files(folder)
    )


def _split_folders(subfolders: list[Path]) -> dict[str, Path]:
    """Empty unless they are train/, dev/ or test/, and are not tasks that happen to have such names."""
    found: dict[str, Path] = {}
    for names in (SPLIT_NAMES, OTHER_SPLIT_NAMES):
        for folder in subfolders:
            if split := names.get(folder.name.lower()):
                found.setdefault(split, folder)
    others = [folder for folder in subfolders if len(found) == 1 or folder != found.get("train")]
    has_task_folders = any(_split_of(path) == "train" for folder in others for path in _visible(folder))
    return {} if has_task_folders else found


def _tasks_by_split(folder: Path, by_split: dict[str, Path], root: Path) -> list[FoundTask]:
    tasks: dict[str, Files] = defaultdict(lambda: defaultdict(list))
    for split, subfolder in by_split.items():
        for path in filter(_is_task_file, _visible(subfolder)):
            name, named_split = _name_and_split(path)
            tasks[name if named_split == split else _stem(path)][split].append(path)
    if not tasks:
        raise UserError(f"{folder} holds no tasks. Put a file for each into its train folder: {FORMAT_NAMES}.")
    splits = [split for files in tasks.values() for split in files]
    if folder != root and len(set(splits)) == len(splits):  # reviews/train/old.csv and reviews/test/new.csv
        return _in_order({folder: {split: paths for files in tasks.values() for split, paths in files.items()}})
    return _in_order({folder / name: files for name, files in tasks.items()})


def _flat_tasks(folder: Path, paths: list[Path], only_marked: bool) -> list[FoundTask]:
    """A file is a task's train file, unless its name marks it as another split."""
    parts = {path: _name_and_split(path) for path in paths if _is_task_file(path)}
    stems = set(map(_stem, parts))
    # Or a task's name may just happen to end in such a word.
    names_have_splits = any(split == "train" for _, split in parts.values())
    tasks: dict[Path, Files] = defaultdict(lambda: defaultdict(list))
    names = stems | {name for name, split in parts.values() if split == "train"}
    for path, (name, split) in parts.items():
        stem = _stem(path)
        before, *after = EVALUATION_WORD.split(stem, maxsplit=1)
        is_further_split = bool(after) and before in names and split is None  # left unread, which is warned of
        if name and split and (names_have_splits or name in stems):
            tasks[folder / name][split].append(path)
        elif not (only_marked or is_further_split):
            tasks[folder / stem]["train"].append(path)
    return _in_order(tasks)


def _in_order(tasks: dict[Path, Files]) -> list[FoundTask]:
    return [
        FoundTask(place, {split: _whole(split, paths) for split, paths in tasks[place].items()})
        for place in sorted(tasks, key=_natural)
    ]


def _named_splits(paths: Iterable[Path]) -> Files:
    files, others = defaultdict(list), defaultdict(list)
    for path in paths:
        if split := _split_of(path):
            files[split].append(path)
        elif path.suffix.lower() != ".txt" and _is_data(path) and _stem(path).lower() in OTHER_SPLIT_NAMES:
            others[OTHER_SPLIT_NAMES[_stem(path).lower()]].append(path)
    return {**others, **files}


def _whole(split: str, paths: list[Path]) -> list[Path]:
    """One file that can be read, or all the parts of one."""
    readable = [path for path in paths if path.suffix.lower() in FORMATS]
    if not readable:  # ignoring test.xlsx would quietly evaluate on something else
        raise UserError(f"{paths[0]} cannot be read. Save it as {FORMAT_NAMES}.")
    first, folder = readable[0], readable[0].parent
    if len(readable) > 1 and not all(SHARD.search(path.stem) and path.suffix == first.suffix for path in readable):
        raise UserError(f"{folder} has both {first.name} and {readable[1].name}. Keep one of them.")
    if (shard := SHARD.search(first.stem)) and int(shard[1]) != len(readable):
        raise UserError(f"{folder} has {len(readable)} of the {int(shard[1])} parts of {split}. Add the others.")
    return readable


def _name_and_split(path: Path) -> tuple[str, str | None]:
    """sst2_train.csv is ("sst2", "train"), and train.csv is ("", "train")."""
    stem = _stem(path)
    if stem.lower() in SPLIT_WORDS:
        return "", SPLIT_WORDS[stem.lower()]
    for pattern in NAME_AND_SPLIT:
        if match := pattern.fullmatch(stem):
            return match["name"], SPLIT_WORDS[match["split"].lower()]
    return stem, None


def _split_of(path: Path) -> str | None:
    return SPLIT_NAMES.get(SHARD.sub("", path.name.partition(".")[0]).strip().lower())


def _stem(path: Path) -> str:
    return SHARD.sub("", path.stem).strip()


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in FORMATS + OTHER_DATA and not NOT_DATA.fullmatch(path.name)


def _is_task_file(path: Path) -> bool:
    return path.is_file() and _is_data(path) and path.suffix.lower() in FORMATS and path.name != LABELS_FILE


def _visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__")))
    return sorted(filterfalse(_holds_our_runs, paths), key=_natural)


def _holds_our_runs(path: Path) -> bool:
    """As after a run with stream.path=."""
    return path.name == "outputs" and any(path.glob("*/*/config.yaml"))


def _natural(path: Path) -> tuple[list[int | str], str]:
    name = unicodedata.normalize("NFC", path.name)
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name.casefold()))], name
