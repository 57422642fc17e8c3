"""Asking SLURM. Only squeue and scontrol are used, since many sites have no sacct."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

from cl_sweep.errors import UserError

TIMEOUT_SECONDS = 20
DEFAULT_ARRAY_LIMIT = 1001
ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class ClusterError(UserError):
    pass


@dataclass(frozen=True)
class Job:
    state: str
    reason: str
    preempted: bool
    restarts: int

    @property
    def active(self) -> bool:
        return self.state not in ENDED


def is_installed() -> bool:
    return all(shutil.which(command) for command in ("sbatch", "srun", "squeue", "scontrol"))


def answers() -> bool:
    """sbatch on PATH does not prove that there is a cluster."""
    try:
        return is_installed() and "UP" in _ask("scontrol", "ping", check=False).split()
    except ClusterError:
        return False


def array_limit() -> int:
    config = _ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_LIMIT))


def jobs_of(users: Iterable[str]) -> dict[str, Job]:
    """By id. SLURM forgets an ended job after some minutes."""
    return _squeue(f"--user={','.join(sorted(set(users)))}")


def job(job_id: str) -> Job | None:
    return _squeue(f"--jobs={job_id}").get(job_id)


def requeue(job_id: str) -> None:
    _ask("scontrol", "requeue", job_id)


def _squeue(selection: str) -> dict[str, Job]:
    columns = "JobArrayID:|,State:|,PreemptTime:|,RestartCnt:|,Reason:"
    jobs = {}
    for line in _ask(
        "squeue", "--noheader", "--array", "--all", "--states=all", selection, f"--Format={columns}"
    ).splitlines():
        if line.count("|") >= 4:
            job_id, state, preempt_time, restarts, reason = (part.strip() for part in line.split("|", 4))
            jobs[job_id] = Job(state, reason, preempt_time not in ("N/A", "None", "Unknown"), int(restarts))
    return jobs


def _ask(*command: str, check: bool = True) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"SLURM did not answer {command[0]}. Try again later.") from error
    if check and done.returncode:
        raise ClusterError(f"SLURM's {command[0]} failed: {' '.join(done.stderr.split())}.")
    return done.stdout
