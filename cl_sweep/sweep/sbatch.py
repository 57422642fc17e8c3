"""Job arrays on frozen code. All that we rely on in submitit is here, and a test pins it.

Of a job's options, `launcher.sbatch` goes before our own, and both go before the shell's SBATCH_ variables.
"""

import copy
import getpass
import io
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import submitit

from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.console import counted
from cl_sweep.errors import UserError
from cl_sweep.files import write_json
from cl_sweep.store.folder import FORMAT_VERSION, RunFolder, slug
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.freeze import FrozenCode

log = logging.getLogger(__name__)

Options = dict[str, Any]

# SLURM refuses two options that ask for the same thing, or adds them up. These match `name=value`.
RESOURCES = {
    "gpus": r"gpus(-per-\w+)?=|(gres|tres-per-task)=(.*,)?(gres[:/])?(gpu|shard|mps)\b",
    "memory": r"mem(-per-\w+)?=",
    "cpus": r"cpus-per-\w+=|tres-per-task=(.*,)?cpu[=:]",
    "requeue": r"(no-)?requeue=",
    "time": r"time(limit)?=",
}
RESERVED = {"array", "array-inx", "output", "error", "open-mode", "signal", "wait"}  # submitit's, or would block it
FINDING_THE_CLUSTER = ("SLURM_CONF", "SLURM_JWT")
SHORT_MINUTES = 15


def job_options(launcher: LauncherSettings) -> Options:
    ours = {
        "partition": launcher.partition,
        "account": launcher.account,
        "gpus-per-node": launcher.gpus or None,
        "cpus-per-task": launcher.cpus,
        "mem": f"{math.ceil(launcher.memory_gb * 1024)}M" if launcher.memory_gb else None,
        "time": launcher.minutes,
        "requeue": True,
    }
    theirs = {name.replace("_", "-"): value for name, value in launcher.sbatch.items()}
    displaced = _decided_by(_given(theirs))
    options = _given({name: ours[name] for name in ours if not _decided_by({name: ours[name]}) & displaced} | theirs)
    return {"ntasks": 1} | options if options.keys() & {"gpus-per-task", "tres-per-task"} else options


def _decided_by(options: Options) -> set[str]:
    """Each option decides itself, and some a resource too."""
    words = [f"{name}={value}" for name, value in options.items()]
    return {*options, *(resource for resource in RESOURCES for word in words if re.match(RESOURCES[resource], word))}


def _given(options: Options) -> Options:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _shell_variables(options: Options) -> dict[str, str]:
    """Those that apply. sbatch would let the others override the script."""
    taken = RESERVED | _decided_by(options)
    kept = {} if options.keys() & {"cluster", "clusters"} else {"SLURM_CLUSTERS": os.environ.get("SLURM_CLUSTERS")}
    for name, value in sorted(os.environ.items()):
        option = name.removeprefix("SBATCH_").lower().replace("_", "-")
        if name.startswith("SBATCH_") and _decided_by({option: value}) & taken:
            log.warning("The launcher.* settings go before your shell's %s.", name)
        elif name.startswith("SBATCH_"):
            log.info("From your shell: %s=%s", name, value)
            kept[name] = value
    return _given(kept)


