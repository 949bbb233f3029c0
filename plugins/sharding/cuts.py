"""What a rank keeps of a parameter between steps: a run of rows, as under FSDP2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from launcher import Shard
from launcher.toolkit import RankLayout


def split_state(shard: Shard, layout: RankLayout) -> Shard:
    cut = layout.plan.tensors[shard.name]
    axis = layout.data_groups(cut).state_axis
    ranks, index = layout.degrees.size(axis), layout.at[axis]
    if not shard.local_shape:  # A single number cannot be split, so the first rank takes it.
        return replace(shard, pieces=()) if index else shard
    if ranks == 1:
        return shard
    dim = sharding_dim(shard.local_shape, bool(cut.get("expert")), ranks)
    length = shard.local_shape[dim]
    chunk = -(-length // ranks)
    return shard.select(dim, [range(length)[index * chunk : (index + 1) * chunk]])


def sharding_dim(local_shape: Sequence[int], is_expert: bool, ranks: int) -> int:
    """The dim that sharding splits. A rank may hold fewer experts than there are ranks to split them over."""
    return 1 if is_expert and local_shape[0] % ranks and local_shape[1] % ranks == 0 else 0


def weights_stay_whole(layout: RankLayout) -> bool:
    """With several microbatches, what a stage holds whole is all there at once, so freeing it would gain nothing."""
    return layout.microbatches > 1 and layout.config.parallel.sharding_stage < 3


def gradients_stay_whole(layout: RankLayout) -> bool:
    return layout.microbatches > 1 and layout.config.parallel.sharding_stage == 1
