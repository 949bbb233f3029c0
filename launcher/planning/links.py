"""Which link each group's traffic takes, and how fast that is."""

from functools import lru_cache
from math import log2
from typing import NamedTuple

import numpy as np

from launcher.hardware import Hardware
from launcher.topology import Degrees, Topology

_POINT_TO_POINT, _ALL_TO_ALL = ("pp", "cp", "world"), ("sep", "ep")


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
    steps = 1 if kind in ("pp", "cp") else latency_steps(ranks)
    # On CPUs the ranks' own cores move the bytes.
    inside = (
        hardware.intra_node_gbps * 1e9 * (1 if hardware.device == "cuda" else min(1, hardware.share(ranks_per_node)))
    )
    if together == ranks:
        return Link("intra_node", ranks, inside, hardware.intra_node_microseconds * 1e-6 * steps)
    # A ring leaves a node through the network cards of all its ranks there.
    cards = 1 if kind in _POINT_TO_POINT else (ranks - 1) / (ranks - together) if kind in _ALL_TO_ALL else together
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
