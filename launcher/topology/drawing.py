"""The rank grid by node, and the groups, as plain text."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from launcher.tables import plural
from launcher.topology.grid import GROUP_KINDS, Topology
from launcher.topology.nodes import nodes_spanned

_Item = TypeVar("_Item")
_RANKS_IN_A_ROW = 16


def draw(topology: Topology, per_node: int, whole: bool = False) -> str:
    """Unless `whole`, the middle of each long list is left out."""
    nodes = topology.world // per_node
    lines = [f"{plural(topology.world, 'rank')} on {plural(nodes, 'node')}: {topology.degrees}"]
    lines += [f"order: {', '.join(topology.order)} (last fastest)", ""]
    rows = [
        range(start, min(start + _RANKS_IN_A_ROW, first + per_node))
        for first in range(0, topology.world, per_node)
        for start in range(first, first + per_node, _RANKS_IN_A_ROW)
    ]
    lines += _abridged(rows, lambda row: _draw_row(topology, row, per_node), None if whole else 8, "...\n")
    lines += _group_table(topology, per_node, whole)
    return "\n".join(lines).rstrip()


def _draw_row(topology: Topology, ranks: range, per_node: int) -> str:
    places = [{"rank": rank} | topology.coordinates(rank) for rank in ranks]
    axes = ["rank", *(axis for axis, size in vars(topology.degrees).items() if size > 1)]
    width = len(str(topology.world - 1)) + 2
    lines = [f"  {axis:<9}" + "".join(f"{place[axis]:>{width}}" for place in places) for axis in axes]
    return "\n".join([f"node {ranks[0] // per_node}", *lines, ""])


def _group_table(topology: Topology, per_node: int, whole: bool) -> Iterator[str]:
    def draw_group(ranks: list[int]) -> str:
        return "[" + ",".join(_abridged(ranks, str, None if whole else 8, "...")) + "]"

    kinds = [kind for kind in GROUP_KINDS if topology.size(kind) > 1 and (whole or _is_distinct(topology, kind))]
    if kinds:
        yield f"{'group':<13}{'size':>6}{'count':>7}{'nodes':>7}  ranks"
    for kind in kinds:
        groups, size = topology.groups(kind), topology.size(kind)
        most = 8 if size <= 2 else 4
        listed = " ".join(_abridged(groups, draw_group, None if whole else most, "..."))
        yield f"{kind:<13}{size:>6}{len(groups):>7}{max(nodes_spanned(topology, kind, per_node)):>7}  {listed}"


def _is_distinct(topology: Topology, kind: str) -> bool:
    """False for a carved or fused kind that this layout makes the same as a plain one."""
    needs = {"cp_sharding": "cp", "moe_sharding": "ep", "dp_sep": "dp sep", "pp_mp": "pp mp", "cp_mp": "cp mp"}
    return all(getattr(topology.degrees, axis) > 1 for axis in (needs | {"check": "dp"}).get(kind, "").split())


def _abridged(items: Sequence[_Item], show: Callable[[_Item], str], most: int | None, gap: str) -> list[str]:
    if most is None or len(items) <= most:
        return [show(item) for item in items]
    return [show(items[0]), show(items[1]), gap, show(items[-1])]
