"""Sweeps through a real one-node SLURM, which has no sacct and no network. Most jobs run a stand-in for training."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from helpers import ROOT, needs, plan, refusal, write, write_plugin

from cl_sweep.cli import main
from cl_sweep.files import read_note
from cl_sweep.sweep.freeze import FrozenCode
from cl_sweep.sweep.status import statuses

MINI_SLURM = ROOT / "tests" / "slurm" / "mini_slurm.sh"
ON_SLURM = ("launcher=auto", "launcher.gpus=0", "launcher.cpus=1", "launcher.memory_gb=1")
# Its runs crawl for as long as a file says so.
HELD = """
import os, pathlib, time

@dataclass
class Mine(Method):
    def observe(self, model, batch, step):
        super().observe(model, batch, step)
        switches = pathlib.Path(os.environ["SWITCHES"])
        for _ in range(20):
            if (switches / "hold").exists():
                (switches / "working").touch()
                time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def clients():
    """A folder of SLURM's commands, each of which enters the cluster's network namespace."""
    is_possible = os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip")))
    needs(is_possible, "root and SLURM's packages")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        for command in ("sbatch", "squeue", "scontrol", "scancel"):
            script = f'#!/bin/sh\nexec "{MINI_SLURM}" exec {folder} {shutil.which(command)} "$@"\n'
            write(Path(folder, "bin", command), script).chmod(0o755)
        subprocess.run([MINI_SLURM, "start", folder], check=True, timeout=120)
        yield Path(folder, "bin")
        subprocess.run([MINI_SLURM, "stop", folder], check=False, timeout=120)


