"""Fill the ranks' state from a checkpoint of any layout. Each rank reads only the bytes that overlap its boxes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.checkpoint import dtypes
from launcher.checkpoint.blobs import Blob, checksum
from launcher.checkpoint.lazy import Part
from launcher.checkpoint.manifest import Checkpoint, read_manifest
from launcher.checkpoint.ranks import from_first, gather, key_of
from launcher.errors import Problem, RequestError
from launcher.shards import ShardedTensor

_UNREAD, _READ_IN_PART, _VERIFIED = range(3)


def open_together(path: Path, group: ProcessGroup) -> Checkpoint:
    """Open a checkpoint on all ranks. Only the first looks at every file."""
    with _failing_together(group):
        checkpoint = read_manifest(path)
        if group.rank() == 0:
            checkpoint.check_files()
    return checkpoint


def load(checkpoint: Checkpoint, state: Sequence[ShardedTensor], group: ProcessGroup) -> None:
    """Fill `state` in place, over a gloo `group`. If any byte that any rank uses is damaged, all raise DamageError."""
    blobs = checkpoint.blobs()
    status = dict.fromkeys(blobs, _UNREAD) | dict.fromkeys(checkpoint.headers, _READ_IN_PART)
    with _failing_together(group):
        for held in state:
            for blob, outcome in _fill(checkpoint, held):
                status[blob] = max(status[blob], outcome)

    # A chunk that no rank read whole is still unverified, so the ranks share those out.
    overall = torch.from_numpy(np.array([status[blob] for blob in blobs], np.uint8))
    dist.all_reduce(overall, dist.ReduceOp.MAX, group=group)
    left = [blob for blob, outcome in zip(blobs, overall.tolist(), strict=True) if outcome == _READ_IN_PART]
    with _failing_together(group):
        for blob in sorted(left, key=lambda blob: -blob.nbytes)[group.rank() :: group.size()]:
            blob.verify()


def _fill(checkpoint: Checkpoint, held: ShardedTensor) -> Iterable[tuple[Blob, int]]:
    key = key_of(held)
    stored = checkpoint.tensors.get(key)
    if stored is None or stored.shape != held.shard.shape:
        found = f"has the shape {list(stored.shape)}, not {list(held.shard.shape)}" if stored else "is not in it"
        raise RequestError(Problem(str(checkpoint.path), f"{key} {found}", "resume with the model that was saved"))
    for piece, view in held.shard.views(held.tensor.detach()):
        for part in stored.window(piece.box).parts:
            yield part.blob, _read(part, stored.dtype, view[part.box.slices])


def _read(part: Part, dtype: str, target: Tensor) -> int:
    in_place = target.is_cpu and target.is_contiguous() and dtypes.dtype_of(target) == dtype
    raw = dtypes.to_raw(target) if in_place else dtypes.empty(part.box.size, dtype)
    part.read(raw)
    if not in_place:
        target.copy_(dtypes.to_torch(raw, dtype))
    if raw.nbytes < part.blob.nbytes:
        return _READ_IN_PART
    if checksum(raw.reshape(-1)) != part.blob.xxh3:
        raise part.blob.mismatch()
    return _VERIFIED


@contextmanager
def _failing_together(group: ProcessGroup) -> Iterator[None]:
    """If the block raises a `RequestError` on any rank, all ranks raise that of the lowest such rank."""
    error = None
    try:
        yield
    except RequestError as caught:
        error = caught
    errors = gather(error, group)
    if first := from_first(lambda: next(filter(None, errors), None), group):
        raise first
