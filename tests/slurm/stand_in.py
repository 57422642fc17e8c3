"""Appended to the frozen copy of train/execute.py, so that a job needs no torch. Files in $SWITCHES steer each run."""

import os
import time
from pathlib import Path

from cl_sweep.files import write_json
from cl_sweep.store.folder import FORMAT_VERSION
from cl_sweep.train import execute as entry


def execute(run, stop, live=True, in_job=False):
    switches, seed = Path(os.environ["SWITCHES"]), run.settings.seed
    with run.folder.locked():
        with run.folder.log_path.open("a") as log:
            log.write("started\n")
        if (switches / f"fail-{seed}").exists():
            run.folder.write_state("failed", "Broken on purpose.")
            return entry.Outcome("failed")
        run.folder.write_state("running", "step 1")
        while (switches / f"hold-{seed}").exists() and not stop:
            time.sleep(0.05)
        if stop:
            run.folder.write_state("interrupted", "at step 1")
            return entry.Outcome("interrupted", progressed=True)
        assert run.reference is None or run.reference.folder.is_finished
        write_json(run.folder.result_path, {"format_version": FORMAT_VERSION, "op": run.settings.train.lr, "bwt": 0})
        run.folder.tidy()
        return entry.Outcome("finished", progressed=True)


def execute_first_task(run, stop, live=True):
    return entry.Outcome("finished")
