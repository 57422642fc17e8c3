"""Which files in a folder make up which task."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cl_sweep.data.own.shapes import IF_RAW_TEXT
from cl_sweep.errors import UserError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
OTHER_DATA = (".xlsx", ".xls", ".ods", ".arrow", ".tab", ".xml", ".pkl", ".gz", ".bz2", ".zst", ".zip")
NOT_DATA = re.compile(r"(readme|licen[cs]e|notes?|citation|changelog|requirements)\b.*\.txt", re.IGNORECASE)
ABOUT_DATA = re.compile(r"(readme|licen[cs]e)\.txt", re.IGNORECASE)
LABELS_FILE, BIG_BENCH_FILE, DATASET_FILE = "labels.json", "task.json", "dataset_dict.json"
TASK_FILES = BIG_BENCH_FILE, DATASET_FILE  # either makes its folder a task

USUAL_NAMES = {"train": "train", "test": "test", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev"}
SPLIT_NAMES = USUAL_NAMES | {"training": "train", "testing": "test", "test_matched": "test"}
SPLIT_NAMES |= dict.fromkeys(("eval", "evaluation", "development", "dev_matched", "validation_matched"), "dev")
SPLIT_NAMES |= {f"{name}set": split for name, split in USUAL_NAMES.items()}
SPLIT = f"(?P<split>{'|'.join(sorted(SPLIT_NAMES, key=len, reverse=True))})"
EVALUATION_WORD = re.compile(r"(?:^|[-_. ])(?:test|dev|val|valid|validation|eval)\d*(?:$|[-_. ])", re.IGNORECASE)
SHARD = re.compile(r"-\d+-of-(\d+)(?:-[0-9a-f]{16})?$")  # the hub may add a checksum

Files = dict[str, list[Path]]  # by split


def find_tasks(root: Path) -> Mapping[str, Path | Files]:
    """Each task's folder or files, in natural order: task2 before task10. Folders of one name go by their paths."""
    subfolders = [path for path in _visible(root) if path.is_dir()]
    if _is_task(root):
        if any(map(_is_task, subfolders)):
            raise UserError(f"{root} holds both task folders and a task's own files. Move those into a subfolder.")
        return {root.name: root}
    if not any(map(_split_files, subfolders)) and (tasks := _tasks_by_split(subfolders)):
        return tasks
    deeper = (path for folder in subfolders for path in data_files(folder, deep=True))
    has_folders = any(_name_and_split(it)[1] or it.name in TASK_FILES or it.parent.name in SPLIT_NAMES for it in deeper)
    if not has_folders and (tasks := _flat_tasks(root)):
        return tasks
    folders = list(_task_folders(root))
    uses = Counter(folder.name for folder in folders)
    return {it.name if uses[it.name] == 1 else it.relative_to(root).as_posix(): it for it in folders}


def files_of(folder: Path, is_raw_text: bool = False) -> Files:
    """The files in a folder that is one task."""
    files = _split_files(folder)
    if "train" not in files and len(marked := _flat_tasks(folder, only_marked=True)) == 1:
        files = marked.popitem()[1] | files  # sst2_train.csv and sst2_test.csv
    if "train" not in files and (folder / BIG_BENCH_FILE).is_file():
        files["train"] = [folder / BIG_BENCH_FILE]
    if is_raw_text and files.keys() <= {"train"} and not _is_task(folder):  # dog_training.txt is just a document
        return by_split((path.name, path) for path in _visible(folder) if path.is_dir()) or {"train": [folder]}
    if not files:
        raise UserError(f"{folder} has no train file. A task needs train.csv, train.jsonl or the like.\n{IF_RAW_TEXT}")
    return files


