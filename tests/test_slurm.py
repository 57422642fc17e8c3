"""Sweeps through a real one-node SLURM, which has no sacct and no network."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import pytest
from helpers import ROOT, needs, plan, refusal, write

from cl_sweep.cli import main
from cl_sweep.sweep.cluster import ClusterError, Job
from cl_sweep.sweep.job import run_job
from cl_sweep.train.execute import Outcome

MINI_SLURM = str(ROOT / "tests" / "slurm" / "mini_slurm.sh")
ON_SLURM = ("launcher=auto", "launcher.gpus=0", "launcher.cpus=1", "launcher.memory_gb=1")
# A method whose runs crawl, or fail, for as long as a file says so.
HELD_YAML = """
defaults: [fixed, _self_]
penalty: {_target_: my_hold.Hold, tag: "${cue._target_}-${lambda}"}
"""
HELD_CODE = """
import os, pathlib, time
from cl_sweep.replay import Penalty

class Hold(Penalty):
    def __init__(self, tag):
        self.tag = tag.rpartition(".")[2]

    def after_step(self, step):
        switches = pathlib.Path(os.environ["SWITCHES"])
        if (switches / f"fail-{self.tag}").exists():
            raise RuntimeError("broken on purpose")
        for _ in range(50):
            if (switches / f"hold-{self.tag}").exists():
                (switches / f"working-{self.tag}").touch()
                time.sleep(0.1)
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def call(self, *command, check=True, **options):
        done = subprocess.run(
            [MINI_SLURM, "exec", self.folder, *map(str, command)],
            capture_output=True,
            text=True,
            timeout=400,
            **options,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def cl_sweep(self, *arguments, **options):
        return self.call(sys.executable, "-m", "cl_sweep", *arguments, **options)

    def job(self, job_id):
        return tuple(
            self.call("squeue", "-h", "-r", "-t", "all", "-j", job_id, "-O", "State,RestartCnt").stdout.split()
        )


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    needs(
        os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))),
        "root and SLURM's packages",
    )
    monkeypatch.setenv("SWITCHES", str(tmp_path))
    write(tmp_path / "conf" / "method" / "held.yaml", HELD_YAML)
    write(tmp_path / "conf" / "my_hold.py", HELD_CODE)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        subprocess.run([MINI_SLURM, "start", folder], check=True, timeout=120)
        yield Cluster(folder)
        subprocess.run([MINI_SLURM, "stop", folder], check=False, timeout=120)


def test_a_sweep_with_one_job_requeued_one_cancelled_and_one_failing(cluster, study, tmp_path):
    grid = ("--config-dir", tmp_path / "conf", "method=held", "cue=kl,perf", "lambda=2,4")
    sweep = study.arguments("-m", *grid, *ON_SLURM)
    folders = [run.folder for run in plan(*grid[2:], f"output_dir={study.output_dir}", config_dirs=[grid[1]])]
    for switch in ("hold-KlCue-2", "hold-KlCue-4", "fail-PerfCue-2"):
        (tmp_path / switch).touch()

    assert "Submitting 4 runs to SLURM" in cluster.cl_sweep(*sweep).stdout
    requeued, cancelled, failing, plain = (json.loads(folder.job_path.read_text())["id"] for folder in folders)
    assert "Submitting" not in cluster.cl_sweep(*sweep).stdout

    wait_for(lambda: all((tmp_path / f"working-KlCue-{weight}").exists() for weight in (2, 4)))
    cluster.call("scancel", "--signal=USR2", requeued)
    cluster.call("scancel", cancelled)
    wait_for(lambda: cluster.job(requeued)[1] == "1" and cluster.job(cancelled)[0] == "CANCELLED")
    wait_for(lambda: (cluster.job(failing)[0], cluster.job(plain)[0]) == ("FAILED", "COMPLETED"))
    lines = cluster.cl_sweep("status", study.output_dir).stdout.splitlines()
    states = [next(line for line in lines if folder.path.name in line) for folder in folders]
    assert states[0].startswith(("queued", "running"))
    assert states[1].startswith("interrupted") and "CANCELLED" in states[1]
    assert states[2].startswith("failed") and "broken on purpose" in states[2] and "run.log" in states[2]
    assert states[3].startswith("finished")

    for switch in ("hold-KlCue-2", "hold-KlCue-4"):
        (tmp_path / switch).unlink()
    again = cluster.cl_sweep(*sweep, "launcher.wait=true", check=False)
    assert "Submitting 2 runs" in again.stdout and "3 finished, 1 failed" in again.stdout and again.returncode == 1
    assert cluster.job(cancelled) == ("CANCELLED", "0")
    assert all("Resuming at" in folder.log_path.read_text() for folder in folders[:2])

    (tmp_path / "fail-PerfCue-2").unlink()
    assert "Submitting 1 run " in cluster.cl_sweep(*sweep, "launcher.wait=true").stdout
    on_slurm = [run.essence() for run in study.finished()]
    assert on_slurm == [run.essence() for run in study.sweep(*grid, "study=local")] and len(on_slurm) == 4


