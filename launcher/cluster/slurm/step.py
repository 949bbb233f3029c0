"""The step that runs one agent on each node, with all that the allocation has there."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.cluster.slurm.allocation import gpus_to_name
from launcher.cluster.slurm.commands import portable_environment
from launcher.cluster.slurm.options import GPU_OPTIONS, Options, as_flags, as_options
from launcher.config.schema.cluster import ClusterConfig
from launcher.topology.nodes import is_elastic

# They describe the tasks of the user's allocation, and srun would apply them to our one task a node.
_TASK_SHAPE = (
    *("NTASKS", "NPROCS", "CPUS_PER_TASK", "TRES_PER_TASK", "GPUS_PER_TASK"),
    *("CPU_BIND", "GPU_BIND", "TRES_BIND", "DISTRIBUTION"),
)


def python_command(cluster: ClusterConfig) -> list[str]:
    """What starts Python on a compute node. Raises `ValueError` if the user's text cannot be split into words."""
    text = cluster.python or sys.executable
    words = [text] if Path(text).is_file() else shlex.split(text)
    if not words:
        raise ValueError("it is empty")
    return [str(Path(word).expanduser()) if word.startswith("~/") else word for word in words]


def srun_command(cluster: ClusterConfig, nodes: int | str, more: Options | None = None) -> list[str]:
    elastic = is_elastic(cluster)
    shape = {"nodes": nodes, "ntasks": nodes, "ntasks-per-node": 1, "whole": True, "overlap": True, "cpu-bind": "none"}
    on_loss = {"no-kill": elastic, "kill-on-bad-exit": int(not elastic), "wait": 0}
    ours = {**shape, **on_loss, "export": "ALL", "mpi": "none", **(more or {})}
    options = as_options(ours | cluster.srun)
    if "ALL" not in (exported := str(options.get("export", "ALL"))).split(","):
        options["export"] = f"ALL,{exported}"  # The agents need the job's own variables.
    return ["srun", *as_flags(options)]


def start_on_nodes(cluster: ClusterConfig, arguments: Sequence[str], nodes: int) -> subprocess.Popen[bytes]:
    """Run Python with `arguments` once on each of `nodes` nodes."""
    dropped = tuple(f"{tool}_{name}" for tool in ("SLURM", "SRUN") for name in _TASK_SHAPE)
    environment = {name: value for name, value in portable_environment().items() if not name.startswith(dropped)}
    is_named = any(option in as_options(cluster.srun) for option in GPU_OPTIONS)
    gpus: Options = {"gpus-per-node": str(count)} if not is_named and (count := gpus_to_name()) else {}
    if gpus:
        environment.pop("SLURM_GPUS", None)
    srun = [*srun_command(cluster, nodes, gpus), *python_command(cluster), *arguments]
    # In a session of its own, since srun answers a terminal's Ctrl-C by killing its tasks.
    return subprocess.Popen(srun, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
