"""The tests start thousands of commands, and these keep the results of slow steps that depend on their input alone."""

import copy
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import hydra

from cl_sweep.compose.composer import Composer
from cl_sweep.compose.files import ConfigFiles
from cl_sweep.compose.overrides import PARSER

START, MERGE = Composer.__init__, ConfigFiles.merge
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


@contextmanager
def shortcuts():
    with (
        mock.patch.object(Composer, "__init__", start_composer),
        mock.patch.object(ConfigFiles, "merge", merge),
        mock.patch.object(PARSER, "parse_override", cache(PARSER.parse_override)),
    ):
        yield
