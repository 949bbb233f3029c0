"""Export a stock torch.distributed.checkpoint folder, through DCP's own writer, a batch of chunks at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from launcher.checkpoint.casting import cast_weights
from launcher.checkpoint.dtypes import ITEMSIZE, TORCH_NAME, to_torch
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import WEIGHT, Checkpoint
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import slabs
from launcher.shards import Box

_MOST_CHUNK_BYTES = 64 << 20


class _Planner(DefaultSavePlanner):
    def __init__(self, resolve: Callable[[WriteItem], torch.Tensor]) -> None:
        super().__init__(flatten_state_dict=False)
        self._resolve = resolve

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._resolve(write_item)


class _Item(WriteItem):
    def tensor_storage_size(self) -> int:
        """DCP would weigh a chunk as its whole tensor."""
        assert self.tensor_data
        return prod(self.tensor_data.chunk.sizes) * self.tensor_data.properties.dtype.itemsize


def _write_item(name: str, dtype: str, shape: Sequence[int], box: Box) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.size))
    data = TensorWriteData(chunk, TensorProperties(getattr(torch, TORCH_NAME[dtype])), torch.Size(shape))
    return _Item(MetadataIndex(name, box.offset), WriteItemType.SHARD, tensor_data=data)


def export_dcp(source: Checkpoint, folder: Path, dtype: str | None, weights_only: bool, stream: Stream) -> None:
    """Keys are those of `{**model.state_dict(), "optimizer": {"state": {NAME: {SLOT: ...}}}}`."""
    tensors: dict[tuple[str, ...], LazyTensor] = {}
    weights = cast_weights(source.weights, dtype, source.metadata.cuts)
    for key, tensor in source.tensors.items():
        if key.slot == WEIGHT:
            tensors[(key.name,)] = weights[key.name]
        elif not weights_only:
            tensors["optimizer", "state", key.name, key.slot] = tensor
    tensors |= {(alias,): tensors[(stored,)] for alias, stored in source.metadata.aliases.items()}
    # torch's Adam keeps a `step` tensor for each parameter, where a checkpoint has one counter for all.
    steps = {(*path[:-1], "step") for path in tensors if path[-1] == "exp_avg" and len(path) > 1} - tensors.keys()
    by_key = {".".join(path): tensor for path, tensor in tensors.items()}

    def resolve(item: WriteItem) -> torch.Tensor:
        if item.index.fqn not in by_key:
            return torch.tensor(float(source.metadata.counters.get("optimizer_step", source.step)))
        assert item.tensor_data
        chunk = item.tensor_data.chunk
        window = by_key[item.index.fqn].window(Box(tuple(chunk.offsets), tuple(chunk.sizes)))
        stream.advance(window.nbytes)
        return to_torch(stream.read(item.index.fqn, window), window.dtype)

    # DCP keeps all of a file's chunks in memory until it closes the file, and copies one while writing it.
    limit = min(_MOST_CHUNK_BYTES, stream.memory // 8)
    items = [
        _write_item(key, tensor.dtype, tensor.shape, box)
        for key, tensor in by_key.items()
        for box in slabs(Box.whole(tensor.shape), limit // max(4, ITEMSIZE[tensor.dtype]))
    ]
    items += [_write_item(".".join(path), "F32", (), Box((), ())) for path in sorted(steps)]
    stream.expect(sum(tensor.nbytes for tensor in by_key.values()))
    planner, writer = _Planner(resolve), FileSystemWriter(folder, sync_files=False)
    plans, metadata = planner.create_global_plan(list(_batches(items, limit)))
    for empty in by_key.keys() - metadata.state_dict_metadata.keys():
        properties = TensorProperties(getattr(torch, TORCH_NAME[by_key[empty].dtype]))
        metadata.state_dict_metadata[empty] = TensorStorageMetadata(properties, torch.Size(by_key[empty].shape), [])
    writer.set_up_storage_writer(is_coordinator=True)
    results = [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)]
    writer.finish(replace(metadata, planner_data={".".join(path): path for path in (*tensors, *steps)}), results)


def _batches(items: list[WriteItem], limit: int) -> Iterator[SavePlan]:
    batch: list[WriteItem] = []
    nbytes = 0
    for item in items:
        batch.append(item)
        nbytes += item.tensor_storage_size() or 0
        if nbytes >= limit:
            yield SavePlan(batch)
            batch, nbytes = [], 0
    if batch:
        yield SavePlan(batch)