@pytest.fixture
def cluster(clients, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{clients}:{os.environ['PATH']}")
    monkeypatch.setenv("SWITCHES", str(tmp_path))
    yield
    slurm("scancel", "--user=root")


@pytest.fixture
def stand_in(cluster, monkeypatch):
    """Only the frozen code has it, so these tests also show that jobs run that."""
    freeze, entry = FrozenCode.__init__, Path("cl_sweep/train/execute.py")

    def with_stand_in(code, *arguments):
        freeze(code, *arguments)
        code.files[Path("stand_in.py")] = (ROOT / "tests" / "slurm" / "stand_in.py").read_bytes()
        code.files[entry] += b"\nfrom stand_in import execute, execute_first_task\n"

    monkeypatch.setattr(FrozenCode, "__init__", with_stand_in)


@pytest.fixture
def cl_sweep(study, capsys):
    def call(command, *settings, code=0):
        capsys.readouterr()
        assert main([command, *study.arguments(*ON_SLURM, *settings)]) == code
        return capsys.readouterr().out

    return call


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def job_of(folder):
    return json.loads(folder.job_path.read_text())["id"]


def state_of(job_id):
    return tuple(slurm("squeue", "-h", "-r", "-t", "all", "-j", job_id, "-O", "State,RestartCnt").split())


def folders_of(study, *settings):
    return [run.folder for run in plan(f"output_dir={study.output_dir}", *settings)]


def is_working(folder):
    return read_note(folder.state_path).get("state") == "running"


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def test_a_sweep_with_one_job_requeued_one_cancelled_and_one_failing(stand_in, cl_sweep, study, tmp_path):
    requeued, cancelled, failing = folders = folders_of(study, "seed=1,2,3")
    switches = [write(tmp_path / name, "") for name in ("hold-1", "hold-2", "fail-3")]
    assert "Submitting 3 runs to SLURM" in cl_sweep("-m", "seed=1,2,3")
    assert "Submitting" not in cl_sweep("-m", "seed=1,2")
    jobs = list(map(job_of, folders))

    wait_for(lambda: is_working(requeued) and is_working(cancelled))
    slurm("scancel", "--signal=USR2", jobs[0])
    slurm("scancel", jobs[1])
    wait_for(lambda: state_of(jobs[0])[1] == "1")
    wait_for(lambda: (state_of(jobs[1]), state_of(jobs[2])) == (("CANCELLED", "0"), ("FAILED", "0")))
    found = statuses(folders)
    assert found[0].is_active and [status.state for status in found[1:]] == ["interrupted", "failed"]
    assert "CANCELLED" in found[1].detail and f"Broken on purpose. Log: {failing.log_path}" == found[2].detail

    for switch in switches[:2]:
        switch.unlink()
    again = cl_sweep("-m", "seed=1,2,3", "launcher.wait=true", code=1)
    assert "Submitting 2 runs" in again and "2 finished, 1 failed" in again
    wait_for(lambda: state_of(jobs[0]) == ("COMPLETED", "1"))  # a job outlives its run's result by a moment
    assert requeued.log_path.read_text() == "started\n" * 2
    assert len(read_note(failing.state_path)["failures"]) == 2  # by which `tune` gives a setting up


def test_a_real_run_with_a_frozen_plugin_survives_preemption(cluster, cl_sweep, study, tmp_path):
    study.output_dir = tmp_path / "my runs"
    method = write_plugin(tmp_path, HELD)
    here = study.run(*method, "study=local")
    (tmp_path / "hold").touch()
    cl_sweep("-m", *method, "launcher.partition=scavenger", "launcher.gpus=1", "launcher.sbatch.comment=it's mine")
    write(tmp_path / "conf" / "my_method.py", "raise SystemExit('edited after submitting')")
    [job] = (read_note(path)["id"] for path in study.output_dir.glob("*/*/job.json"))
    assert slurm("squeue", "-h", "-j", job, "-o", "%k").strip() == "it's mine"

    wait_for((tmp_path / "working").exists)
    slurm("sbatch", "-p", "urgent", "-c", "16", "--mem=1G", "-o", "/dev/null", "--wrap", "true")
    wait_for(lambda: state_of(job)[1] == "1")
    (tmp_path / "hold").unlink()
    wait_for(lambda: state_of(job) == ("COMPLETED", "1"))
    there, _ = study.finished()
    assert there.essence() == here.essence() and "Resuming at" in (there.path / "run.log").read_text()


def test_runs_wait_for_their_first_task_and_controls_for_their_reference(stand_in, cl_sweep, study, tmp_path):
    grid = ("method=uniform", "method.match=gate", "seed=1")
    reference, control = folders_of(study, *grid)
    hold = write(tmp_path / "hold-1", "")
    first_task = cl_sweep("-m", *grid).partition("  the first task of 2 runs")[0].split()[-1]
    wait_for(lambda: is_working(reference))
    assert state_of(first_task)[0] in ("COMPLETING", "COMPLETED")

    # A control that comes later waits for the job that its reference is already in.
    cl_sweep("-m", *grid, "method=end")
    for folder in (control, folders_of(study, *grid, "method=end")[1]):
        assert f"afterany:{job_of(reference)}" in slurm("squeue", "-h", "-j", job_of(folder), "-o", "%E")
    hold.unlink()
    wait_for(lambda: len(study.finished()) == 3)


def test_a_run_that_shares_a_job_fails_alone_and_the_job_is_requeued_without_it(stand_in, cl_sweep, study, tmp_path):
    held, failing = folders_of(study, "seed=1,2")
    switches = [write(tmp_path / name, "") for name in ("hold-1", "fail-2")]
    cl_sweep("-m", "seed=1,2", "launcher.runs_per_gpu=2", "launcher.cpus=2", "launcher.gpus=1")
    [job] = {job_of(held), job_of(failing)}
    wait_for(lambda: failing.has_failed and is_working(held))
    assert [status.state for status in statuses([held, failing])] == ["running", "failed"]

    slurm("scancel", "--signal=USR2", job)
    wait_for(lambda: not is_working(held))
    for switch in switches:
        switch.unlink()
    wait_for(lambda: state_of(job) == ("FAILED", "1"))
    assert held.is_finished and failing.has_failed


def test_what_slurm_refuses_or_cannot_start_is_explained(cluster, cl_sweep, study, capsys):
    assert "nowhere" in refusal(capsys, ["-m", *study.arguments(*ON_SLURM, "launcher.partition=nowhere")])
    broken = ("launcher.wait=true", "launcher.setup=['echo no such module; exit 3']")
    output = cl_sweep("-m", "seed=range(6)", *broken, code=1)
    assert "6 runs: 6 failed" in output and "ends: no such module" in output
    # This cluster's arrays hold four jobs.
    assert [job_of(folder).partition("_")[2] for folder in folders_of(study, "seed=range(6)")] == [*"012301"]


def test_tune_is_one_submission_that_extends_its_grid_on_frozen_code(stand_in, cl_sweep, study, tmp_path):
    method = write_plugin(tmp_path, "")
    module = write(tmp_path / "conf" / "my_method.py", "from cl_sweep.methods import Method\nclass Mine(Method): ...")
    grid, hold = (*method, "train.lr=1,2"), write(tmp_path / "hold-42", "")
    first, second = (cl_sweep("tune", "--extend=2", *grid) for _ in range(2))
    assert "Submitting 2 runs" in first and "Submitting" not in second
    wait_for(lambda: state_of(first.partition("  chooses")[0].split()[-1])[0] == "CANCELLED")
    assert "winners of `tune`: queued" in cl_sweep("status", *grid, "study=tuned-holdout")
    [winner] = plan(f"output_dir={study.output_dir}", method[-1], "train.lr=8", "study=tuned", config_dirs=[method[1]])

    write(module, "raise SystemExit('edited after submitting')")
    hold.unlink()
    # The last job removes its folder after submitting the winner, which may have finished by then.
    wait_for(lambda: winner.folder.is_finished and not list(study.output_dir.glob("*/.choosing*")))
    assert sorted(read_note(path)["op"] for path in study.output_dir.glob("*/*/result.json")) == [1, 2, 4, 8, 8]
    kept = (study.output_dir / "tuned" / "tuning" / "mine.txt").read_text()
    assert "4 settings" in kept and "train.lr=8 lies at the edge" in kept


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
def test_a_sites_options_and_the_shells_variables(cluster, cl_sweep, study, monkeypatch, settings, expected):
    for name, value in {"SBATCH_ACCOUNT": "lab", "SBATCH_PARTITION": "scavenger", "SQUEUE_PARTITION": "urgent"}.items():
        monkeypatch.setenv(name, value)
    sweep = ("-m", "launcher.sbatch.hold=true", *settings.split())
    cl_sweep(*sweep)
    assert set(expected.split()) <= set(slurm("scontrol", "show", "job", job_of(*folders_of(study))).split())
    assert "Skipping 1 run: 1 queued" in cl_sweep(*sweep)
    assert cl_sweep("doctor", "--if-needed") == ""


def test_doctor_on_a_compute_node(cluster, cl_sweep, study, monkeypatch, tmp_path):
    monkeypatch.setenv("CL_SWEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("cl_sweep.sweep.doctor.POLL_SECONDS", 0.3)
    monkeypatch.setattr("cl_sweep.sweep.doctor.LATE_FILE_SECONDS", 1)
    output = cl_sweep("doctor", "launcher.partition=brief", code=1)
    for topic in ("node", "fast path", "speed", "requeueing"):
        assert f"  ok      {topic}: " in output
    assert "FAILED  time limit: The partition brief allows 30 minutes" in output and "1 thing to fix" in output
    assert len(list(tmp_path.glob("cache/timings/*.json"))) == 1 and not list(study.output_dir.glob(".slurm/.doc*"))

    output = cl_sweep("doctor", "launcher.setup=['echo no such module; exit 3']", code=1)
    assert "FAILED  job: " in output and "no such module" in output
