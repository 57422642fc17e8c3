"""cl_sweep from Python: `run`, `load_results` and `load_model`."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cl_sweep.errors import UserError
from cl_sweep.files import user_path

if TYPE_CHECKING:
    import pandas as pd

    from cl_sweep.train.trained import TrainedModel

Word = str | Path

CHILD = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from cl_sweep.cli.from_python import main
sys.exit(main(sys.argv[2], sys.argv[3:]))
"""


def run(*overrides: Word | Iterable[Word], config_dir: Word | None = None) -> "pd.DataFrame":
    """Does what `cl-sweep --multirun OVERRIDES...` does, waits for it, and returns a row for each of its runs.

    Finished runs are not made again. Bad input or a failed run raises UserError; the other runs are kept.
    """
    from cl_sweep.report.frame import results_frame
    from cl_sweep.store.folder import RunFolder

    arguments = ["--multirun", "launcher.wait=true", *_words(overrides)]
    if config_dir is not None:
        arguments += ["--config-dir", str(config_dir)]
    with tempfile.TemporaryDirectory() as folder:
        reply_path = Path(folder) / "reply.json"
        exit_code = _in_another_process([str(reply_path), *arguments])
        reply = json.loads(reply_path.read_bytes()) if reply_path.is_file() else {}
    if exit_code:
        raise UserError(reply.get("error") or f"The sweep ended with exit code {exit_code}. Its output says why.")
    return results_frame([RunFolder(Path(path)) for path in reply.get("folders", ())])


def load_results(*folders: Word | Iterable[Word]) -> "pd.DataFrame":
    """A row for each finished run at or below the folders (default: outputs). Any other run is named in a warning."""
    from cl_sweep.report.exports import find_stored
    from cl_sweep.report.frame import results_frame
    from cl_sweep.store.folder import RunFolder

    roots = [user_path(folder).resolve() for folder in _words(folders or ["outputs"])]
    found: dict[Path, RunFolder] = {}
    for root in roots:
        runs = find_stored(root)
        if not runs:
            raise UserError(f"There are no runs in {root}. Name the folder that holds them.")
        found |= {run.path.resolve(): run for run in runs}
    return results_frame(list(found.values()))


def load_model(folder: Word, task: str | None = None, device: str = "auto") -> "TrainedModel":
    """The model of a finished run, of any method. `task` chooses among the adapters of one that has several."""
    from cl_sweep.store.folder import RunFolder
    from cl_sweep.train.trained import TrainedModel

    return TrainedModel(RunFolder(user_path(folder)), task, device)


def _words(given: Iterable[Word | Iterable[Word]]) -> list[str]:
    """A list stands for its items."""
    return [str(word) for item in given for word in ([item] if isinstance(item, str | Path) else item)]


def _in_another_process(arguments: Sequence[str]) -> int:
    """A notebook keeps the modules that it has imported, so here an edited plug-in would run as it was before.

    Another process also has signal handlers, Hydra's state and the GPU's memory to itself, whichever thread calls.
    """
    command = [sys.executable, "-u", "-c", CHILD, json.dumps(list(map(str, sys.path))), *arguments]
    # Jupyter sets FORCE_COLOR, at which the child would take its pipe for a terminal and draw progress bars.
    environment = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=environment | {"PYTHONIOENCODING": "utf-8"},
    ) as process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
        except BaseException:  # above all an interrupt, at which the run saves a checkpoint
            process.terminate()
            print(process.stdout.read(), end="", flush=True)
            process.wait()
            raise
    return process.returncode
