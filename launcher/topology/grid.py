"""The rank grid, and every group as a slice of it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from launcher.config.schema.parallel import ParallelConfig
from launcher.errors import Problem, RequestError, refuse
from launcher.topology.degrees import Degrees, resolve_degrees

GRID_AXES = ("dp", "pp", "sharding", "sep", "mp")
_ORDER_NAMES = (*GRID_AXES, "cp", "ep", "moe_sharding")

# A group is the ranks that agree on these coordinates.
_SHARED = {
    "dp": ("pp", "sharding", "sep", "mp"),
    "pp": ("dp", "sharding", "sep", "mp"),
    "sharding": ("dp", "pp", "sep", "mp"),
    "sep": ("dp", "pp", "sharding", "mp"),
    "mp": ("dp", "pp", "sharding", "sep"),
    "cp": ("dp", "pp", "cp_sharding", "sep", "mp"),
    "cp_sharding": ("dp", "pp", "cp", "sep", "mp"),
    "ep": ("dp", "pp", "moe_sharding"),
    "moe_sharding": ("dp", "pp", "ep"),
    "dp_sep": ("pp", "sharding", "mp"),
    "pp_mp": ("dp", "sharding", "sep"),
    "cp_mp": ("dp", "pp", "cp_sharding", "sep"),
    "check": ("dp",),
}
GROUP_KINDS = tuple(_SHARED)


class Topology:
    """Where each rank sits on each axis. Groups list their ranks in ascending order, as torch does."""

    def __init__(self, degrees: Degrees, order: Sequence[str] = GRID_AXES) -> None:
        refuse(_order_problems(degrees, list(order)))
        self.degrees = degrees
        self.order = tuple(order)
        self.world = degrees.world
        self._tables: dict[str, np.ndarray] = {}

    def coordinates(self, rank: int) -> dict[str, int]:
        """The rank's index on every axis, the carved ones included."""
        return {axis: int(indices[rank]) for axis, indices in self._indices.items()}

    def describe(self, rank: int) -> str:
        """The rank and its coordinates, such as `rank 5 (dp=1 mp=1)`."""
        at = self.coordinates(rank)
        where = " ".join(f"{axis}={at[axis]}" for axis, size in vars(self.degrees).items() if size > 1)
        return f"rank {rank} ({where})" if where else f"rank {rank}"

    def groups(self, kind: str) -> list[list[int]]:
        """All groups of a kind, ordered by their first rank."""
        return self._table(kind).tolist()

    def group_of(self, kind: str, rank: int) -> list[int]:
        """The group of a kind that holds `rank`."""
        table = self._table(kind)
        return table[(table == rank).any(axis=1)][0].tolist()

    def size(self, kind: str) -> int:
        return self._table(kind).shape[1]

    def data_parallel_rank(self, rank: int) -> int:
        """Which of the `degrees.data_parallel_size` slices of the global batch the rank reads."""
        at = self.coordinates(rank)
        return at["dp"] * self.degrees.cp_sharding + at["cp_sharding"]

    def pipeline_neighbours(self, rank: int) -> tuple[int, int]:
        """The previous and the next rank of the pipeline, which is a ring under interleaved schedules."""
        ring = self.group_of("pp", rank)
        index = ring.index(rank)
        return ring[index - 1], ring[(index + 1) % len(ring)]

    def _table(self, kind: str) -> np.ndarray:
        if kind not in self._tables:
            self._tables[kind] = _group_by([self._indices[axis] for axis in _SHARED[kind]])
        return self._tables[kind]

    @cached_property
    def _indices(self) -> dict[str, np.ndarray]:
        degrees, order = self.degrees, self.order
        sizes = {axis: getattr(degrees, axis) for axis in GRID_AXES}
        axes = [axis for axis in GRID_AXES if axis not in order] + [axis for axis in order if axis in GRID_AXES]
        split = _splits_sharding(degrees, order)
        if split:
            sizes |= {"outer": degrees.moe_sharding, "rest": degrees.sharding // degrees.moe_sharding}
            axes.remove("sharding")
            at = axes.index("pp")
            outer_first = "pp" in order and order.index("moe_sharding") < order.index("pp")
            axes[at : at + 1] = ["outer", "pp", "rest"] if outer_first else ["pp", "outer", "rest"]
        index = dict(zip(axes, np.indices([sizes[axis] for axis in axes]).reshape(len(axes), -1), strict=True))
        if split:
            index["sharding"] = index.pop("outer") * sizes["rest"] + index.pop("rest")
        index["cp_sharding"], index["cp"] = np.divmod(index["sharding"], degrees.cp)

        pools = _group_by([index["dp"], index["pp"]])
        place = np.empty(self.world, dtype=int)
        place[pools] = np.arange(pools.shape[1])
        if {"ep", "moe_sharding"} <= set(order) and order.index("ep") < order.index("moe_sharding"):
            index["ep"], index["moe_sharding"] = np.divmod(place, degrees.moe_sharding)
        else:
            index["moe_sharding"], index["ep"] = np.divmod(place, degrees.ep)
        return index


def resolve_topology(parallel: ParallelConfig, ranks: int | None = None) -> Topology:
    """The topology on `ranks` ranks; with None, on as many as the degrees need."""
    try:
        degrees = resolve_degrees(parallel, ranks)
    except RequestError as error:
        raise RequestError(*error.problems, *_order_problems(Degrees(), parallel.order)) from None
    return Topology(degrees, parallel.order)


def _group_by(coordinates: list[np.ndarray]) -> np.ndarray:
    key = np.ravel_multi_index(coordinates, [int(indices.max()) + 1 for indices in coordinates])
    table = np.argsort(key, kind="stable").reshape(len(np.unique(key)), -1)
    return table[np.argsort(table[:, 0])]


def _splits_sharding(degrees: Degrees, order: Sequence[str]) -> bool:
    return degrees.ep > 1 and "moe_sharding" in order


def _order_problems(degrees: Degrees, order: list[str]) -> Iterator[Problem]:
    key = "parallel.order"
    for axis in dict.fromkeys(order):
        if axis not in _ORDER_NAMES:
            yield Problem(key, f"{axis!r} is not an axis", f"choose from {', '.join(_ORDER_NAMES)}")
        elif order.count(axis) > 1:
            yield Problem(key, f"{axis} is named {order.count(axis)} times", "name each axis once")
    for axis in GRID_AXES:
        if axis not in order and getattr(degrees, axis) > 1:
            yield Problem(key, f"{axis}={getattr(degrees, axis)} has no place in the order", f"add {axis} to it")
    if _splits_sharding(degrees, order) and degrees.sharding % degrees.moe_sharding:
        yield Problem(
            key,
            f"naming moe_sharding splits sharding={degrees.sharding} by moe_sharding={degrees.moe_sharding}, "
            "which does not divide it",
            f"leave moe_sharding out of the order, or make ep a multiple of sep x mp = {degrees.sep * degrees.mp}",
        )
