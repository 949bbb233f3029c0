"""Which part of which tensor a rank holds. Nothing here knows a parallelism by name."""

from launcher.shards.box import Box, even_ranges, flat_boxes
from launcher.shards.shard import Held, Piece, Shard

__all__ = ["Box", "Held", "Piece", "Shard", "even_ranges", "flat_boxes"]
