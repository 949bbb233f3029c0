"""Which rank writes which chunk. DCP's planner spreads the chunks that several ranks hold over those ranks."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from launcher.checkpoint.dtypes import TORCH_NAME
from launcher.checkpoint.manifest import Chunk, Key, Shapes
from launcher.checkpoint.tiling import tiling_fault
from launcher.errors import RunError
from launcher.shards import Box


class _Item(WriteItem):
    def tensor_storage_size(self) -> int:
        """DCP would weigh a chunk as its whole tensor."""
        assert self.tensor_data
        return prod(self.tensor_data.chunk.sizes) * self.tensor_data.properties.dtype.itemsize


def write_item(name: str, dtype: str, shape: Sequence[int], box: Box) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.size))
    data = TensorWriteData(chunk, TensorProperties(getattr(torch, TORCH_NAME[dtype])), torch.Size(shape))
    return _Item(MetadataIndex(name, box.offset), WriteItemType.SHARD, tensor_data=data)


def plan_writes(shapes: Shapes, offers: Sequence[dict[Chunk, bool]]) -> list[list[Chunk]]:
    """Each rank offers the chunks that it holds, and says whether it owns them. Each element gets one writer."""
    # Replicas can be cut in different places, so the owners' chunks are the ones to be written.
    owned = {chunk for offer in offers for chunk, owner in offer.items() if owner}
    boxes: dict[Key, list[Box]] = defaultdict(list)
    for chunk in owned:
        boxes[chunk.key].append(chunk.box)
    for key, (_, shape) in shapes.items():
        if fault := tiling_fault(shape, boxes[key]):
            raise RunError(f"{key} cannot be saved, because the ranks' shards do not add up to it: {fault}")

    items = {c: write_item(f"{c.key.slot}/{c.key.name}", c.dtype, shapes[c.key][1], c.box) for c in owned}
    largest_first = [sorted(owned.intersection(offer), key=lambda c: (-c.nbytes, c)) for offer in offers]
    plans = [SavePlan([items[chunk] for chunk in chunks]) for chunks in largest_first]
    plans, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    chunk_at = {item.index: chunk for chunk, item in items.items()}
    return [[chunk_at[item.index] for item in plan.items] for plan in plans]
