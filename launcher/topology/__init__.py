"""Degrees and order -> rank lists."""

from launcher.topology.degrees import Degrees, resolve_degrees
from launcher.topology.grid import GROUP_KINDS, Topology, resolve_topology

__all__ = ["GROUP_KINDS", "Degrees", "Topology", "resolve_degrees", "resolve_topology"]