class Sbatch:
    """Submits jobs with the code that `runs` need, as it is now. It can be handed to a job, which submits later."""

    def __init__(self, runs: Sequence[PlannedRun], config_dirs: Sequence[Path]) -> None:
        settings = runs[0].settings
        for sign in {"%", ":"} & {*str(settings.output_dir)}:  # a pattern to SLURM, and a separator in PYTHONPATH
            raise UserError(f"A job would misread the {sign} in output_dir={settings.output_dir}. Choose another.")
        self.launcher, self.folder = settings.launcher, settings.output_dir / ".slurm"
        self.code = FrozenCode(runs, config_dirs, self.folder / "code")
        self.options = {"job-name": f"cl_sweep-{slug(settings.study)}"} | job_options(self.launcher)
        self.variables = _shell_variables(self.options)
        named = self.options | self.variables
        keys = ("clusters", "cluster", "SBATCH_CLUSTERS", "SLURM_CLUSTERS")
        self.clusters = next((str(named[key]) for key in keys if named.get(key)), None)
        # Given several clusters, SLURM picks one for each array, and a job cannot wait for one elsewhere.
        self.can_wait = self.clusters != "all" and "," not in (self.clusters or "")

    def short(self) -> "Sbatch":
        """For a job that ends soon, which SLURM can fit in sooner."""
        short = copy.copy(self)
        unwanted = dict.fromkeys(("time-min", "hold", "begin", "dependency"))
        limit = {"time": min(self.launcher.minutes, SHORT_MINUTES), "signal": "USR2@10"}
        short.options = _given(self.options | unwanted | limit)
        return short

    def script(self, jobs: int) -> str:
        # submitit has no public way to show a script without submitting it.
        executor = self._executor(after=[])
        executor.parameters["map_count"] = jobs if jobs > 1 else None
        return executor._make_submission_file_text(executor._submitit_command_str, "")

    def submit(self, function: Callable, arguments: Sequence, after: Sequence[str] = ()) -> list[submitit.Job]:
        """A job for each argument. They start when the jobs in `after` have ended, however those end."""
        if after and not self.can_wait:
            raise UserError(
                f"The remaining jobs wait for others, which needs one cluster, not {self.clusters}.\n"
                "Name one with launcher.sbatch.clusters=NAME, or give the same command when the others have ended."
            )
        self.code.write()
        finding = {name: value for name, value in os.environ.items() if name.startswith(FINDING_THE_CLUSTER)}
        try:
            # Inside another job, its SLURM variables would leak into these. submitit echoes what it also raises.
            with submitit.helpers.clean_env(), redirect_stderr(io.StringIO()):
                os.environ.update(finding | self.variables)
                return self._executor(after).map_array(function, arguments)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(
                f"SLURM refused {counted(len(arguments), 'job')}: {' '.join(str(error).split()).rstrip('.')}.\n"
                "Check the launcher.* settings (dry_run=true shows the script); the same command then submits the rest."
            ) from error

    def record(self, folder: RunFolder, job: submitit.Job) -> None:
        """So that `status` finds the job."""
        note = {"format_version": FORMAT_VERSION, "id": job.job_id, "user": getpass.getuser()}
        note |= {"clusters": self.clusters, "log": str(job.paths.stdout), "runs_per_gpu": self.launcher.runs_per_gpu}
        write_json(folder.job_path, note)

    def _executor(self, after: Sequence[str]) -> submitit.SlurmExecutor:
        options = dict(self.options)
        if after:
            options["dependency"] = ",".join(filter(None, [options.get("dependency"), f"afterany:{':'.join(after)}"]))
        # -P keeps the working folder, which may be the live checkout, off the module path.
        module_path = shlex.quote(str(self.code.folder)) + '"${PYTHONPATH:+:$PYTHONPATH}"'
        executor = _Executor(self.folder, python=f"env PYTHONPATH={module_path} {shlex.quote(sys.executable)} -P")
        # Since SLURM 22.05, srun does not inherit the CPUs. After SBATCH_EXPORT=NONE, it would lose `setup`'s exports.
        cpus = [f"--{name}={value}" for name, value in options.items() if name.startswith("cpus-per-")]
        executor.update_parameters(
            signal_delay_s=self.launcher.warning_seconds,
            array_parallelism=self.launcher.parallel,
            setup=list(self.launcher.setup),
            stderr_to_stdout=True,
            time=self.launcher.minutes,
            wckey=None,  # sites that track wckeys refuse submitit's own
            srun_args=["--ntasks=1", "--export=ALL", *cpus],
            # In submitit's spelling, so that they replace its defaults.
            additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
        )
        return executor


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        """Lets a dry run show its script on a machine without SLURM."""
        return 1
