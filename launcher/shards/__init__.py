"""Which part of which tensor a rank holds. Nothing here knows a parallelism by name."""

from launcher.shards.box import Box, even_ranges, flat_boxes
from launcher.shards.shard import Piece, Shard, ShardedTensor

__all__ = ["Box", "Piece", "Shard", "ShardedTensor", "even_ranges", "flat_boxes"]
