"""What a run's identity holds of code: plug-ins with their data, edited built-in methods, and versions."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_sweep.config.run import RunSettings
from cl_sweep.files import read_note
from cl_sweep.methods import Method
from cl_sweep.metrics.registry import is_own
from cl_sweep.model.fingerprint import file_digest
from cl_sweep.replay.released import IMPLEMENTED_BY
from cl_sweep.store.identity import HASH_LENGTH
from cl_sweep.train.code_checksums import code_checksum, edited_modules
from cl_sweep.train.plugin_data import data_files
from cl_sweep.train.plugins import imports_of, is_built_in, locate, own_files, parts_of, plugin_parts

FIRST_CHECKSUM = "checksum.json"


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
    parts = parts_of(settings.method)
    classes = {Method, *(base for part in parts for base in _bases(locate(part["_target_"])))}
    classes |= {IMPLEMENTED_BY[cls] for cls in classes if cls in IMPLEMENTED_BY}
    built_in = {cls for cls in classes if is_built_in(cls)}
    # Only there is `version` our word. A released plug-in may have used it for something else.
    algorithm = settings.method.algorithm
    versioned = built_in | set(_bases(locate(algorithm["_target_"])) if algorithm else ())

    plugins = {part["_target_"]: _plugin(part, settings) for part in plugin_parts(settings.method)}
    sources = [path for target in plugins for path in own_files(target).values()]
    used = [*(cls.__module__ for cls in built_in), *(name for path in sources for name in imports_of(path, ""))]
    method = {
        "plugins": {target: plugin.checksum for target, plugin in plugins.items()},
        "versions": {cls.__name__: vars(cls)["version"] for cls in versioned if vars(cls).get("version", 1) != 1},
        "edited": edited_modules(used),
    }
    tasks = settings.stream.tasks
    names = {tasks[task].metric for task in (*settings.tasks, *settings.held_out) if task in tasks}
    metrics = {name: _plugin({"_target_": name}, settings) for name in filter(None, names) if is_own(name)}
    return Code(
        {key: value for key, value in method.items() if value},
        {name: metrics[name].checksum for name in sorted(metrics)},
        [*plugins.values(), *metrics.values()],
    )


def _bases(target: Any) -> tuple[type, ...]:
    return getattr(target, "__mro__", ())


def _plugin(part: dict[str, Any], settings: RunSettings) -> Plugin:
    """Of an installed package, only the module that defines the target counts."""
    files, located = dict(sorted(own_files(part["_target_"]).items())), locate(part["_target_"])
    source = Path(inspect.getfile(located))
    if source not in files.values() and not is_built_in(located):
        files[Path(*located.__module__.split(".")).with_suffix(source.suffix)] = source
    code, contents = code_checksum(files.values()), {place: path.read_bytes() for place, path in files.items()}
    folder = Path("plugins", code[:HASH_LENGTH])
    # Stored runs are named by these bytes. The study's first checksum of this code stands, whatever its comments now.
    checksum = read_note(settings.study_dir / folder / FIRST_CHECKSUM).get("checksum") or _sha256(contents.values())
    contents[Path(FIRST_CHECKSUM)] = json.dumps({"checksum": checksum}).encode()

    data = {place: data_files(path, part) for place, path in files.items()}
    of_data = sorted({file_digest(path, settings.data.cache) for paths in data.values() for path in paths})
    if of_data:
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
