"""A job's options, its environment and its decision to requeue, with stand-ins for SLURM's commands."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import ROOT, plan, refusal, settings_of, write

from cl_sweep.cli import main
from cl_sweep.sweep import slurm
from cl_sweep.sweep.cluster import ClusterError, Job
from cl_sweep.sweep.sbatch import Sbatch, job_options
from cl_sweep.sweep.status import statuses
from cl_sweep.sweep.workers import Work
from cl_sweep.train.execute import Outcome

# It knows one job, on the cluster "far", in the partition "gpu".
SQUEUE = """#!/bin/sh
[ "$SLURM_CLUSTERS" = far ] && [ -z "$SQUEUE_PARTITION" ] && printf 'CLUSTER: far\\n7|PENDING|N/A|0|Priority\\n'
exit 0
"""


def options_of(*settings):
    return job_options(settings_of(*settings).launcher)


def submit(runs):
    slurm.submit(Sbatch(runs, []), [Work(run, run.name) for run in runs])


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
    assert Sbatch(plan("launcher.partition=b"), []).variables == {"SBATCH_ACCOUNT": "lab"}


@pytest.mark.parametrize("seeds", ["1", "1,2,3"])
def test_a_dry_run_shows_the_script_that_submitit_submits(study, stand_ins, tmp_path, seeds):
    """This pins the private parts of submitit that `Sbatch.script` uses."""
    runs = plan(f"output_dir={study.output_dir}", f"seed={seeds}", "launcher.setup=[date]")
    shown = Sbatch(runs, []).script(jobs=len(runs))
    submit(runs)
    assert (tmp_path / "script").read_text() == shown


def test_the_settings_cluster_goes_before_the_shells(study, stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "near")
    monkeypatch.setenv("SBATCH_CLUSTERS", "near")
    submit(plan(f"output_dir={study.output_dir}", "launcher.sbatch.clusters=far"))
    assert "CLUSTERS" not in (tmp_path / "env").read_text() and "--clusters=far" in (tmp_path / "script").read_text()


def test_jobs_that_may_go_to_several_clusters_wait_for_none(study, stand_ins, capsys, monkeypatch):
    monkeypatch.setattr("cl_sweep.sweep.cluster.answers", lambda: True)
    grid = ("method=uniform", "method.match=gate", "launcher=slurm", "launcher.array_limit=9")
    assert "needs one cluster" in refusal(capsys, study.arguments(*grid, "launcher.sbatch.clusters=far,near"))
    assert [path.parent.name.split("-")[2] for path in study.output_dir.glob("*/*/job.json")] == ["gate"]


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


def test_a_job_takes_several_runs(study, stand_ins):
    runs = plan(f"output_dir={study.output_dir}", "seed=1,2,3", "method=none,gate", "launcher.runs_per_gpu=5")
    submit(runs)
    assert [json.loads(run.folder.job_path.read_text())["id"] for run in runs] == ["7_0"] * 5 + ["7_1"]


def test_sbatch_on_the_path_is_no_cluster(study, tmp_path, monkeypatch, capsys):
    for command in ("sbatch", "srun", "squeue", "scontrol"):
        write(tmp_path / "bin" / command, "#!/bin/sh\necho 'Slurmctld(primary) at head is DOWN'; exit 1").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert "No SLURM cluster answers" in refusal(capsys, study.arguments("launcher=slurm"))

    # While SLURM is silent, a submitted run is neither called dead nor started twice.
    [queued] = plan(f"output_dir={study.output_dir}", "seed=1")
    queued.write_config()
    write(queued.folder.job_path, json.dumps({"id": "7_0", "user": "someone", "log": "none"}))
    assert [run.result["seed"] for run in study.sweep("launcher=auto", "seed=1,2")] == [2]
    assert "1 finished, 1 unknown" in capsys.readouterr().out


def test_the_ready_scripts_and_the_example_profile(real_data, tmp_path):
    command = [
        ROOT / "launchers" / "table1.sh",
        "launcher=example_site",
        "model=tiny",
        "eval.split=dev",
        "dry_run=true",
        "launcher.estimate=false",
        "launcher.array_limit=100",
        "stream=standard_cl",
    ]
    output = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True, check=True
    ).stdout
    assert "9 runs can now start without a network" in output and "9 runs would start on SLURM" in output
    options = "array=0-8%9 partition=gpu account=my_lab gpus-per-node=1 time=240 constraint=h100 signal=USR2@120"
    for words in ("module load cuda", *(f"#SBATCH --{option}\n" for option in options.split())):
        assert words in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("skip", "called"), [("", "stage doctor"), ("1", "stage --multirun")])
def test_the_ready_scripts_submit_nothing_if_doctor_fails(tmp_path, skip, called):
    python = write(tmp_path / "python", '#!/bin/sh\necho "$3"; [ "$3" != doctor ]')
    python.chmod(0o755)
    shell = os.environ | {"PYTHON": str(python), "SKIP_DOCTOR": skip}
    done = subprocess.run([ROOT / "launchers" / "submit.sh"], env=shell, capture_output=True, text=True)
    assert (done.stdout.split(), done.returncode) == (called.split(), int(not skip))


def test_after_stage_a_run_needs_no_mirror(real_data, study, tmp_path):
    staged = ("stream=standard_cl", "method=joint", f"data.cache_dir={tmp_path / 'cache'}")
    assert main(["stage", *study.arguments(*staged)]) == 0
    assert study.run(*staged, f"data.mirror={tmp_path / 'gone'}").result["tasks"][0] == "dbpedia"


@pytest.mark.parametrize(
    ("received", "job", "progress", "requeues"),
    [
        (signal.SIGUSR2, Job("RUNNING", "None", False, 0), [True] * 5, 5),
        (signal.SIGUSR2, Job("RUNNING", "None", False, 0), [False, True, False, False], 3),
        (signal.SIGUSR2, Job("RUNNING", "None", False, 9), [True], 0),  # launcher.max_requeues
        (signal.SIGUSR2, Job("COMPLETING", "None", False, 0), [True], 0),  # cancelled while it was saving
        (signal.SIGTERM, Job("COMPLETING", "TimeLimit", False, 0), [True], 1),
        (signal.SIGTERM, Job("COMPLETING", "None", True, 0), [False] * 3, 3),
        (signal.SIGTERM, Job("COMPLETING", "None", True, 1), [True], 0),  # SLURM has requeued it itself
    ],
)
def test_when_a_job_requeues(study, monkeypatch, received, job, progress, requeues):
    [run], requeued, outcomes = plan(f"output_dir={study.output_dir}", "launcher.max_requeues=9"), [], iter(progress)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "9" if job.restarts == 9 else "0")
    run.write_config()
    answers = iter([ClusterError("busy")])

    def execute(run, stop, live, in_job):
        stop.handle(received, None)
        return Outcome("interrupted", progressed=next(outcomes))

    def jobs(selection):
        if error := next(answers, None):
            raise error
        return {"7": replace(job, restarts=job.restarts + len(requeued))}

    def requeue(*command):
        requeued.append(command[-1])
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(len(requeued)))

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    stand_ins = {
        "workers.execute": execute,
        "cluster.jobs": jobs,
        "cluster.ask": requeue,
        "slurm.RETRY_SECONDS": (0, 0),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(f"cl_sweep.sweep.{name}", value)
    for _ in progress:
        with pytest.raises(SystemExit, match=str(128 + received)):
            slurm.run_job([Work(run, "")])
    assert requeued == ["7"] * requeues


def test_a_shared_job_resumes_only_what_is_still_its_own(study, monkeypatch):
    runs = plan(f"output_dir={study.output_dir}", "seed=range(4)", "launcher.runs_per_gpu=4")
    finished, failed, handed_on, stopped = (run.folder for run in runs)
    for run in runs:
        write(run.folder.job_path, json.dumps({"id": "8" if run.folder == handed_on else "7"}))
    write(finished.result_path, "{}")
    failed.write_state("failed", "Its own fault.")
    started = []

    def run_on_workers(works, places, stop):
        started.extend(work.run.folder for work in works)
        return [Outcome("finished")] * len(works)

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(slurm, "run_on_workers", run_on_workers)
    with pytest.raises(SystemExit, match="1"):
        slurm.run_job([Work(run, "") for run in runs])
    assert started == [stopped]
