"""Which link each group's traffic takes, and how fast that is."""

from __future__ import annotations

from functools import lru_cache
from math import log2
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from launcher.topology import Degrees, Topology
from launcher.topology.axes import traffic_of

if TYPE_CHECKING:
    from launcher.hardware import Hardware


class Link(NamedTuple):
    name: str
    """`intra_node` or `inter_node`."""
    ranks: int
    bytes_per_second: float
    latency: float

    def seconds(self, calls: float, sent_bytes: float) -> float:
        return calls * self.latency + sent_bytes / self.bytes_per_second


@lru_cache(maxsize=2**15)
def find_link(hardware: Hardware, degrees: Degrees, order: tuple[str, ...], ranks_per_node: int, kind: str) -> Link:
    """That of the kind's most scattered group, since the others wait for it."""
    ranks, together = (degrees.world, ranks_per_node)
    if kind != "world":
        ranks, together = spread(_topology(degrees, order), kind, ranks_per_node)
    is_point_to_point = traffic_of(kind) in ("ring", "neighbours")
    steps = 1 if is_point_to_point else latency_steps(ranks)
    # On CPUs the ranks' own cores move the bytes.
    inside = (
        hardware.intra_node_gbps * 1e9 * (1 if hardware.device == "cuda" else min(1, hardware.share(ranks_per_node)))
    )
    if together == ranks:
        return Link("intra_node", ranks, inside, hardware.intra_node_microseconds * 1e-6 * steps)
    cards: float = together  # A collective leaves a node through the network cards of all its ranks there.
    if is_point_to_point or kind == "world":
        cards = 1
    elif traffic_of(kind) == "all_to_all":
        cards = (ranks - 1) / (ranks - together)
    across = min(inside, hardware.inter_node_gbps * 1e9 * cards)
    return Link("inter_node", ranks, across, hardware.inter_node_microseconds * 1e-6 * steps)


def latency_steps(ranks: int) -> float:
    """How a collective's latency grows with its ranks: as the depth of a tree."""
    return max(1.0, log2(ranks))


def spread(topology: Topology, kind: str, ranks_per_node: int) -> tuple[int, int]:
    """The size of a kind's groups, and how many of its ranks the most scattered one has on each of its nodes."""
    nodes = np.asarray(topology.groups(kind)) // ranks_per_node
    spanned = 1 + int((np.diff(nodes, axis=1) != 0).sum(axis=1).max())
    return nodes.shape[1], max(1, nodes.shape[1] // spanned)


_topology = lru_cache(maxsize=8)(Topology)
