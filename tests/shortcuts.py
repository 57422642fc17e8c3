"""The tests start thousands of commands, and these keep the results of slow steps that depend on their input alone."""

import copy
import io
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import hydra
import yaml

from cl_sweep.compose.composer import Composer
from cl_sweep.compose.files import ConfigFiles
from cl_sweep.compose.overrides import PARSER
from cl_sweep.model import tiny

START, MERGE, LOAD = Composer.__init__, ConfigFiles.merge, yaml.load
KNOWN = {}


def once(key, compute):
    if (key := repr(key)) not in KNOWN:
        KNOWN[key] = compute()
    return KNOWN[key]


def contents(files, *suffixes):
    paths = [(folder, path) for folder in files.folders for path in folder.rglob("*") if path.suffix in suffixes]
    return [(path.relative_to(folder), path.read_bytes()) for folder, path in paths]


def start_composer(composer, config_dirs=(), config_name=None, command=""):
    """Hydra takes a fifth of a second for each choice of groups."""
    START(composer, config_dirs, config_name, command)
    if not config_name:
        composer._merged = once([Path.cwd(), composer.files.folders, contents(composer.files, ".py", ".yaml")], dict)


def merge(files, groups):
    """Many plug-ins differ only in their code and their folder, of which Hydra knows nothing."""

    def compose(*arguments, **options):
        key = Path.cwd(), files.main, contents(files, ".yaml"), arguments
        return copy.deepcopy(once(key, lambda: hydra.compose(*arguments, **options)))

    with mock.patch("cl_sweep.compose.files.compose", compose if files.folders else hydra.compose):
        return MERGE(files, groups)


def load_yaml(stream, Loader):
    if not (isinstance(stream, io.TextIOBase) and Loader.__module__.startswith("omegaconf")):
        return LOAD(stream, Loader)
    text = stream.read()
    stream.seek(0)
    return copy.deepcopy(once(["yaml", text], lambda: LOAD(stream, Loader)))


@contextmanager
def shortcuts():
    patches = [
        (Composer, "__init__", start_composer),
        (ConfigFiles, "merge", merge),
        (yaml, "load", load_yaml),
        (PARSER, "parse_override", cache(PARSER.parse_override)),
        (tiny, "_weights", cache(tiny._weights)),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield
