"""Degrees and order -> rank lists."""

from launcher.topology.degrees import Degrees, resolve_degrees
from launcher.topology.grid import GROUP_KINDS, Topology, resolve_topology
from launcher.topology.nodes import placement_warnings, requested_ranks

__all__ = [
    "GROUP_KINDS",
    "Degrees",
    "Topology",
    "placement_warnings",
    "requested_ranks",
    "resolve_degrees",
    "resolve_topology",
]
