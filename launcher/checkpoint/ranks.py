"""What saving and loading share: the key of a held tensor, and agreement between ranks over a gloo group."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from launcher.checkpoint.manifest import WEIGHT, Key
from launcher.errors import RequestError, RunError
from launcher.shards import ShardedTensor

Value = TypeVar("Value")


def key_of(held: ShardedTensor) -> Key:
    return Key(WEIGHT if held.slot == "buffer" else held.slot, held.shard.name)


def gather(value: Value, group: ProcessGroup) -> list[Value]:
    """Every rank's value on the first rank, and nothing on the others."""
    values: list[Any] = [None] * group.size() if group.rank() == 0 else []
    dist.gather_object(value, values or None, group=group, group_dst=0)
    return values


def from_first(decide: Callable[[], Value], group: ProcessGroup) -> Value:
    """Run `decide` on the first rank. All ranks return its result, or raise its error."""
    outcome: list[Any] = [None, None]
    if group.rank() == 0:
        try:
            outcome[0] = decide()
        except (RequestError, RunError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]
