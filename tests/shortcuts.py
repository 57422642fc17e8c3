"""The tests start thousands of commands, and these keep the results of slow steps that depend on their input alone."""

import pickle
from contextlib import contextmanager
from functools import cache, partialmethod
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.config_store import ConfigStore

from cl_sweep.compose.composer import Composer
from cl_sweep.compose.files import ConfigFiles
from cl_sweep.compose.overrides import PARSER
from cl_sweep.files import write_atomically
from cl_sweep.model import tiny
from cl_sweep.store.identity import digest

START, MERGE = Composer.__init__, ConfigFiles.merge
MERGED, OUTLINES = {}, {}


def contents(files, *suffixes):
    paths = [(folder, path) for folder in files.folders for path in folder.rglob("*") if path.suffix in suffixes]
    return [(path.relative_to(folder), path.read_bytes()) for folder, path in paths]


def start_composer(composer, config_dirs=(), config_name=None, command=""):
    """Hydra takes a fifth of a second for each choice of groups."""
    START(composer, config_dirs, config_name, command)
    if not config_name:
        key = Path.cwd(), composer.files.folders, contents(composer.files, ".py", ".yaml")
        composer._merged = MERGED.setdefault(repr(key), {})


def merge(files, groups, folder):
    """Many plug-ins differ only in their code and their folder, of which Hydra knows nothing."""

    def compose(*arguments, **options):
        path = folder / digest(repr([Path.cwd(), files.main, contents(files, ".yaml"), arguments]))
        if not path.exists():
            write_atomically(path, pickle.dumps(hydra.compose(*arguments, **options)))
        return pickle.loads(path.read_bytes())

    with mock.patch("cl_sweep.compose.files.compose", compose):
        return MERGE(files, groups)


def load_outline(folder):
    from cl_sweep.model import loading

    if (config := (folder / "config.json").read_bytes()) not in OUTLINES:
        OUTLINES[config] = loading.load_outline(folder)
    return OUTLINES[config]


@contextmanager
def shortcuts(folder):
    """The tests' processes share the folder."""
    with (
        mock.patch.object(Composer, "__init__", start_composer),
        mock.patch.object(ConfigFiles, "merge", partialmethod(merge, folder=folder)),
        mock.patch.object(ConfigStore, "__deepcopy__", lambda store, memo: store, create=True),  # only read meanwhile
        mock.patch("cl_sweep.model.build.load_outline", load_outline),
        mock.patch.object(tiny, "_weights", cache(tiny._weights)),
        mock.patch.object(PARSER, "parse_override", cache(PARSER.parse_override)),
    ):
        yield
