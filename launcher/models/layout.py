"""The arithmetic of who holds what. It needs no model and no torch, so plugins and offline tools share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NotRequired, TypedDict

from launcher.config.schema.parallel import ParallelConfig
from launcher.shards import Shard, even_ranges
from launcher.topology import Degrees, Topology

FIRST, LAST = "first", "last"


class Section(TypedDict):
    """A run of `units` equal slices along the cut dim, such as the key heads of a fused weight."""

    units: int
    width: int
    queries: NotRequired[int]
    """For key/value heads: the query heads that they serve, and follow."""


class Cut(TypedDict, total=False):
    """How one tensor is cut, whatever the degrees."""

    place: list[int | str]
    """Layer indices, `first` or `last`: the stages that hold it. Without a place, all do."""
    dim: int
    sections: list[Section]
    """What mp splits along `dim`."""
    first_rank_only: bool
    """The bias of a row-split linear, which must be added once."""
    in_block: bool
    """Whole on every mp rank, but used on that rank's heads or width only."""
    by_sequence: bool
    """Whether sequence parallelism uses it on a rank's tokens only. Default: if it is in a layer."""
    expert: bool
    buffer: bool
    frozen: bool
    fp32_under: list[str]
    """The 16-bit types, by torch's names, under which the model's class keeps it in fp32."""
    in_by_out: bool
    """For a LoRA adapter: the weight that it adapts is stored [in, out]."""


class Cuts(TypedDict):
    tensors: dict[str, Cut]
    layer_costs: list[int]
    first_cost: int
    last_cost: int


def stays_fp32(cut: Mapping[str, Any], dtype: object) -> bool:
    """Whether the tensor is kept in fp32 where the model has `dtype`, which is a torch type or its name."""
    return str(dtype).removeprefix("torch.") in cut.get("fp32_under", ())


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and the key/value heads that serve them."""

    queries: range
    group: int
    """Query heads to a key/value head in the whole set."""

    @property
    def keys(self) -> range:
        first = self.queries.start // self.group
        return range(first, self.queries[-1] // self.group + 1 if self.queries else first)

    @property
    def key_of_query(self) -> list[int] | None:
        """The local key/value head of each query head, or None if each serves equally many."""
        index = [query // self.group - self.keys.start for query in self.queries]
        return None if len({index.count(key) for key in index}) <= 1 else index


def partition_heads(queries: int, keys: int, ranks: int) -> list[HeadShare]:
    return [HeadShare(span, queries // keys) for span in even_ranges(queries, ranks)]


def cut_by_mp(shard: Shard, cut: Cut, degrees: Degrees, index: int, sequence_parallel: bool) -> Shard | None:
    """What mp rank `index` keeps; None if nothing."""
    if degrees.mp == 1 or (cut.get("expert") and degrees.ep > 1):
        return shard
    if cut.get("first_rank_only"):
        return shard if index == 0 else None
    if "sections" not in cut:
        in_layer = any(isinstance(place, int) for place in cut.get("place", ()))
        by_sequence = sequence_parallel and cut.get("by_sequence", in_layer)
        partial = not cut.get("buffer") and (cut.get("in_block") or by_sequence)
        return (shard.summed("mp") if partial else shard).replicated(index == 0)
    spans, borrowed, start = [], [], 0
    for section in cut["sections"]:
        units, width = section["units"], section["width"]
        if "queries" in section:
            shares = [share.keys for share in partition_heads(section["queries"], units, degrees.mp)]
        else:
            shares = even_ranges(units, degrees.mp)
        if sum(map(len, shares)) > units:
            shard = shard.summed("mp")
        mine = shares[index]
        owned_from = max(mine.start, shares[index - 1].stop if index else 0)
        theirs, own = (
            range(start + a * width, start + b * width) for a, b in pairwise((mine.start, owned_from, mine.stop))
        )
        spans += [span for span in (theirs, own) if span]
        borrowed.append(theirs)
        start += units * width
    return shard.select(cut["dim"], spans, borrowed)


def cut_by_ep(shard: Shard, ep: int, index: int) -> Shard:
    return shard.select(0, [even_ranges(shard.shape[0], ep)[index]])


def stage_ranks(parallel: ParallelConfig) -> list[int]:
    """The pp index that runs each pipeline stage."""
    ranks = list(range(parallel.pp))
    if parallel.pp == 1 or parallel.schedule in ("gpipe", "1f1b"):
        return ranks
    return ranks * parallel.stages_per_rank if parallel.schedule == "interleaved" else ranks + ranks[::-1]


def stage_layers(cuts: Cuts, parallel: ParallelConfig) -> list[range]:
    """The layers of each stage: the user's, or those that make the costliest stage cheapest."""
    stages = len(stage_ranks(parallel))
    if stages > 1 and parallel.stage_layers:
        return [range(*edges) for edges in pairwise(accumulate(parallel.stage_layers, initial=0))]
    layers = len(cuts["layer_costs"])
    if stages == 1:
        return [range(layers)]
    total = list(accumulate(cuts["layer_costs"], initial=cuts["first_cost"]))
    total[0], total[-1] = 0, total[-1] + cuts["last_cost"]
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
    return [range(*edges) for edges in pairwise(best[layers][2])]


