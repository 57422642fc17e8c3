"""Job arrays on frozen code, through submitit. All that we rely on in submitit is here, and a test pins it."""

import copy
import io
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from submitit import Job, SlurmExecutor
from submitit.core.utils import FailedJobError
from submitit.helpers import clean_env

from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.console import counted
from cl_sweep.errors import UserError
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep import cluster, sbatch
from cl_sweep.sweep.freeze import FrozenCode

log = logging.getLogger(__name__)

T = TypeVar("T")
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


class Arrays:
    def __init__(
        self, runs: Sequence[PlannedRun], config_dirs: Sequence[Path], launcher: LauncherSettings, job_name: str
    ) -> None:
        output_dir = runs[0].settings.output_dir
        if "%" in str(output_dir):
            raise UserError(f"SLURM reads the % in output_dir={output_dir} as a pattern. Choose another.")
        self.launcher, self.folder = launcher, output_dir / ".slurm"
        self.code = FrozenCode(runs, config_dirs, self.folder / "code")
        self.options = sbatch.job_options(launcher, job_name)
        self.clusters = sbatch.clusters(self.options)
        self.variables, set_aside = sbatch.shell_variables(self.options)
        if self.variables:
            log.info("From your shell: %s", " ".join(f"{name}={value}" for name, value in self.variables.items()))
        if set_aside:
            log.warning("The launcher.* settings go before your shell's %s.", ", ".join(set_aside))

    @property
    def can_chain(self) -> bool:
        """Given several clusters, SLURM picks one for each array, and a job cannot wait for one elsewhere."""
        return self.clusters != "all" and "," not in (self.clusters or "")

    def shortened(self, minutes: int) -> "Arrays":
        """For a job that ends soon, which SLURM can fit in sooner."""
        short = copy.copy(self)
        short.launcher = replace(self.launcher, minutes=min(self.launcher.minutes, minutes), warning_seconds=10)
        short.options = {name: value for name, value in self.options.items() if name != "time-min"}
        short.options["time"] = short.launcher.minutes
        return short

    def limit(self) -> int:
        if self.launcher.array_limit:
            return self.launcher.array_limit
        return cluster.array_limit(self.clusters) if cluster.answers() else cluster.DEFAULT_ARRAY_LIMIT

    def script(self, size: int) -> str:
        # submitit has no public way to show a script without submitting it.
        executor = self._executor(after=[])
        if size > 1:
            executor.parameters["map_count"] = size
        return executor._make_submission_file_text(executor._submitit_command_str, "")

    def try_script(self) -> None:
        """Raises what SLURM has against such a job."""
        with self._environment():
            done = subprocess.run(
                ["sbatch", "--test-only"], input=self.script(1), capture_output=True, text=True, timeout=60
            )
        if done.returncode:
            raise UserError(f"{_in_a_line(done.stderr)}. Check the launcher.* settings.")

    def submit(self, function: Callable[[T], None], arguments: Sequence[T], after: Sequence[str]) -> list[Job[None]]:
        self.code.write()
        try:
            with self._environment(), redirect_stderr(io.StringIO()):  # submitit echoes what it also raises
                return self._executor(after).map_array(function, arguments)
        except FailedJobError as error:
            raise UserError(
                f"SLURM refused {counted(len(arguments), 'job')}: {_in_a_line(str(error))}.\n"
                "Check the launcher.* settings (dry_run=true shows the script); the same command then submits the rest."
            ) from error

    @contextmanager
    def _environment(self) -> Iterator[None]:
        """Inside another job, its SLURM variables would leak into these. Those that find the cluster must stay."""
        finding = {name: value for name, value in os.environ.items() if name.startswith(CLUSTER_VARIABLES)}
        if finding.get("SLURM_CLUSTERS") != self.clusters:
            finding.pop("SLURM_CLUSTERS", None)  # sbatch would let it override the script
        with clean_env():
            os.environ.update(finding | self.variables)
            yield

    def _executor(self, after: Sequence[str]) -> SlurmExecutor:
        options: dict[str, Any] = dict(self.options)
        if after:
            options["dependency"] = ",".join(filter(None, [options.get("dependency"), f"afterany:{':'.join(after)}"]))
        # -P keeps the working folder, which may be the live checkout, off the module path.
        module_path = shlex.quote(str(self.code.folder)) + '"${PYTHONPATH:+:$PYTHONPATH}"'
        python = f"env PYTHONPATH={module_path} {shlex.quote(sys.executable)} -P"
        executor = _Executor(self.folder, python=python)
        executor.update_parameters(
            time=self.launcher.minutes,
            signal_delay_s=self.launcher.warning_seconds,
            array_parallelism=self.launcher.parallel,
            setup=list(self.launcher.setup),
            stderr_to_stdout=True,
            wckey=None,  # sites that track wckeys refuse submitit's own
            srun_args=sbatch.srun_arguments(self.options),
            # In submitit's spelling, so that they replace its defaults.
            additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
        )
        return executor


class _Executor(SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        """Lets a dry run show its script on a machine without SLURM."""
        return 1


def array_id(job_id: str) -> str:
    return job_id.partition("_")[0]


def _in_a_line(message: str) -> str:
    return " ".join(message.replace("sbatch: error:", "").split()).rstrip(".")
