"""How many ranks each node runs, and the degrees on fewer nodes than were asked for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.config import Config
from launcher.config.checks import batch_problems
from launcher.config.schema.cluster import ClusterConfig
from launcher.errors import Problem, RequestError
from launcher.jobs.checked_data import CheckedData
from launcher.topology import Topology, requested_ranks, resolve_degrees, resolve_topology


@dataclass(frozen=True)
class Layout:
    """The request on all of `cluster.nodes`, and on fewer."""

    config: Config
    ranks_per_node: int
    data: CheckedData | None = None
    """As the checks before launch found it."""

    @property
    def least_nodes(self) -> int:
        return self.config.cluster.min_nodes or self.config.cluster.nodes

    def topology(self, world: int | None = None) -> Topology:
        if world is None:
            return resolve_topology(self.config.parallel, self.ranks_per_node * self.config.cluster.nodes)
        return resolve_topology(self.config_on(world).parallel, world)

    def describe(self, rank: int, world: int) -> str:
        return self.topology(world).describe(rank)

    def usable(self, nodes: int) -> int:
        """The most nodes, up to `nodes`, that the degrees and the global batch fit. The rest stay spare."""
        return next((count for count in range(nodes, 0, -1) if any(self._refits(count * self.ranks_per_node))), 0)

    def config_on(self, world: int) -> Config:
        return self.config if world == self.ranks_per_node * self.config.cluster.nodes else next(self._refits(world))

    def _refits(self, world: int) -> Iterator[Config]:
        """Only dp and sharding give way. Less sharding needs more memory, so that comes last."""
        full = self.topology().degrees
        copies, rest = divmod(world, full.pp * full.sep * full.mp)
        shardings = [size for size in range(1, copies + 1) if copies % size == 0 and not rest]
        for sharding in sorted(shardings, key=lambda size: (size < full.sharding, abs(size - full.sharding))):
            parallel = replace(self.config.parallel, dp=copies // sharding, sharding=sharding)
            with suppress(RequestError):
                if not any(batch_problems(self.config, resolve_topology(parallel, world).degrees.data_parallel_size)):
                    cluster = replace(self.config.cluster, nodes=world // self.ranks_per_node, min_nodes=None)
                    yield replace(self.config, parallel=parallel, cluster=cluster)


def layout_here(config: Config) -> Layout:
    """For nodes with the devices of this one."""
    from launcher.comm.device import count_ranks

    return _layout(config, count_ranks(config))


def layout_elsewhere(config: Config) -> Layout:
    """For nodes that this one cannot see, from what the config says of them."""
    cluster = config.cluster
    gpus = 0 if cluster.device == "cpu" else cluster.gpus_per_node or 0
    layout = _layout(config, requested_ranks(config))
    if 0 < gpus < layout.ranks_per_node and cluster.backend != "gloo":
        cause = f"{layout.ranks_per_node} ranks on a node need as many GPUs under NCCL, and it asks for {gpus}"
        fix = "ask for more, or use cluster.device=cpu, or cluster.backend=gloo to let ranks share a GPU"
        raise RequestError(Problem("cluster.gpus_per_node", cause, fix))
    return layout


def _layout(config: Config, world: int | None) -> Layout:
    return Layout(config, (world or resolve_degrees(config.parallel).world) // config.cluster.nodes)


def layout_problems(layout: Layout) -> Iterator[Problem]:
    topology, cluster = layout.topology(), layout.config.cluster
    misfits = list(batch_problems(layout.config, topology.degrees.data_parallel_size))
    yield from misfits
    if layout.least_nodes > cluster.nodes:
        cause = f"{layout.least_nodes} is above cluster.nodes, {cluster.nodes}"
        yield Problem("cluster.min_nodes", cause, "make cluster.nodes the most that the run may use")
    elif not misfits and not layout.usable(layout.least_nodes):
        least = next(count for count in range(1, cluster.nodes + 1) if layout.usable(count))
        cause = f"{topology.degrees} with its global batch cannot shrink to {layout.least_nodes} node(s)"
        yield Problem("cluster.min_nodes", cause, f"use cluster.min_nodes={least}; only dp and sharding shrink")


def rendezvous_address(cluster: ClusterConfig) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+))(?::(\d+))?", cluster.rendezvous or "")
    if not match or not 0 < int(match[3] or 1) < 65536:
        cause = f"{cluster.rendezvous!r} is not an address"
        raise RequestError(Problem("cluster.rendezvous", cause, "write HOST:PORT, as in node1:29400"))
    return match[1] or match[2], int(match[3] or 29400)
