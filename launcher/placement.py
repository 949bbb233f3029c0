"""What a rank is told by whoever started it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class Placement:
    """A rank's place in the world and on its node, and the store through which it meets the others."""

    rank: int
    world: int
    local_rank: int
    local_world: int
    store: Store