def recomputed_layers(cuts: Cuts, parallel: ParallelConfig, recompute: bool | int | str) -> list[int]:
    """The layers that `train.recompute` runs again: all, none, or the first so many of each stage."""
    if isinstance(recompute, bool | str):
        return list(range(len(cuts["layer_costs"]))) if recompute else []
    return [layer for stage in stage_layers(cuts, parallel) for layer in stage[:recompute]]


def cut_by_pp(shard: Shard, cut: Cut, layers: Sequence[range], ranks: Sequence[int], index: int) -> Shard | None:
    """What pp rank `index` keeps, where stage s has `layers[s]` and runs on `ranks[s]`; None if nothing."""
    rank_of: dict[int | str, int] = {layer: rank for span, rank in zip(layers, ranks, strict=True) for layer in span}
    rank_of |= {FIRST: ranks[0], LAST: ranks[-1]}
    holders = {rank_of[place] for place in cut.get("place", ())} or set(ranks)
    if index not in holders:
        return None
    partial = len(holders) > 1 and not cut.get("buffer")
    return (shard.summed("pp") if partial else shard).replicated(index == min(holders))


def sharding_dim(local_shape: Sequence[int], is_expert: bool, ranks: int) -> int:
    """The dim that sharding splits. A rank may hold fewer experts than there are ranks to split them over."""
    return 1 if is_expert and local_shape[0] % ranks and local_shape[1] % ranks == 0 else 0


def data_axes(cut: Cut, degrees: Degrees) -> tuple[str, tuple[str, ...]]:
    """The axis that shards a tensor's state, and the axes that replicate those shards."""
    return ("moe_sharding", ("dp",)) if cut.get("expert") and degrees.ep > 1 else ("sharding", ("dp", "sep"))


def cut_by_data(shard: Shard, cut: Cut, degrees: Degrees, at: Mapping[str, int]) -> Shard:
    """What a rank keeps among those that hold the same weights for different tokens."""
    axis, replicas = data_axes(cut, degrees)
    ranks = getattr(degrees, axis)
    if cut.get("buffer"):
        replicas += (axis,)
    elif not shard.local_shape:  # A single number cannot be split, so the first rank takes it.
        shard = replace(shard, pieces=()) if at[axis] else shard
    elif ranks > 1:
        dim = sharding_dim(shard.local_shape, bool(cut.get("expert")), ranks)
        length = shard.local_shape[dim]
        chunk = -(-length // ranks)
        shard = shard.select(dim, [range(length)[at[axis] * chunk : (at[axis] + 1) * chunk]])
    return shard.replicated(not any(at[replica] for replica in replicas))


def shards_of(
    cuts: Any, shapes: Mapping[str, Sequence[int]], parallel: ParallelConfig, topology: Topology, rank: int
) -> list[Shard]:
    """The shards that `rank` holds under the torch engine."""
    degrees, at = topology.degrees, topology.coordinates(rank)
    layers, ranks = stage_layers(cuts, parallel), stage_ranks(parallel)
    shards = []
    for name, shape in shapes.items():
        cut = cuts["tensors"][name]
        shard = cut_by_pp(Shard.whole(name, shape), cut, layers, ranks, at["pp"])
        shard = shard and cut_by_mp(shard, cut, degrees, at["mp"], parallel.sequence_parallel)
        if shard and cut.get("expert") and degrees.ep > 1:
            shard = cut_by_ep(shard, degrees.ep, at["ep"])
        if shard:
            shards.append(cut_by_data(shard, cut, degrees, at))
    return shards