def test_frozen_jobs_survive_preemption_and_controls_wait_for_their_reference(cluster, study, tmp_path):
    checkout = tmp_path / "check out"
    for part in ("cl_sweep", "conf"):
        shutil.copytree(ROOT / part, checkout / part)
    study.output_dir = tmp_path / "my runs"
    (tmp_path / "hold-KlCue-2").touch()
    grid = ("--config-dir", tmp_path / "conf", "method=uniform,end", "method.match=held")
    site = (
        "launcher.partition=scavenger",
        "launcher.array_limit=1",
        "launcher.gpus=1",
        "launcher.sbatch.comment=it's mine",
    )
    cluster.cl_sweep(*study.arguments("-m", *grid, *ON_SLURM, *site), cwd=checkout)
    for path in (
        checkout / "cl_sweep" / "train" / "loop.py",
        checkout / "conf" / "recipe" / "smoke.yaml",
        tmp_path / "conf" / "my_hold.py",
    ):
        path.write_text("raise SystemExit('edited after submitting')")

    wait_for((tmp_path / "working-KlCue-2").exists)
    status = cluster.cl_sweep("status", study.output_dir).stdout
    assert "1 running, 2 queued" in status and "Dependency" in status and "task 1/3 animal" in status
    [reference] = [json.loads(path.read_text())["id"] for path in study.output_dir.glob("*/*-fixed-*/job.json")]
    assert cluster.call("squeue", "-h", "-j", reference, "-o", "%k").stdout.strip() == "it's mine"
    cluster.call("sbatch", "-p", "urgent", "-c", "16", "--mem=1G", "-o", "/dev/null", "--wrap", "true")
    wait_for(lambda: cluster.job(reference)[1] == "1")
    (tmp_path / "hold-KlCue-2").unlink()
    wait_for(lambda: not cluster.call("squeue", "-h").stdout)
    assert len(runs := study.finished()) == 3
    assert len({run.result["replay_passes"] for run in runs}) == 1
    assert sorted(run.reused for run in runs) == [False, True, True]  # the plug-in acts in the first task


def test_a_run_that_shares_a_job_fails_alone_and_the_job_is_requeued_without_it(cluster, study, tmp_path):
    grid = ("--config-dir", tmp_path / "conf", "method=held", "lambda=2,4")
    sweep = study.arguments("-m", *grid, *ON_SLURM, "launcher.runs_per_gpu=2", "launcher.cpus=2", "launcher.gpus=1")
    held, failing = (run.folder for run in plan(*grid[2:], f"output_dir={study.output_dir}", config_dirs=[grid[1]]))
    switches = [write(tmp_path / name, "") for name in ("hold-KlCue-2", "fail-KlCue-4")]

    cluster.cl_sweep(*sweep)
    [job] = {json.loads(folder.job_path.read_text())["id"] for folder in (held, failing)}
    wait_for(lambda: failing.has_failed and (tmp_path / "working-KlCue-2").exists())
    status = cluster.cl_sweep("status", study.output_dir).stdout
    assert "1 running, 1 failed" in status and "broken on purpose" in status

    cluster.call("scancel", "--signal=USR2", job)
    for switch in switches:
        switch.unlink()
    wait_for(lambda: cluster.job(job) == ("FAILED", "1"))
    assert "Resuming at" in held.log_path.read_text() and failing.has_failed
    [on_slurm] = study.finished()
    assert on_slurm.essence() == study.run(*grid, "lambda=2", "study=local").essence()


def test_what_slurm_refuses_or_cannot_start_is_explained(cluster, study):
    refused = cluster.cl_sweep(*study.arguments("-m", *ON_SLURM, "launcher.partition=nowhere"), check=False)
    assert (
        refused.returncode == 2
        and "invalid partition" in refused.stderr.lower()
        and len(refused.stderr.splitlines()) == 2
    )
    # This cluster's arrays hold four jobs.
    broken = cluster.cl_sweep(
        *study.arguments(
            "-m", *ON_SLURM, "seed=range(6)", "launcher.wait=true", "launcher.setup=['echo no such module; exit 3']"
        ),
        check=False,
    )
    assert broken.returncode == 1 and "6 runs: 6 failed" in broken.stdout and "no such module" in broken.stdout
    assert [line.split()[1] for line in broken.stdout.splitlines() if line.startswith("job ")][3:5] in (
        ["1_3", "2_0"],
        ["2_3", "3_0"],
    )


