"""How many ranks a request asks for, and on which node each one sits."""

from contextlib import suppress
from math import lcm

from launcher.config.changes import changed
from launcher.config.checks import batch_problems
from launcher.config.schema import Config
from launcher.config.schema.cluster import ClusterConfig
from launcher.errors import Problem, RequestError
from launcher.topology.degrees import resolve_degrees
from launcher.topology.grid import Topology, resolve_topology

WHAT_SHRINKS = "only dp and sharding shrink"


def requested_ranks(config: Config) -> int | None:
    """The world size that the `cluster` keys dictate, whatever devices are here. None: as the degrees need."""
    cluster = config.cluster
    per_node = cluster.gpus_per_node if cluster.ranks_per_node == "auto" else int(cluster.ranks_per_node)
    if per_node:
        return cluster.nodes * per_node
    if cluster.nodes == 1:
        return None
    degrees = resolve_degrees(config.parallel)
    if config.parallel.dp != "auto" and degrees.world % cluster.nodes:
        fitting = [n for n in range(1, degrees.world + 1) if degrees.world % n == 0]
        nodes = min(fitting, key=lambda n: abs(n - cluster.nodes))
        cause = f"{degrees} makes {degrees.world} ranks, which {cluster.nodes} nodes cannot share equally"
        raise RequestError(Problem("cluster.nodes", cause, f"use cluster.nodes={nodes}, or parallel.dp=auto"))
    return lcm(degrees.world, cluster.nodes)


def fills_devices(config: Config) -> bool:
    """Whether the degrees grow to use every device that the nodes have."""
    return config.parallel.dp == "auto"


def least_nodes(cluster: ClusterConfig) -> int:
    return cluster.min_nodes or cluster.nodes


def is_elastic(cluster: ClusterConfig) -> bool:
    return least_nodes(cluster) < cluster.nodes


def shrink_to(config: Config, ranks_per_node: int, nodes: int) -> Config | None:
    """The same run on fewer nodes, if the degrees and the global batch fit them.

    Only dp and sharding give way. Less sharding needs more memory, so it is tried last.
    """
    full = resolve_degrees(config.parallel, ranks_per_node * config.cluster.nodes)
    world = ranks_per_node * nodes
    copies, rest = divmod(world, full.pp * full.sep * full.mp)
    if rest:
        return None
    shardings = [size for size in range(1, copies + 1) if copies % size == 0]
    for sharding in sorted(shardings, key=lambda size: (size < full.sharding, abs(size - full.sharding))):
        degrees = {"parallel.dp": copies // sharding, "parallel.sharding": sharding}
        smaller = changed(config, degrees | {"cluster.nodes": nodes, "cluster.min_nodes": None})
        with suppress(RequestError):
            if not any(batch_problems(config, resolve_topology(smaller.parallel, world).degrees.data_parallel_size)):
                return smaller
    return None


def nodes_spanned(topology: Topology, kind: str, per_node: int) -> list[int]:
    """For each group of a kind, the number of nodes that it has ranks on. Nodes hold consecutive ranks."""
    return [len({rank // per_node for rank in group}) for group in topology.groups(kind)]


def placement_warnings(topology: Topology, per_node: int) -> list[str]:
    """Where the layout puts its most frequent collectives on the network between nodes."""
    spans = nodes_spanned(topology, "mp", per_node)
    crossing = [group for group, span in zip(topology.groups("mp"), spans, strict=True) if span > 1]
    if not crossing:
        return []
    mp = topology.degrees.mp
    if per_node % mp:
        fitting = max(n for n in range(1, min(mp, per_node) + 1) if per_node % n == 0)
        fix = f"use an mp that divides the {per_node} ranks of a node, such as parallel.mp={fitting}"
    else:
        fix = "put mp last in parallel.order"
    return [
        f"{len(crossing)} of {len(spans)} mp groups cross nodes, such as the one of ranks {crossing[0][0]} and "
        f"{crossing[0][-1]}; mp communicates in every layer, and the link between nodes is the slow one: {fix}"
    ]
