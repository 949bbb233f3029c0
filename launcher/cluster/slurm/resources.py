"""What a job asks Slurm for. Each node runs one task, which starts its ranks."""

import math
import re
from collections.abc import Iterator, Sequence

from launcher.cluster.host import HostMemory
from launcher.cluster.slurm.options import (
    CPU_OPTIONS,
    GPU_OPTIONS,
    MEMORY_OPTIONS,
    Options,
    as_options,
    configured,
    given,
    gpus_on_a_node,
)
from launcher.config.schema.cluster import ClusterConfig
from launcher.topology.nodes import is_elastic

TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
# A rank has a main thread, autograd's, NCCL's proxies, a reader, a saver and the compiler's workers.
_CPUS_A_GPU = (8, 4, 2)
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def gpus_asked(cluster: ClusterConfig) -> int:
    """On each node, however the user spelt it."""
    return gpus_on_a_node(given(cluster), cluster.nodes)


def resources(cluster: ClusterConfig) -> Options:
    """The sbatch options that follow from the config alone."""
    elastic = is_elastic(cluster)
    options = configured(cluster)
    ours = {
        "nodes": f"{cluster.min_nodes}-{cluster.nodes}" if elastic else cluster.nodes,
        "no-kill": elastic,
        "ntasks-per-node": None if elastic else 1,  # Slurm would count the tasks, and so the nodes, from the low end.
        "requeue": "no-requeue" not in options,
        # The warning goes to the batch process, which passes it on.
        "signal": f"B:USR2@{_warning_seconds(cluster)}",
    }
    if "gpus" in options and not any(option in options for option in GPU_OPTIONS if option != "gpus"):
        # Slurm may spread a total unevenly, and gives a step only a part of it.
        kind, colon, _ = str(options.pop("gpus")).rpartition(":")
        ours["gpus-per-node"] = f"{kind}{colon}{gpus_asked(cluster)}"
    switched_off = {key.replace("_", "-") for key in cluster.sbatch} - configured(cluster).keys()
    return as_options({key: value for key, value in ours.items() if key not in switched_off}) | options


def host_choices(cluster: ClusterConfig, ranks: int, needs: Sequence[HostMemory]) -> Iterator[Options]:
    """CPUs and memory where the user named none, from what serves the run best to the least that it can start with."""
    chosen, gpus = given(cluster), gpus_asked(cluster)
    cpus: list[int | None] = [each * gpus for each in _CPUS_A_GPU] if gpus else [ranks]
    memory: list[str | None] = [None]
    if any(option in chosen for option in CPU_OPTIONS):
        cpus = [None]
    if needs and not any(option in chosen for option in MEMORY_OPTIONS):
        sizes = (max(need.ample for need in needs), max(need.likely for need in needs))
        whole_node = ["0"] if chosen.get("exclusive") is True else []
        memory = [*whole_node, *map(as_size, sizes), None]
    return (as_options({"cpus-per-task": count, "mem": size}) for size in memory for count in cpus)


def as_size(size: int) -> str:
    return f"{math.ceil(size / 2**30)}G"


def memory_asked(cluster: ClusterConfig, cpus: int) -> int | None:
    """The bytes on a node that the user asked for. None if that is left to the site, or is all that the node has."""
    chosen = given(cluster)
    for option, count in zip(MEMORY_OPTIONS, (1, cpus, gpus_asked(cluster)), strict=True):
        if match := re.fullmatch(r"(\d+)([KMGT]?)B?", str(chosen.get(option, "")).upper()):
            return int(match[1]) * _UNITS[match[2] or "M"] * count or None
    return None


def _warning_seconds(cluster: ClusterConfig) -> int:
    """The grace period, but no more than a quarter of the limit, or a short job would only ever be warned."""
    limit = time_limit_seconds(str(given(cluster).get("time", ""))) or math.inf
    return max(1, min(math.ceil(min(cluster.grace, limit / 4)), 65535))


def time_limit_seconds(text: str | None) -> int | None:
    if not (match := TIME.fullmatch(text or "")):
        return None
    days, *rest = match.groups()
    parts = [int(part) for part in rest if part is not None]
    units = (3600, 60, 1) if days is not None or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
