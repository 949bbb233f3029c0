"""The Slurm allocation and job step that this process is in, if any."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.cluster.slurm.queue import node_addresses

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script's step and salloc's shell from here.
# They describe the tasks of the user's allocation, and srun would apply them to our one task a node.
_TASK_SHAPE = ("NTASKS", "NPROCS", "NTASKS_PER_NODE", "NTASKS_PER_GPU", "CPUS_PER_TASK", "TRES_PER_TASK", "CPU_BIND")


@dataclass(frozen=True)
class Allocation:
    job: str
    nodes: int
    node_list: str
    on_a_node: bool
    """False in the shell that `salloc` opens on a login node."""


@dataclass(frozen=True)
class Step:
    """`srun launch ...`, where every task is a copy of this command."""

    task: int
    tasks: int
    local_task: int
    nodes: int

    def address(self) -> tuple[str, int]:
        """Where the tasks meet. The port is below those that the kernel hands out, and differs between jobs."""
        number = int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ["SLURM_STEP_ID"])
        return node_addresses(os.environ["SLURM_STEP_NODELIST"])[0], 20_000 + number % 10_000


def current_allocation() -> Allocation | None:
    env = os.environ
    if not all(name in env for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_JOB_NUM_NODES")):
        return None
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:  # The last task's own id is also the whole array's.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return Allocation(job, int(env["SLURM_JOB_NUM_NODES"]), env["SLURM_JOB_NODELIST"], "SLURMD_NODENAME" in env)


def current_step() -> Step | None:
    env = os.environ
    if int(env.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) >= _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in env:
        return None
    return Step(*(int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES")))


def start_on_nodes(command: Sequence[str], nodes: int, elastic: bool) -> subprocess.Popen[bytes]:
    """Run `command` once on each of `nodes` nodes, with all that the allocation has there."""
    dropped = tuple(f"{tool}_{name}" for tool in ("SLURM", "SRUN") for name in _TASK_SHAPE)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none"]
    on_loss = ["--no-kill", "--kill-on-bad-exit=0"] if elastic else ["--kill-on-bad-exit=1"]
    srun = ["srun", *shape, *on_loss, "--wait=0", "--export=ALL", "--mpi=none", *command]
    # In a session of its own, since srun answers a terminal's Ctrl-C by killing its tasks.
    return subprocess.Popen(srun, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
