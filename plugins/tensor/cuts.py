"""What each mp rank keeps of a tensor."""

from __future__ import annotations

from launcher import Config, Problem, Shard
from launcher.toolkit import Cut, Degrees, RankLayout, RequestError, is_in_layers, share_of_sections


def cut_by_mp(shard: Shard, layout: RankLayout) -> Shard | None:
    cut, index = layout.plan.tensors[shard.name], layout.at["mp"]
    if is_left_to_ep(cut, layout.degrees):
        return shard
    if "mp" in shard.split_over:
        if cut.keys() & {"sections", "first_rank_only"}:
            fix = "give its module the style replicated in model.plan.styles"
            raise RequestError(Problem("plugins", f"both mp and an earlier plugin split {shard.name}", fix))
        return shard
    if cut.get("first_rank_only"):
        return shard.split("mp") if index == 0 else None
    if "sections" in cut:
        share = share_of_sections(cut["sections"], layout.degrees.mp, index)
        shard = shard.select(cut["dim"], share.spans, share.borrowed).split("mp")
        return shard.summed("mp") if share.overlaps else shard
    by_sequence = layout.config.parallel.sequence_parallel and cut.get("by_sequence", is_in_layers(cut))
    if (cut.get("in_block") or by_sequence) and not cut.get("buffer"):
        shard = shard.summed("mp")
    return shard.replicated(index == 0)


def is_left_to_ep(cut: Cut, degrees: Degrees) -> bool:
    """ep is carved out of mp's ranks too, and then an expert is whole on its rank."""
    return bool(cut.get("expert")) and degrees.ep > 1


def may_drift(shard: Shard, layout: RankLayout) -> bool:
    """Whether every mp rank holds the tensor, and computes all of its gradient."""
    cut = layout.plan.tensors[shard.name]
    is_whole = shard.local_shape == shard.shape and not is_left_to_ep(cut, layout.degrees)
    return is_whole and "mp" not in shard.split_over | shard.summed_over


def copies_are_made_equal(config: Config, device_type: str) -> bool:
    """CPUs round alike on every rank. DeepSpeed's flat partitions end at other elements on each mp rank."""
    return device_type == "cuda" and config.engine.name == "torch"
