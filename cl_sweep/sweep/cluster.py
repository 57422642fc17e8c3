"""Asking SLURM. sacct is never used, since many sites have none."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from cl_sweep.errors import UserError

TIMEOUT_SECONDS = 20
DEFAULT_ARRAY_LIMIT = 1001
# A shell's SQUEUE_PARTITION, say, would hide queued runs, which would then be submitted again.
FILTER_VARIABLES = ("SQUEUE_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS")
STOPPED = ("CANCELLED", "NODE_FAIL", "PREEMPTED", "TIMEOUT")  # from outside, through no fault of the job
ENDED = (*STOPPED, "BOOT_FAIL", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY")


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
    clusters = os.environ.get("SLURM_CLUSTERS")
    try:
        return is_installed() and "UP" in ask("scontrol", "ping", clusters=clusters, check=False).split()
    except ClusterError:
        return False


def array_limit(clusters: str | None) -> int:
    config = ask("scontrol", "show", "config", clusters=clusters) if answers() else ""
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_LIMIT))


def max_minutes(partition: str) -> float:
    limit = re.search(r"MaxTime=(?:(\d+)-)?(\d+):(\d+)", ask("scontrol", "show", "partition", partition))
    return 24 * 60 * int(limit[1] or 0) + 60 * int(limit[2]) + int(limit[3]) if limit else float("inf")


def jobs(selection: str, clusters: str | None = None) -> dict[str, Job]:
    """By id, those that an option of squeue selects. SLURM forgets an ended job after some minutes."""
    columns = "--Format=JobArrayID:|,State:|,PreemptTime:|,RestartCnt:|,Reason:"
    listing = ask("squeue", "--noheader", "--array", "--all", "--states=all", selection, columns, clusters=clusters)
    found: dict[str, Job] = {}
    for line in listing.splitlines():
        if line.count("|") >= 4:
            job_id, state, preempt_time, restarts, reason = (part.strip() for part in line.split("|", 4))
            if job_id not in found or not found[job_id].active:  # two clusters may have given out the same id
                found[job_id] = Job(state, reason, preempt_time not in ("N/A", "None", "Unknown"), int(restarts))
    return found


def ask(*command: str, clusters: str | None = None, check: bool = True) -> str:
    if clusters and command[0] == "scontrol":  # which talks to a single cluster
        clusters = None if clusters == "all" else clusters.partition(",")[0]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(FILTER_VARIABLES)}
    environment |= {"SLURM_CLUSTERS": clusters} if clusters else {}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"SLURM did not answer {command[0]}. Try again later.") from error
    if check and done.returncode:
        raise ClusterError(f"SLURM's {command[0]} failed: {' '.join(done.stderr.split())}.")
    return done.stdout
