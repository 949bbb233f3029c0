"""What a job finds out on its node, before the ranks start: whether it has the CPUs and the memory."""

import logging
import os
from collections.abc import Iterator

from launcher.cluster.host import cgroup_limit, memory_problems
from launcher.cluster.launch import Launch
from launcher.cluster.slurm.allocation import memory_on_node
from launcher.errors import Problem

_log = logging.getLogger(__name__)


def node_shortages(launch: Launch) -> Iterator[Problem]:
    cpus, ranks = os.environ.get("SLURM_CPUS_ON_NODE", ""), launch.ranks_per_node
    on_gpus = "SLURM_GPUS_ON_NODE" in os.environ and launch.config.cluster.device != "cpu"
    if cpus.isdigit() and int(cpus) < (2 * ranks if on_gpus else ranks):
        fix = f"ask for {8 * ranks if on_gpus else ranks} a node, with cluster.cpus_per_node or --cpus-per-task"
        _log.warning("the job has %s CPU(s) for the %d ranks of a node, which will be slow: %s", cpus, ranks, fix)
    limit = min(filter(None, (memory_on_node(), cgroup_limit())), default=None)
    return memory_problems(launch, limit, "the job has")
