"""`doctor`: tries, in minutes, all that could fail a sweep overnight."""

import logging
import os
from dataclasses import replace

from cl_sweep.cli.settings import config_dirs, grid_of, parse, settings_parser
from cl_sweep.console import counted
from cl_sweep.sweep.doctor import examine, examine_a_node
from cl_sweep.sweep.launch import goes_to_slurm
from cl_sweep.sweep.plan import plan_runs
from cl_sweep.sweep.sbatch import Sbatch
from cl_sweep.sweep.status import statuses

log = logging.getLogger(__name__)

DESCRIPTION = """\
Takes a sweep's settings, and tries what could fail it: the output folder and its locks, W&B, the data and the model,
the driver and torch's build, the fast path against transformers, the memory, a step's time, and requeueing.

If the sweep would go to SLURM, it waits for a short job on a compute node. launcher=local tries this machine.
It downloads nothing, so run `stage` first. The exit code is 1 if anything fails.
"""


def main(arguments: list[str]) -> int:
    parser = settings_parser("doctor", DESCRIPTION)
    parser.add_argument("--if-needed", action="store_true", help="do nothing if every run is finished or under way")
    options = parse(parser, arguments)
    grid = replace(grid_of(options), is_sweep=True)
    on_slurm, runs = goes_to_slurm(grid), plan_runs(grid.points, download=False)
    settings, where = runs[0].settings, "a compute node" if on_slurm else "this machine"
    if options.if_needed and not any(status.needs_start for status in statuses([run.folder for run in runs])):
        return 0
    if settings.dry_run:
        log.info("Dry run: doctor would try %s.", where)
        return 0
    log.info("Trying %s for %s.", where, counted(len(runs), "run"))
    if settings.launcher.devices and not on_slurm:
        os.environ["CUDA_VISIBLE_DEVICES"] = settings.launcher.devices[0]
    findings = examine_a_node(runs, Sbatch(runs, config_dirs(options))) if on_slurm else examine(runs)
    failures = 0
    for finding in findings:
        log.info("%s", finding)
        failures += finding.failed
    log.info("%s", f"{counted(failures, 'thing')} to fix before the sweep." if failures else "Nothing failed.")
    return int(failures > 0)
