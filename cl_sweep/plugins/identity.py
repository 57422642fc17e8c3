"""What a run's identity holds of code: plug-ins with their data, edited built-in methods, and versions.

`python -m cl_sweep.plugins.identity` records the checksums of the built-in methods and schedules. One that differs
from its record has been edited in a clone, and its runs are new ones.
"""

import hashlib
import inspect
import json
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cl_sweep.config.fields import Part
from cl_sweep.config.run import RunSettings
from cl_sweep.files import read_note
from cl_sweep.methods import Method
from cl_sweep.metrics.registry import is_own
from cl_sweep.model.files import file_digest
from cl_sweep.plugins.data_files import data_files
from cl_sweep.plugins.sources import code_checksum, imports_of, is_built_in, locate, own_files
from cl_sweep.provenance import PACKAGE
from cl_sweep.store.identity import HASH_LENGTH

RECORD = Path(__file__).with_name("built_in.toml")
RECORDED = tomllib.loads(RECORD.read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Plugin:
    checksum: str  # in the identity
    code: str  # the same for all that differ in comments only
    copies: dict[Path, bytes]  # for the study, by their place in it
    data_beside: dict[Path, Path]  # the data files that it finds from its own place, by their path below sys.path


@dataclass(frozen=True)
class Code:
    method: dict[str, Any]  # joins the method's settings in the identity
    metrics: dict[str, str]
    plugins: list[Plugin]


def code_of(settings: RunSettings) -> Code:
    parts = list(_parts([settings.method.algorithm, settings.schedule.algorithm]))
    targets = dict.fromkeys(part["_target_"] for part in parts)
    classes = {Method, *(base for target in targets for base in getattr(locate(target), "__mro__", ()))}
    plugins = {target: _plugin(target, parts, settings) for target in targets if not target.startswith("cl_sweep.")}
    imported = [name for target in plugins for path in own_files(target).values() for name in imports_of(path, "")]
    versioned = [cls for cls in classes if is_built_in(cls) or issubclass(cls, Method)]
    method = {
        "plugins": {target: plugin.checksum for target, plugin in plugins.items()},
        "versions": {cls.__name__: vars(cls)["version"] for cls in versioned if vars(cls).get("version", 1) != 1},
        "edited": _edited_modules([*(cls.__module__ for cls in classes), *imported]),
    }
    tasks = settings.stream.tasks
    names = {tasks[task].metric for task in (*settings.tasks, *settings.held_out) if task in tasks}
    metrics = {name: _plugin(name, [], settings) for name in sorted(filter(None, names)) if is_own(name)}
    return Code(
        {key: value for key, value in method.items() if value},
        {name: metric.checksum for name, metric in metrics.items()},
        [*plugins.values(), *metrics.values()],
    )


def _parts(value: Any) -> Iterator[Part]:
    if isinstance(value, dict) and "_target_" in value:
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(item)


def plugin_files(target: str) -> dict[Path, Path]:
    """Of an installed package, only the module that defines the target counts."""
    files, located = dict(sorted(own_files(target).items())), locate(target)
    source = Path(inspect.getfile(located))
    if source not in files.values() and not is_built_in(located):
        files[Path(*located.__module__.split(".")).with_suffix(source.suffix)] = source
    return files


def _plugin(target: str, parts: list[Part], settings: RunSettings) -> Plugin:
    files, uses = plugin_files(target), [part for part in parts if part["_target_"] == target]
    code, contents = code_checksum(files.values()), {place: path.read_bytes() for place, path in files.items()}
    folder = Path("plugins", code[:HASH_LENGTH])
    # Runs are named by these bytes. The study's first checksum of this code stands, whatever its comments now.
    checksum = read_note(settings.study_dir / folder / "checksum.json").get("checksum") or _sha256(contents.values())
    contents[Path("checksum.json")] = json.dumps({"checksum": checksum}).encode()

    data = {place: data_files(path, uses) for place, path in files.items()}
    named = {(path.name, file_digest(path, settings.data.cache)) for paths in data.values() for path in paths}
    if of_data := [content for _, content in sorted(named)]:
        checksum, code = (_sha256(map(str.encode, [own, *of_data])) for own in (checksum, code))
    beside = {
        place.parent / path.relative_to(files[place].parent): path
        for place, paths in data.items()
        for path in paths
        if path.is_relative_to(files[place].parent)
    }
    return Plugin(checksum, code, {folder / place: content for place, content in contents.items()}, beside)


def _sha256(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def _edited_modules(waiting: list[str]) -> dict[str, str]:
    """Among these names and the built-in modules that they import."""
    modules, used = _built_in_modules(), {}
    while waiting:
        name = waiting.pop()
        name = name if name in modules else name.rpartition(".")[0]
        if name in modules and name not in used:
            used[name], imports = modules[name]
            waiting += imports if name != "cl_sweep.replay" else ()  # it imports every schedule
    return {name: checksum for name, checksum in used.items() if checksum != RECORDED.get(name)}


@cache
def _built_in_modules() -> dict[str, tuple[str, list[str]]]:
    """Each one's checksum and imports. They are read once, as they are imported once."""
    modules = {}
    for path in sorted(path for folder in ("methods", "replay") for path in (PACKAGE / folder).rglob("[!.]*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        imports = list(imports_of(path, package=".".join(parts[:-1])))
        modules[".".join(parts).removesuffix(".__init__")] = code_checksum([path])[:HASH_LENGTH], imports
    return modules


def record() -> str:
    lines = [f'"{name}" = "{checksum}"\n' for name, (checksum, _) in _built_in_modules().items()]
    return "# Written by `make checksums`.\n" + "".join(lines)


if __name__ == "__main__":
    RECORD.write_text(record(), encoding="utf-8")
