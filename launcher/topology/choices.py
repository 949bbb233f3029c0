"""Other degrees than those that were asked for: all that a search may try, and smaller ones that fit a laptop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import lcm

from launcher.topology.degrees import Degrees

Hazards = Callable[[int], set[str]]
"""From a number of ranks to what is difficult about sharing something out over them, such as uneven shares."""


def degrees_on(world: int, sizes: Mapping[str, Sequence[int]]) -> Iterator[Degrees]:
    """All degrees of `world` ranks in which each axis has one of its `sizes`."""
    for pp, sep, mp in product(sizes["pp"], sizes["sep"], sizes["mp"]):
        if world % (pp * sep * mp):
            continue
        for sharding, cp, ep in product(sizes["sharding"], sizes["cp"], sizes["ep"]):
            dp, rest = divmod(world, pp * sep * mp * sharding)
            if not rest and dp in sizes["dp"]:
                degrees = Degrees(dp, pp, sharding, sep, mp, cp, ep)
                if sharding % degrees.least_sharding == 0:
                    yield degrees


def smaller_degrees(degrees: Degrees, heads: Hazards, experts: Hazards, rows: Hazards, most_ranks: int) -> Degrees:
    """The least degrees with all the hazards of `degrees`. Plain replicas are dropped if that is too many ranks."""
    mp = _least(degrees.mp, heads)
    # sep shares out the heads that mp has left to a rank.
    sep = _least(degrees.sep, lambda ranks: heads(ranks * (degrees.mp if ranks == degrees.sep else mp)))
    small = Degrees(min(degrees.dp, 2), min(degrees.pp, 2), 1, sep, mp, min(degrees.cp, 2), _least(degrees.ep, experts))
    small = replace(small, sharding=lcm(small.least_sharding, _least(degrees.sharding, rows)))
    if degrees.cp_sharding > 1 and small.cp_sharding == 1 and small.world * 2 <= most_ranks:
        small = replace(small, sharding=2 * small.sharding)
    # Only a pipeline of three or more has a stage that neither embeds nor takes the loss.
    if degrees.pp > 2 and small.world // 2 * 3 <= most_ranks:
        small = replace(small, pp=3)
    return replace(small, dp=1) if small.world > most_ranks else small


def fitting_order(order: Sequence[str], degrees: Degrees) -> list[str]:
    """`order`, without the one name that smaller degrees may have no place for."""
    if degrees.ep > 1 and degrees.sharding % degrees.moe_sharding:
        return [axis for axis in order if axis != "moe_sharding"]
    return list(order)


def _least(degree: int, hazards: Hazards) -> int:
    return next((ranks for ranks in range(2, degree) if hazards(ranks) >= hazards(degree)), degree)
