"""Fill the ranks' state from a checkpoint of any layout. Each rank reads only the bytes that overlap its boxes."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.checkpoint import dtypes
from launcher.checkpoint.blobs import checksum
from launcher.checkpoint.folders import open_whole
from launcher.checkpoint.lazy import Part
from launcher.checkpoint.manifest import MANIFEST, Checkpoint, read_manifest
from launcher.checkpoint.ranks import from_first, gather, key_of
from launcher.disks import wait_to_see
from launcher.errors import Problem, RequestError
from launcher.shards import Box, ShardedTensor


def open_together(path: Path, group: ProcessGroup) -> Checkpoint:
    """Open a checkpoint on all ranks. Only the first looks at every file, and so says whether it is damaged."""
    opened: list[Checkpoint] = []

    def open_on_first() -> str:
        opened.append(open_whole(path))
        return opened[0].seal

    def is_the_same() -> bool:
        # On NFS, this node may still know the name as missing, or as a folder that has since been set aside.
        with suppress(RequestError):
            opened[:] = [read_manifest(path)]
        return bool(opened) and opened[0].seal == seal

    seal = from_first(open_on_first, group)
    with _failing_together(group):
        if not opened and not wait_to_see(path / MANIFEST, is_the_same):
            cause = f"rank {group.rank()} cannot read the checkpoint that rank 0 sees there"
            raise RequestError(Problem(str(path), cause, "keep it on a file system that all nodes share"))
    return opened[0]


def load(checkpoint: Checkpoint, state: Sequence[ShardedTensor], group: ProcessGroup) -> None:
    """Fill `state` in place, over a gloo `group`. If any byte that any rank uses is damaged, all raise DamageError."""
    with _failing_together(group):
        for held in state:
            _fill(checkpoint, held)
        for header in checkpoint.headers[group.rank() :: group.size()]:
            header.verify()


def _fill(checkpoint: Checkpoint, held: ShardedTensor) -> None:
    key = key_of(held)
    stored = checkpoint.tensors.get(key)
    if stored is None or stored.shape != held.shard.shape:
        found = f"has the shape {list(stored.shape)}, not {list(held.shard.shape)}" if stored else "is not in it"
        raise RequestError(Problem(str(checkpoint.path), f"{key} {found}", "resume with the model that was saved"))
    phase = zlib.crc32(str(key).encode()) / 2**32
    for piece, view in held.shard.views(held.tensor.detach()):
        for index in stored.touching(piece.box):
            chunk = stored.parts[index]
            if (common := chunk.box.intersect(piece.box)) is None:
                continue
            part = chunk.cut(common, piece.box)
            _read(part, stored.dtype, view[part.box.slices])
            # A chunk that is read in parts is verified by one rank: the owner of an element on its diagonal. That
            # element moves from chunk to chunk and from tensor to tensor, which shares the work out with no message.
            element = _on_diagonal(chunk.box, (phase + index / len(stored.parts)) % 1)
            if common != chunk.box and piece.owned and common.intersect(element):
                chunk.blob.verify()


def _on_diagonal(box: Box, fraction: float) -> Box:
    steps = [min(length - 1, int(fraction * length)) for length in box.size]
    return Box(box.moved(steps).offset, (1,) * len(steps))


def _read(part: Part, dtype: str, target: Tensor) -> None:
    in_place = target.is_cpu and target.is_contiguous() and dtypes.dtype_of(target) == dtype
    raw = dtypes.to_raw(target) if in_place else dtypes.empty(part.box.size, dtype)
    part.read(raw)
    if not in_place:
        target.copy_(dtypes.to_torch(raw, dtype))
    if raw.nbytes == part.blob.nbytes and checksum(raw.reshape(-1)) != part.blob.xxh3:
        raise part.blob.mismatch()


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
