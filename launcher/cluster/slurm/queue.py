"""Slurm's queue. Nothing here needs `sacct`, which many clusters lack, or the right to see nodes."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.cluster.slurm.commands import Reply, ask, complaint, output_of, send
from launcher.errors import Problem, RequestError, RunError

DEFAULT_ARRAY_SIZE = 1001
# `sbatch --test-only` counts only the nodes that are up now, and says the same of a job that no node could ever run.
_NOT_NOW = "not available"
_STATE_FIELDS = ("State", "Reason", "RestartCnt")


class SlurmJob(NamedTuple):
    id: str
    """`7`, or `7_2` for a task of an array."""
    cluster: str | None = None
    """Set if it was sent with `--clusters`. An id means nothing on another cluster."""

    @property
    def whole(self) -> "SlurmJob":
        return self._replace(id=self.id.partition("_")[0])

    @property
    def cancel_command(self) -> str:
        return " ".join(["scancel", *_on(self.cluster), self.id])


class JobState(NamedTuple):
    name: str = "UNKNOWN"
    reason: str = "None"
    restarts: int = 0

    def __str__(self) -> str:
        return self.name if self.reason == "None" else f"{self.name} ({self.reason})"


class NodesUnavailable(RequestError):
    """No nodes could run the job now, but some are down or reserved, so Slurm may still queue it."""


def check(script: str, environment: Mapping[str, str]) -> None:
    """Refuse a script that Slurm would not take."""
    if not shutil.which("sbatch"):
        fix = "run this on a login node, or print the script with cluster.dry_run=true"
        raise RequestError(Problem("cluster", "cluster=slurm needs sbatch, which is not on the PATH", fix))
    reply = ask("sbatch", "--test-only", text=script, environment=environment)
    if reply.returncode:
        is_elsewhere = "--clusters" in script or any(name.endswith("_CLUSTERS") for name in environment)
        may_wait = _NOT_NOW in reply.stderr and (is_elsewhere or not _all_nodes_are_up())
        raise (NodesUnavailable if may_wait else RequestError)(_refusal(reply))


def _all_nodes_are_up() -> bool:
    """False also where the site hides its nodes."""
    with suppress(RunError):
        states = output_of("sinfo", "--noheader", "--all", "--format=%a %T").splitlines()
        return bool(states) and all(re.fullmatch(r"up (idle|mixed|allocated|completing)", one) for one in states)
    return False


def submit(script: Path, environment: Mapping[str, str]) -> SlurmJob:
    """Queue the file. This is never sent twice, since a request that timed out may have been carried out."""
    reply = send("sbatch", "--parsable", str(script), environment=environment)
    if reply.returncode:
        raise RequestError(_refusal(reply))
    # A site's wrapper may print lines of its own.
    if not (found := re.findall(r"^(\d+)(?:;(\S+))?$", reply.stdout, re.MULTILINE)):
        raise RunError(f"sbatch printed no job id: {reply.stdout.strip()!r}")
    return SlurmJob(found[-1][0], found[-1][1] or None)


def _refusal(reply: Reply) -> Problem:
    fix = "correct the cluster keys; cluster.dry_run=true prints the script, and `sinfo` lists what there is"
    return Problem("cluster", f"Slurm refused the job: {complaint(reply)}", fix)


def find_by_script(name: str, clusters: str | None) -> SlurmJob | None:
    """The job of ours that waits or runs, and that came from a file of this name."""
    for job, cluster, command in _squeue(clusters, "--me", "ArrayJobID", "Cluster", "Command"):
        if command.endswith(name):
            return SlurmJob(job, cluster if clusters else None)
    return None


def is_active(job: SlurmJob) -> bool:
    """Whether the job, or any task of an array, waits or runs. Raises `RunError` if Slurm does not say."""
    return bool(_squeue(job.cluster, f"--jobs={job.id}", "State"))


def state(job: SlurmJob) -> JobState:
    """For the few minutes that Slurm remembers a job."""
    with suppress(RunError):
        for name, reason, restarts in _squeue(job.cluster, f"--jobs={job.id} --states=all", *_STATE_FIELDS):
            return JobState(name, reason, int(restarts))
    return JobState()


def gpus_per_node(job: SlurmJob) -> str:
    """What `--gres` asked for, such as `gres:gpu:h100:8`. No variable tells that to `salloc`'s shell."""
    with suppress(RunError):
        return "".join(row[0] for row in _squeue(job.cluster, f"--jobs={job.id}", "tres-per-node"))
    return ""


def requeue(job: SlurmJob) -> None:
    output_of("scontrol", *_on(job.cluster), "requeue", job.id)


def largest_array(clusters: str | None) -> int:
    """The most tasks that one array may have. 0 where arrays are switched off."""
    limits: list[int] = []
    for cluster in clusters.split(",") if clusters else [""]:
        with suppress(RunError):
            config = output_of("scontrol", *_on(cluster), "show", "config")
            limits += map(int, re.findall(r"(?:^MaxArraySize\s*= |\bmax_array_tasks=)(\d+)", config, re.MULTILINE))
    return min(limits, default=DEFAULT_ARRAY_SIZE)


def _squeue(clusters: str | None, filters: str, *fields: str) -> list[list[str]]:
    if not shutil.which("squeue"):
        return []
    form = ",".join(f"{field}:|" for field in fields)
    reply = ask("squeue", *_on(clusters), "--all", "--noheader", *filters.split(), f"--Format={form}")
    if reply.returncode and "Invalid job id" not in reply.stderr:
        raise RunError(f"squeue failed: {complaint(reply)}")
    # With --clusters, a line that names the cluster comes first.
    rows = (line.removesuffix("|") for line in reply.stdout.splitlines() if line.endswith("|"))
    return [row.split("|", len(fields) - 1) for row in rows]


def _on(clusters: str | None) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []
