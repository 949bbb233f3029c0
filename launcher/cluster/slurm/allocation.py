"""The Slurm allocation and job step that this process is in, if any."""

import os
import re
from dataclasses import dataclass

from launcher.cluster.network import LOOPBACK
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.nodes import expand, node_address
from launcher.cluster.slurm.options import count_gpus, count_gres

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script's step and salloc's shell from here.


@dataclass(frozen=True)
class Allocation:
    job: queue.SlurmJob
    nodes: int
    node_list: str
    on_a_node: bool
    """False in the shell that `salloc` opens on a login node."""

    def gpus_per_node(self) -> int:
        """However they were asked for. 0 if there are none."""
        env = os.environ
        return (
            gpus_to_name()
            or count_gpus(env.get("SLURM_GPUS_ON_NODE") or env.get("SLURM_GPUS_PER_NODE", ""))
            or count_gres(queue.gpus_per_node(self.job))
        )


@dataclass(frozen=True)
class Step:
    """`srun launch ...`, where every task is a copy of this command."""

    task: int
    tasks: int
    local_task: int
    nodes: int

    @property
    def port(self) -> int:
        """It is below those that the kernel hands out, and differs between jobs."""
        return 20_000 + (int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ["SLURM_STEP_ID"])) % 10_000

    def address(self) -> tuple[str, int]:
        """Where the tasks meet."""
        host = LOOPBACK if self.nodes == 1 else node_address(expand(os.environ["SLURM_STEP_NODELIST"])[0])
        return host, self.port


def current_allocation() -> Allocation | None:
    env = os.environ
    if not all(name in env for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_JOB_NUM_NODES")):
        return None
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:  # The last task's own id is also the whole array's.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    nodes = int(env["SLURM_JOB_NUM_NODES"])
    return Allocation(queue.SlurmJob(job), nodes, env["SLURM_JOB_NODELIST"], "SLURMD_NODENAME" in env)


def current_step() -> Step | None:
    env = os.environ
    if int(env.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) >= _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in env:
        return None
    if "SLURM_JOB_ID" not in env:  # It was taken away, in order to queue a new job from here.
        return None
    return Step(*(int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES")))


def gpus_to_name() -> int:
    """The GPUs of a node, in an allocation that counts them by the task or for the whole job. Otherwise 0.

    A step inherits such a count, and gets only a part of each node's, unless it names a number of its own.
    """
    env = os.environ
    if each := count_gpus(env.get("SLURM_GPUS_PER_TASK", "")) or count_gres(env.get("SLURM_TRES_PER_TASK", "")):
        tasks = re.findall(r"(?:^|,)(\d+)", env.get("SLURM_TASKS_PER_NODE", ""))  # As in `8(x3),4`.
        return each * min(map(int, tasks), default=1)
    return count_gpus(env.get("SLURM_GPUS", "")) // int(env["SLURM_JOB_NUM_NODES"])


def memory_on_node() -> int | None:
    """The bytes that the job has on this node, if Slurm counts them."""
    env = os.environ
    for name, count in (("NODE", "1"), ("CPU", env.get("SLURM_CPUS_ON_NODE")), ("GPU", env.get("SLURM_GPUS_ON_NODE"))):
        if count and (megabytes := env.get(f"SLURM_MEM_PER_{name}", "")).isdigit():
            return int(megabytes) * int(count) * 2**20 or None
    return None