def test_tune_is_one_submission_whose_runs_share_a_first_task_and_hold_no_gpu_meanwhile(cluster, study):
    grid = ("method=ewc", "method.strength=1,1e9", "train.lr=2e-2", "train.limit=48", "eval.limit=12")
    tune = ("tune", *study.arguments(*ON_SLURM, *grid, "launcher.gpus=1"))
    submitted = cluster.cl_sweep(*tune).stdout
    assert "job 1  animal with seed 42, the first task of 2 runs" in submitted and "job 3  chooses" in submitted
    assert "afterany:1" in cluster.call("squeue", "-h", "-t", "PENDING", "-j", "2", "-o", "%E").stdout
    assert "job " not in cluster.cl_sweep(*tune).stdout
    assert "winners of `tune`: queued, job 3, pending" in cluster.cl_sweep("status", study.output_dir).stdout

    wait_for(lambda: not cluster.call("squeue", "-h").stdout)
    assert cluster.job("3")[0] == "COMPLETED" and not list(study.output_dir.glob("*/.choosing*"))
    assert "at the edge" in (study.output_dir / "tuned" / "tuning" / "ewc.txt").read_text()
    on_slurm = study.finished()
    assert [run.reused for run in on_slurm] == [False, True, True]  # the winner, and then the grid
    study.output_dir /= "local"
    assert main(["tune", *study.arguments(*grid)]) == 0
    assert [run.essence() for run in on_slurm] == [run.essence() for run in study.finished()]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("launcher.gpus=h100:1", "TresPerNode=gres:gpu:h100:1 Account=lab Partition=scavenger MinMemoryNode=1G"),
        (
            "launcher.gpus=1 launcher.sbatch.gres=gpu:v100:1 launcher.sbatch.mem-per-cpu=2G launcher.partition=debug",
            "TresPerNode=gres:gpu:v100:1 Account=lab Partition=debug MinMemoryCPU=2G",
        ),
    ],
)
def test_a_sites_options_and_the_shells_variables(cluster, study, settings, expected):
    shell = os.environ | {"SBATCH_ACCOUNT": "lab", "SBATCH_PARTITION": "scavenger", "SQUEUE_PARTITION": "urgent"}
    sweep = study.arguments("-m", *ON_SLURM, "launcher.sbatch.hold=true", *settings.split())
    cluster.cl_sweep(*sweep, env=shell)
    assert set(expected.split()) <= set(cluster.call("scontrol", "show", "job", "1").stdout.split())
    assert "Skipping 1 run: 1 queued" in cluster.cl_sweep(*sweep, env=shell).stdout


def test_doctor_on_a_compute_node(cluster, study):
    def doctor(*settings):
        return cluster.cl_sweep("doctor", *study.arguments(*ON_SLURM, *settings), check=False)

    done = doctor()
    assert done.returncode == 0, done.stdout
    for topic in ("sbatch", "node", "fast path", "speed", "time limit", "requeueing"):
        assert f"  ok      {topic}: " in done.stdout
    wait_for(lambda: not cluster.call("squeue", "-h").stdout)
    assert "Timed by `doctor`" in cluster.cl_sweep(*study.arguments("-m", *ON_SLURM, "dry_run=true")).stdout

    # Stand-in GPUs are GPUs that torch cannot use.
    done = doctor("launcher.gpus=1", "compute.device=auto", "launcher.sbatch.no-requeue=true")
    assert done.returncode == 1 and "FAILED  device: This run was given GPU" in done.stdout
    assert "note    requeueing: " in done.stdout and "1 thing to fix" in done.stdout
    assert "FAILED  sbatch: " in doctor("launcher.gpus=a100:1").stdout
    done = doctor("launcher.setup=['echo no such module; exit 3']")
    assert done.returncode == 1 and "FAILED  job: " in done.stdout and "no such module" in done.stdout


def test_the_ready_scripts_submit_nothing_if_doctor_fails(cluster, study):
    command = (ROOT / "launchers" / "submit.sh", *study.arguments(*ON_SLURM, "launcher.partition=brief"))
    shell = os.environ | {"PYTHON": sys.executable}
    done = cluster.call(*command, env=shell, check=False)
    assert done.returncode == 1 and "FAILED  time limit: The partition brief allows 30 minutes" in done.stdout
    assert not list(study.output_dir.glob("*/*/job.json"))
    assert "Submitting 1 run" in cluster.call(*command, env=shell | {"SKIP_DOCTOR": "1"}).stdout
    assert (
        "Skipping 1 run: 1 queued" in cluster.call(*command, env=shell).stdout
    )  # with no trial, as nothing would start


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
    assert "Running 1 run on this machine" in (output := capsys.readouterr().out) and "1 finished, 1 unknown" in output


def test_the_ready_scripts_and_the_example_profile(real_data, tmp_path):
    command = [
        ROOT / "launchers" / "table1.sh",
        "launcher=example_site",
        "model=tiny",
        "eval.split=dev",
        "dry_run=true",
        "launcher.estimate=false",
        "launcher.array_limit=100",
    ]
    output = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True, check=True
    ).stdout
    assert "24 runs can now start without a network" in output and "24 runs would start on SLURM" in output
    options = "array=0-23%16 partition=gpu account=my_lab gpus-per-node=1 time=240 constraint=h100 signal=USR2@120"
    for words in ("module load cuda", *(f"#SBATCH --{option}\n" for option in options.split())):
        assert words in output
    assert not list(tmp_path.iterdir())


def test_after_stage_a_run_needs_no_mirror(real_data, study, tmp_path):
    staged = ("stream=standard_cl", "method=joint", f"data.cache_dir={tmp_path / 'cache'}")
    assert main(["stage", *study.arguments(*staged)]) == 0
    assert study.run(*staged, f"data.mirror={tmp_path / 'gone'}").result["tasks"][0] == "dbpedia"


@pytest.mark.parametrize(
    ("received", "job", "progress", "requeues"),
    [
        (signal.SIGUSR2, Job("RUNNING", "None", False, 0), [True] * 5, 5),
        (signal.SIGUSR2, Job("RUNNING", "None", False, 0), [False, True, False, False], 3),
        (signal.SIGUSR2, Job("RUNNING", "None", False, 2), [True], 0),  # launcher.max_requeues
        (signal.SIGUSR2, Job("COMPLETING", "None", False, 0), [True], 0),  # cancelled while it was saving
        (signal.SIGTERM, Job("COMPLETING", "TimeLimit", False, 0), [True], 1),
        (signal.SIGTERM, Job("COMPLETING", "None", True, 0), [False] * 3, 3),
        (signal.SIGTERM, Job("COMPLETING", "None", True, 1), [True], 0),  # SLURM has requeued it itself
    ],
)
def test_when_a_job_requeues(study, monkeypatch, received, job, progress, requeues):
    [run], requeued, outcomes = plan(f"output_dir={study.output_dir}", "launcher.max_requeues=2"), [], iter(progress)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2" if job.restarts == 2 else "0")
    run.write_config()
    answers = iter([ClusterError("busy")])

    def execute(run, stop, in_job):
        stop.handle(received, None)
        return Outcome("interrupted", progressed=next(outcomes))

    def ask(job_id):
        if error := next(answers, None):
            raise error
        return job

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for name, value in {
        "execute": execute,
        "cluster.job": ask,
        "cluster.requeue": requeued.append,
        "RETRY_SECONDS": (0, 0),
    }.items():
        monkeypatch.setattr(f"cl_sweep.sweep.job.{name}", value)
    for _ in progress:
        with pytest.raises(SystemExit, match=str(128 + received)):
            run_job([run])
    assert requeued == ["7"] * requeues


def test_a_shared_job_resumes_what_is_still_its_own_and_gives_up_if_none_of_it_moves(study, monkeypatch):
    runs = plan(f"output_dir={study.output_dir}", "seed=range(5)", "launcher.runs_per_gpu=5")
    finished, failed, handed_on, *stopped = (run.folder for run in runs)
    for run in runs:
        write(run.folder.job_path, json.dumps({"id": "8" if run.folder == handed_on else "7"}))
    write(finished.result_path, "{}")
    failed.write_state("failed", "Its own fault.")
    started, requeued, progress = [], [], iter([(False, False), (False, True), (False, False), (False, False)])

    def run_on_workers(own, places, stop):
        started.append([run.folder for run in own])
        stop.handle(signal.SIGUSR2, None)
        return [Outcome("interrupted", progressed=moved) for moved in next(progress)]

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr("cl_sweep.sweep.job.run_on_workers", run_on_workers)
    monkeypatch.setattr("cl_sweep.sweep.cluster.job", lambda job_id: Job("RUNNING", "None", False, 1))
    monkeypatch.setattr("cl_sweep.sweep.cluster.requeue", requeued.append)
    for _ in range(4):
        with pytest.raises(SystemExit):
            run_job(runs)
    assert started == [stopped] * 4 and requeued == ["7"] * 3
    assert [run.folder.has_failed for run in runs] == [False, True, False, True, True]
