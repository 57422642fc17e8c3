"""A copy of the code for queued jobs, so that editing the checkout or a plug-in cannot change them."""

import hashlib
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from cl_sweep.compose.files import CONF
from cl_sweep.files import write_atomically
from cl_sweep.plugins.identity import code_of
from cl_sweep.plugins.sources import own_files
from cl_sweep.provenance import PACKAGE, source_files
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun


class FrozenCode:
    def __init__(self, runs: Sequence[PlannedRun], config_dirs: Sequence[Path], root: Path) -> None:
        paths = {path.relative_to(PACKAGE.parent): path for path in source_files()}
        paths |= {path.relative_to(CONF.parent): path for path in CONF.rglob("*.yaml")}  # `tune` composes in a job
        targets = {target for run in runs for target in run.plugin_targets}
        for target in targets:
            paths |= own_files(target)
        for run in {repr(run.plugin_code): run for run in runs}.values():
            paths |= {place: path for it in code_of(run.settings).plugins for place, path in it.data_beside.items()}
        if targets:
            paths = _modules_beside(targets, config_dirs) | paths
        self.files = {name: path.read_bytes() for name, path in paths.items()}
        self.folder = root / digest({str(name): hashlib.sha256(data).hexdigest() for name, data in self.files.items()})

    def write(self) -> None:
        for name, content in self.files.items():
            if not (self.folder / name).is_file():
                write_atomically(self.folder / name, content)


def _modules_beside(targets: set[str], config_dirs: Sequence[Path]) -> dict[Path, Path]:
    """A plug-in may import them by a name that it computes."""
    paths: dict[Path, Path] = {}
    for folder in config_dirs:
        packages = {target.partition(".")[0] for target in targets}
        packages |= {path.parent.name for path in folder.glob("*/__init__.py")}
        for path in (*folder.glob("*.py"), *(path for name in packages for path in (folder / name).rglob("*.py"))):
            # A job looks in the copy first, so a script such as statistics.py would hide a library there.
            place = path.relative_to(folder)
            found = PathFinder.find_spec(place.parts[0].removesuffix(".py"))
            if not (found and found.origin) or Path(found.origin).resolve().is_relative_to(folder.resolve()):
                paths.setdefault(place, path)
    return paths
