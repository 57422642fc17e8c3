"""Hydra's own settings, as ours. One that cannot be honoured is refused with the key to use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cl_sweep.compose.overrides import Choice
from cl_sweep.errors import UserError

SUBMITIT = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
LAUNCHER_KINDS = {
    "hydra._internal.core_plugins.basic_launcher.BasicLauncher": "local",
    f"{SUBMITIT}.LocalLauncher": "local",
    f"{SUBMITIT}.SlurmLauncher": "slurm",
}
SBATCH_KEYS = (
    "qos",
    "comment",
    "constraint",
    "exclude",
    "gres",
    "cpus_per_gpu",
    "gpus_per_task",
    "mem_per_gpu",
    "mem_per_cpu",
)
LAUNCHER_KEYS = {
    "timeout_min": "launcher.minutes",
    "cpus_per_task": "launcher.cpus",
    "gpus_per_node": "launcher.gpus",
    "mem_gb": "launcher.memory_gb",
    "partition": "launcher.partition",
    "account": "launcher.account",
    "array_parallelism": "launcher.parallel",
    "signal_delay_s": "launcher.warning_seconds",
    "setup": "launcher.setup",
    "max_num_timeout": "launcher.max_requeues",
    "name": "launcher.sbatch.job-name",
    **{key: f"launcher.sbatch.{key.replace('_', '-')}" for key in SBATCH_KEYS},
}
FOLDERS = {True: "hydra.sweep.dir", False: "hydra.run.dir"}  # by whether there is a sweep
MORE_OPTIONS = "hydra.launcher.additional_parameters"

# Values that ask for what happens anyway, or that are read elsewhere.
ACCEPTED: dict[str, tuple[Any, ...]] = {
    "hydra.mode": ("RUN", "MULTIRUN", None),
    "hydra.job.chdir": (False, None),
    "hydra.output_subdir": (None,),
    "hydra.verbose": (False,),
    "hydra.launcher.nodes": (1,),
    "hydra.launcher.tasks_per_node": (1,),
    "hydra.launcher.stderr_to_stdout": (True, False),
    "hydra.launcher.submitit_folder": ("${hydra.sweep.dir}/.submitit/%j",),
}
ONE_PROCESS = "A run is one process on one node. launcher.parallel sets how many run at once"
LOGGING = "Each run logs all that it does to run.log in its folder, below output_dir"
# The first that begins a key applies.
INSTEAD = {
    "hydra.mode": "It should be RUN or MULTIRUN",
    "hydra.launcher.nodes": ONE_PROCESS,
    "hydra.launcher.tasks_per_node": ONE_PROCESS,
    "hydra.launcher.submitit_folder": "Jobs log to <output_dir>/.slurm. Set output_dir",
    "hydra.launcher.n_jobs": "Use launcher.workers",
    "hydra.launcher._target_": "Use submitit_slurm, or launcher=local with launcher.workers or launcher.devices",
    "hydra.launcher.": "Use a key of launcher.*, or launcher.sbatch.NAME for any option of sbatch",
    "hydra.sweeper.max_batch_size": "Use launcher.parallel or launcher.array_limit",
    "hydra.sweeper": "A sweep is a grid. Type KEY=A,B with --multirun, or put hydra.sweeper.params in a file",
    "hydra.sweep.subdir": "A run's folder is named by its hash, so that it resumes. Use study=NAME for a subfolder",
    "hydra.output_subdir": "A run's config is config.yaml in its folder, below output_dir",
    "hydra.job.chdir": "Runs stay in the working folder, and write below output_dir",
    "hydra.job.env_": "Export the variable in your shell, or in launcher.setup",
    "hydra.job_logging": LOGGING,
    "hydra.hydra_logging": LOGGING,
    "hydra.verbose": LOGGING,
    "hydra.searchpath": "Use --config-dir, once for each folder",
    "hydra.callbacks": "Use a hook of your method, or cl_sweep.run from Python",
    "hydra.": "Use output_dir and study for where runs go, and launcher.* for how they start",
}


def stock_launchers() -> dict[str, dict[str, Any]]:
    """In place of hydra-submitit-launcher's options. Until it is set, each key names ours."""
    return {
        "submitit_slurm": {"_target_": f"{SUBMITIT}.SlurmLauncher", **LAUNCHER_KEYS, "additional_parameters": {}},
        "submitit_local": {"_target_": f"{SUBMITIT}.LocalLauncher", **LAUNCHER_KEYS},
    }


def refusal(key: str) -> UserError:
    instead = next(way for start, way in INSTEAD.items() if f"{key}.".startswith(start))
    return UserError(f"{key.removesuffix('._target_')} cannot be honoured as it is set. {instead}.")


def translated(choices: Sequence[Choice], is_sweep: bool) -> list[Choice]:
    """Each `hydra.` choice gives way to what it means here."""
    flat = [leaf for choice in choices for leaf in _leaves(choice)]
    if any(choice.key == FOLDERS[is_sweep] for choice in flat):
        flat = [choice for choice in flat if choice.key != FOLDERS[not is_sweep]]
    return [ours for choice in flat if (ours := _as_ours(choice) if is_hydras(choice.key) else choice)]


def is_hydras(key: str) -> bool:
    return key.partition(".")[0] == "hydra"


def _leaves(choice: Choice) -> Iterator[Choice]:
    if is_hydras(choice.key) and isinstance(choice.value, dict):
        for name, value in choice.value.items():
            yield from _leaves(Choice(choice.prefix, f"{choice.key}.{name}", str(value), value))
    else:
        yield choice


def _as_ours(choice: Choice) -> Choice | None:
    key, value = choice.key, choice.value
    name = key.removeprefix("hydra.launcher.")
    if ours := LAUNCHER_KEYS.get(name):
        if value == ours:  # not set: see stock_launchers
            return None
        return Choice("", ours, choice.text, [] if (name, value) == ("setup", None) else value)
    if value in ACCEPTED.get(key, ()) or (name != key and value is None):
        return None
    if key in FOLDERS.values():
        return replace(choice, key="output_dir")
    if name == "_target_" and value in LAUNCHER_KINDS:
        return Choice.of("launcher.kind", LAUNCHER_KINDS[value])
    if key == "hydra.job.name":
        return replace(choice, key="launcher.sbatch.job-name")
    if key.startswith(f"{MORE_OPTIONS}."):
        return replace(choice, key=key.replace(MORE_OPTIONS, "launcher.sbatch"))
    raise refusal(key)