def by_split(named: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    """The files, folders or parts of a dataset that are named as splits. A usual name hides the others."""
    usual: dict[str, list[Any]] = defaultdict(list)
    others: dict[str, list[Any]] = defaultdict(list)
    for name, item in named:
        if split := SPLIT_NAMES.get(name.lower()):
            (usual if name.lower() in USUAL_NAMES else others)[split].append(item)
    return {**others, **usual}


def whole_split(paths: list[Path], is_raw_text: bool = False) -> list[Path]:
    """One file that can be read, or all its shards. To ignore test.xlsx would evaluate on something else."""
    is_folder = is_raw_text and paths[0].is_dir()  # of documents, and even notes.txt is one
    found = data_files(paths[0], deep=True, other=ABOUT_DATA) if is_folder else paths
    if not (readable := [path for path in found if path.suffix.lower() in FORMATS]):
        raise UserError(f"{paths[0]} cannot be read. Save it as JSON Lines, JSON, CSV, TSV, TXT or Parquet.")
    if is_folder:
        return readable
    first, shards = readable[0], [SHARD.search(path.stem) for path in readable]
    if len(readable) > 1 and not (all(shards) and len({path.suffix for path in readable}) == 1):
        raise UserError(f"{first.parent} has both {first.name} and {readable[1].name}. Keep one of them.")
    if shards[0] and int(shards[0][1]) != len(readable):
        raise UserError(f"{first.parent} has {len(readable)} of the {int(shards[0][1])} parts of {first.name}.")
    return readable


def data_files(folder: Path, deep: bool = False, other: re.Pattern[str] = NOT_DATA) -> Iterator[Path]:
    """Whether or not they can be read."""
    for path in _visible(folder):
        if path.is_file() and path.suffix.lower() in FORMATS + OTHER_DATA and not other.fullmatch(path.name):
            yield path
        elif deep and path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):  # a link may lead back
            yield from data_files(path, deep, other)


def _task_folders(folder: Path) -> Iterator[Path]:
    subfolders = [] if _is_task(folder) else [path for path in _visible(folder) if path.is_dir()]
    if not subfolders:
        yield folder  # if it is no task, files_of says what it lacks
    for subfolder in subfolders:
        if subfolder.name.lower() in SPLIT_NAMES and not any(subfolder.glob("train.*")):
            raise UserError(f"{subfolder} may be a task or a split. Rename it, or name each task's files in YAML.")
        yield from _task_folders(subfolder)


def _tasks_by_split(subfolders: list[Path]) -> dict[str, Files]:
    tasks: dict[str, Files] = defaultdict(lambda: defaultdict(list))
    for split, (folder, *_) in by_split((path.name, path) for path in subfolders).items():
        for path in _task_files(folder):
            name, its_split = _name_and_split(path)
            tasks[name if its_split == split else _stem(path)][split].append(path)
    return {name: tasks[name] for name in sorted(tasks, key=_natural)}


def _flat_tasks(folder: Path, only_marked: bool = False) -> dict[str, Files]:
    """A file is a task's train file, unless its name marks it as another split. A name may end in `test` by chance."""
    parts = {path: _name_and_split(path) for path in _task_files(folder)}
    with_train = {name for name, split in parts.values() if split == "train"}
    names = with_train | set(map(_stem, parts))
    tasks: dict[str, Files] = defaultdict(lambda: defaultdict(list))
    for path, (name, split) in parts.items():
        before, *after = EVALUATION_WORD.split(_stem(path), maxsplit=1)
        is_further_split = after and before in names and not split  # as mnli_dev_mismatched, which is left unread
        if name and split and (with_train or name in names):
            tasks[name][split].append(path)
        elif not (only_marked or is_further_split):
            tasks[_stem(path)]["train"].append(path)
    return {name: tasks[name] for name in sorted(tasks, key=_natural)}


def _is_task(folder: Path) -> bool:
    has_split = any(_stem(path).partition(".")[0].lower() in USUAL_NAMES for path in data_files(folder))
    return has_split or any((folder / name).is_file() for name in TASK_FILES)


def _split_files(folder: Path) -> Files:
    return by_split((_stem(path).partition(".")[0], path) for path in data_files(folder))


def _task_files(folder: Path) -> list[Path]:
    return [path for path in data_files(folder) if path.suffix.lower() in FORMATS and path.name != LABELS_FILE]


def _name_and_split(path: Path) -> tuple[str, str | None]:
    """sst2_train.csv gives ("sst2", "train"), and train.csv gives ("", "train")."""
    for pattern in (f"(?P<name>){SPLIT}", f"(?P<name>.+?)[-_. ]{SPLIT}", f"{SPLIT}[-_. ](?P<name>.+)"):
        if match := re.fullmatch(pattern, _stem(path), re.IGNORECASE):
            return match["name"], SPLIT_NAMES[match["split"].lower()]
    return _stem(path), None


def _stem(path: Path) -> str:
    return SHARD.sub("", path.stem).strip()


def _visible(folder: Path) -> list[Path]:
    """Without hidden files, and without our own runs, which stream.path=. would find."""
    runs = folder / "outputs" if any(folder.glob("outputs/*/*/config.yaml")) else None
    paths = (path for path in folder.iterdir() if path != runs and not path.name.startswith((".", "~$", "__")))
    return sorted(paths, key=lambda path: _natural(path.name))


def _natural(name: str) -> tuple[list[int | str], str]:
    name = unicodedata.normalize("NFC", name)
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.casefold())], name
