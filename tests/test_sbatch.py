"""A job's options and environment, without a cluster."""

import json
import os

import pytest
from helpers import plan, settings_of, write

from cl_sweep.console import log_to_console
from cl_sweep.errors import UserError
from cl_sweep.sweep import sbatch
from cl_sweep.sweep.slurm import Submitter
from cl_sweep.sweep.status import statuses

# It knows one job, on the cluster "far", in the partition "gpu".
SQUEUE = """#!/bin/sh
[ "$SLURM_CLUSTERS" = far ] && [ -z "$SQUEUE_PARTITION" ] && printf 'CLUSTER: far\\n7|PENDING|N/A|0|Priority\\n'
exit 0
"""


def options_of(*settings):
    return sbatch.job_options(settings_of(*settings).launcher, "name")


def submit(runs):
    Submitter(runs, []).submit(runs)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    for command in ("srun", "scontrol"):
        write(tmp_path / "bin" / command, "#!/bin/sh\nexit 1").chmod(0o755)
    write(tmp_path / "bin" / "squeue", SQUEUE).chmod(0o755)
    keeping = f'#!/bin/sh\ncp "$1" {tmp_path}/script; env > {tmp_path}/env; echo "Submitted batch job 7 on cluster far"'
    write(tmp_path / "bin" / "sbatch", keeping).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("option", "displaced"),
    [
        ("gres=gpu:h100:2", "gpus-per-node"),
        ("gpus=1", "gpus-per-node"),
        ("gpus-per-task=1", "gpus-per-node"),
        ("gres=scratch:10G", None),
        ("mem-per-cpu=4G", "mem"),
        ("mem_per_gpu=40G", "mem"),
        ("cpus-per-gpu=8", "cpus-per-task"),
        ("no-requeue=true", "requeue"),
        ("tres-per-task=cpu=8", "cpus-per-task"),
        ("mem=false", "mem"),
    ],
)
def test_a_users_option_displaces_ours(option, displaced):
    assert options_of().keys() - options_of(f"launcher.sbatch.{option}").keys() == {displaced} - {None}


def test_a_gpu_type():
    assert options_of("launcher.gpus=h100:1")["gpus-per-node"] == "h100:1"
    assert options_of("launcher.sbatch.gpus_per_node=a100:2")["gpus-per-node"] == "a100:2"


def test_the_shells_variables_apply_where_the_settings_say_nothing(monkeypatch):
    for name, value in {"ACCOUNT": "lab", "PARTITION": "a", "TIMELIMIT": "5", "GRES": "gpu:8", "WAIT": "1"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    kept, set_aside = sbatch.shell_variables(options_of("launcher.partition=b"))
    assert kept == {"SBATCH_ACCOUNT": "lab"}
    assert set_aside == ["SBATCH_GRES", "SBATCH_PARTITION", "SBATCH_TIMELIMIT", "SBATCH_WAIT"]


@pytest.mark.parametrize("seeds", ["1", "1,2,3"])
def test_a_dry_run_shows_the_script_that_submitit_submits(study, stand_ins, tmp_path, seeds):
    """This pins the private parts of submitit that `Arrays.script` uses."""
    runs = plan(f"output_dir={study.output_dir}", f"seed={seeds}", "launcher.setup=[date]")
    shown = Submitter(runs, []).script(runs)
    submit(runs)
    assert (tmp_path / "script").read_text() == shown


def test_the_settings_cluster_goes_before_the_shells(study, stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "near")
    monkeypatch.setenv("SBATCH_CLUSTERS", "near")
    submit(plan(f"output_dir={study.output_dir}", "launcher.sbatch.clusters=far"))
    assert "CLUSTERS" not in (tmp_path / "env").read_text() and "--clusters=far" in (tmp_path / "script").read_text()


def test_a_first_task_is_cancelled_if_its_runs_are_refused(study, stand_ins, tmp_path):
    once = f'#!/bin/sh\nmkdir {tmp_path}/one || exit 1\necho "Submitted batch job 7"'
    write(tmp_path / "bin" / "sbatch", once)
    write(tmp_path / "bin" / "scancel", f'#!/bin/sh\necho "$@" > {tmp_path}/cancelled').chmod(0o755)
    with pytest.raises(UserError, match="SLURM refused 2 jobs"):
        submit(plan(f"output_dir={study.output_dir}", "method=none,gate"))
    assert (tmp_path / "cancelled").read_text() == "7\n"


@pytest.mark.parametrize("variable", [None, "SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_a_job_on_another_cluster_stays_in_view(study, stand_ins, tmp_path, monkeypatch, variable):
    runs = plan(f"output_dir={study.output_dir}", *([] if variable else ["launcher.sbatch.clusters=far"]))
    with monkeypatch.context() as shell:
        shell.setenv(variable or "UNUSED", "far")
        shell.setenv("SLURM_CPUS_PER_TASK", "64")  # of the job that we are submitting from
        submit(runs)
    environment = (tmp_path / "env").read_text()
    assert f"{variable or 'UNUSED'}=far" in environment and "SLURM_CPUS_PER_TASK" not in environment
    assert json.loads(runs[0].folder.job_path.read_text())["clusters"] == "far"
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    [status] = statuses([runs[0].folder])
    assert (status.state, status.detail) == ("queued", "job 7, pending (Priority)")


def test_a_job_takes_several_runs_and_several_first_tasks(study, stand_ins, capsys):
    log_to_console()
    runs = plan(f"output_dir={study.output_dir}", "seed=1,2,3", "method=none,gate", "launcher.runs_per_gpu=5")
    submit(runs)
    assert [json.loads(run.folder.job_path.read_text())["id"] for run in runs] == ["7_0"] * 5 + ["7_1"]
    output = capsys.readouterr().out
    assert output.count("job 7  animal with seed") == 3 and "5 runs of a job share launcher.cpus=4" in output
