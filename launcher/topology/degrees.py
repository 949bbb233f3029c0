"""Resolve each `auto` degree, and refuse degrees that do not fit each other or the ranks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import gcd, lcm, prod

from launcher.config.schema.parallel import ParallelConfig
from launcher.errors import Problem, RequestError

# Far above any cluster; a typo past it would only fill the memory with rank tables.
_MOST_RANKS = 2**20


@dataclass(frozen=True)
class Degrees:
    """The size of each axis."""

    dp: int = 1
    pp: int = 1
    sharding: int = 1
    sep: int = 1
    mp: int = 1
    cp: int = 1
    ep: int = 1

    @property
    def world(self) -> int:
        return self.dp * self.pp * self.sharding * self.sep * self.mp

    @property
    def cp_sharding(self) -> int:
        return self.sharding // self.cp

    @property
    def moe_sharding(self) -> int:
        return self.sharding * self.sep * self.mp // self.ep

    @property
    def data_parallel_size(self) -> int:
        """How many ranks read different samples."""
        return self.dp * self.cp_sharding

    readers = data_parallel_size
    """Its name in the first release."""

    @property
    def least_sharding(self) -> int:
        """The least that cp and ep can be carved out of."""
        return lcm(self.cp, self.ep // gcd(self.ep, self.sep * self.mp))

    def size(self, *axes: str) -> int:
        return prod(getattr(self, axis) for axis in axes)

    def group_size(self, kind: str) -> int:
        return self.size(kind) if hasattr(self, kind) else self.size(*kind.split("_"))

    def group_kind(self, axes: tuple[str, ...]) -> str:
        """The kind of group that spans `axes`."""
        return "_".join(axis for axis in axes if self.size(axis) > 1) or axes[0]

    def keeping(self, axes: Iterable[str]) -> "Degrees":
        """The fewest ranks on which `axes` have these degrees."""
        kept = Degrees(**{axis: self.size(axis) for axis in axes})
        return replace(kept, sharding=lcm(kept.sharding, kept.least_sharding))

    def __str__(self) -> str:
        return " ".join(f"{axis}={size}" for axis, size in vars(self).items() if size > 1) or "one process"


def nearest_multiples(value: int, unit: int) -> list[int]:
    """The positive multiples of `unit` just below and above `value`."""
    below = value // unit * unit
    return [multiple for multiple in (below, below + unit) if multiple]


def resolve_degrees(parallel: ParallelConfig, ranks: int | None = None) -> Degrees:
    """The degrees on `ranks` ranks; with None, on as many as they need."""
    replica = Degrees(1, parallel.pp, _sharding(parallel), parallel.sep, parallel.mp, parallel.cp, parallel.ep)
    dp = max(1, (ranks or 0) // replica.world) if parallel.dp == "auto" else int(parallel.dp)
    degrees = replace(replica, dp=dp)
    if (world := max(degrees.world, ranks or 0)) > _MOST_RANKS:
        fix = f"lower the degrees or cluster.nodes, to at most {_MOST_RANKS:,} ranks"
        raise RequestError(Problem("parallel", f"{degrees} asks for {world:,} ranks", fix))
    if ranks is not None and degrees.world != ranks:
        raise RequestError(_misfit(degrees, ranks, dp_is_auto=parallel.dp == "auto"))
    return degrees


def _sharding(parallel: ParallelConfig) -> int:
    cp, ep = parallel.cp, parallel.ep
    least = Degrees(sep=parallel.sep, mp=parallel.mp, cp=cp, ep=ep).least_sharding
    if parallel.sharding == "auto":
        return least
    sharding = int(parallel.sharding)
    if sharding % least == 0:
        return sharding
    pool = sharding * parallel.sep * parallel.mp
    problems = []
    for axis, degree, room, name in (("cp", cp, sharding, "sharding"), ("ep", ep, pool, "sharding x sep x mp")):
        if room % degree:
            shardings = " or ".join(map(str, nearest_multiples(sharding, least)))
            fitting = ", ".join(str(n) for n in range(1, min(room, _MOST_RANKS) + 1) if room % n == 0)
            problems.append(
                Problem(
                    f"parallel.{axis}",
                    f"{axis}={degree} is carved out of {name} = {room}, and does not divide it",
                    f"set parallel.sharding to {shardings} (or auto), or parallel.{axis} to one of {fitting}",
                )
            )
    raise RequestError(*problems)


def _misfit(degrees: Degrees, ranks: int, dp_is_auto: bool) -> Problem:
    needed = degrees.world // degrees.dp if dp_is_auto else degrees.world
    fixes = []
    for axis in ("dp", "sharding", "pp", "sep", "mp"):
        size = getattr(degrees, axis)
        if size == 1 and axis != "dp":
            continue
        others = (needed if dp_is_auto and axis != "dp" else degrees.world) // size
        sizes = [n for n in range(1, ranks + 1) if (ranks % (n * others) == 0 if dp_is_auto else n * others == ranks)]
        layouts = [replace(degrees, **{axis: n}) for n in sorted(sizes, key=lambda n: abs(n - size))]
        fitting = [layout for layout in layouts if layout.sharding % layout.least_sharding == 0]
        fixes += [f"parallel.{axis}={getattr(layout, axis)}" for layout in fitting[:1]]
    counts = nearest_multiples(ranks, needed) if dp_is_auto else [needed]
    fixes.append(f"{' or '.join(map(str, counts))} ranks (cluster.nodes x cluster.ranks_per_node)")
    shown = replace(degrees, dp=1) if dp_is_auto else degrees
    need = f"a multiple of {needed}" if dp_is_auto else needed
    return Problem("parallel", f"{shown} needs {need} ranks, and there are {ranks}", "use " + ", or ".join(fixes))
