"""Which layers each stage has, and what each pp rank keeps."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise

from launcher import Shard
from launcher.toolkit import ModelPlan, RankLayout


def stage_layers(plan: ModelPlan, stages: int, counts: list[int] | None = None) -> list[range]:
    """The layers of each stage: `counts` of them, or those that make the costliest stage cheapest."""
    if counts:
        edges = tuple(accumulate(counts, initial=0))
    else:
        edges = _balanced_edges(tuple(plan.layer_costs), plan.first_cost, plan.last_cost, stages)
    return [range(start, stop) for start, stop in pairwise(edges)]


@lru_cache(maxsize=256)
def _balanced_edges(costs: tuple[int, ...], first_cost: int, last_cost: int, stages: int) -> tuple[int, ...]:
    layers = len(costs)
    if stages > layers:  # The checks refuse this.
        return (0, layers)
    # The cost of all that lies ahead of each edge. The embedding and the head go with the outer layers.
    total = list(accumulate(costs, initial=first_cost))
    total[0], total[-1] = 0, total[-1] + last_cost
    # best[n]: (largest cost, sum of squares, edges) of the first n layers in the stages so far.
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for stage in range(1, stages + 1):
        best = {
            stop: min(
                (max(worst, total[stop] - total[start]), squares + (total[stop] - total[start]) ** 2, (*edges, stop))
                for start, (worst, squares, edges) in best.items()
                if start < stop
            )
            for stop in range(stage, layers - (stages - stage) + 1)
        }
    return best[layers][2]


def holders(places: Iterable[int | str], layout: RankLayout) -> set[int]:
    """The pp ranks that hold a tensor. One that has no place is on all of them."""
    return {layout.rank_of_place[place] for place in places} or set(layout.stage_ranks)


def cut_by_pp(shard: Shard, layout: RankLayout) -> Shard | None:
    cut, index = layout.plan.tensors[shard.name], layout.at["pp"]
    ranks = holders(cut.get("place", ()), layout)
    if index not in ranks:
        return None
    if len(ranks) > 1 and not cut.get("buffer"):
        shard = shard.summed("pp")
    return shard.replicated(index == min(ranks))
