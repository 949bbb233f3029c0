"""Save the ranks' state: each writes its own files, and the first rank publishes the folder when all are on disk."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from math import prod
from pathlib import Path
from secrets import token_hex
from threading import Thread
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.checkpoint.dtypes import ITEMSIZE, dtype_of, to_raw
from launcher.checkpoint.folders import UNFINISHED, publish
from launcher.checkpoint.linking import link_if_same
from launcher.checkpoint.manifest import (
    Chunk,
    FileRecord,
    Index,
    Key,
    Metadata,
    Shapes,
    ShardFile,
    chunks_of,
    write_manifest,
)
from launcher.checkpoint.ranks import from_first, gather, key_of
from launcher.checkpoint.safetensors_file import write_at
from launcher.checkpoint.snapshot import allocate_snapshot
from launcher.checkpoint.writers import Holding, Share, files_of, make_offer, plan_writes
from launcher.disks import wait_to_see
from launcher.errors import RunError
from launcher.shards import Box, ShardedTensor

Outcome = FileRecord | str
"""A file that is on disk, or why it could not be written."""


class Saver:
    """Writes checkpoints of one layout into a run's checkpoints folder. All ranks make the same calls."""

    def __init__(
        self,
        folder: Path,
        state: Sequence[ShardedTensor],
        group: ProcessGroup,
        keep: int | None = None,
        damaged: Collection[Path] = (),
        frozen: Collection[str] = (),
    ) -> None:
        """`group` is a gloo group that nothing else uses, since a background thread talks over it.

        The weights that are named in `frozen` are stored once for all checkpoints, for as long as they stay the same.
        """
        self._folder, self._group, self._keep, self._damaged = folder, group, keep, set(damaged)
        self._index = Index({}, {}, [])
        """Only the first rank knows it."""
        self.seconds = 0.0
        """How long the last save took to write."""
        self._mine = self._plan(state, frozen)
        # The folder names hold a random id, so that ranks left over from a killed attempt cannot write into ours.
        self._attempt = from_first(lambda: token_hex(4), group)
        self._snapshot: dict[Chunk, Tensor] = {}
        self._pending: Future[None] | None = None

    @property
    def nbytes(self) -> int:
        """Of a checkpoint's tensors. Only the first rank knows it."""
        return sum(prod(shape) * ITEMSIZE[dtype] for dtype, shape in self._index.shapes.values())

    def save(self, state: Sequence[ShardedTensor], metadata: Metadata, background: bool = False) -> None:
        """In the background, this returns once the state is copied to host memory. Otherwise it makes no copy."""
        self.wait()
        views = self._views(state)
        if not background:
            self._write(views, metadata)
            return
        self._copy_to_host(views)
        self._pending = Future()
        Thread(target=self._write_snapshot, args=(metadata, self._pending), name="checkpoint", daemon=True).start()

    def reserve(self, state: Sequence[ShardedTensor]) -> None:
        """Take the host memory for background saves now, so that a run which lacks it fails before it has trained."""
        self._snapshot = self._snapshot or allocate_snapshot(self._views(state))

    def wait(self) -> None:
        """Wait for the save in the background, and raise its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def poll(self) -> None:
        """Raise the error of a background save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def linger(self, seconds: float) -> None:
        """Give the save in the background some time to finish, on the way out of a failed run."""
        if self._pending:
            wait([self._pending], seconds)

    def _plan(self, state: Sequence[ShardedTensor], frozen: Collection[str]) -> list[ShardFile]:
        shapes, holdings = holdings_of(state)
        offers = gather(make_offer(shapes, holdings), self._group)
        shares: list[Share] = []

        def decide() -> dict[Key, int]:
            nonlocal shares
            self._index, shares = plan_writes(offers, frozen)
            return self._index.tiling_of

        tiling_of = from_first(decide, self._group)
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, shares or None, group=self._group, group_src=0)
        return files_of(self._group.rank(), mine[0], shapes, tiling_of, frozen)

    def _views(self, state: Sequence[ShardedTensor]) -> dict[Chunk, Tensor]:
        """The elements of the chunks that this rank writes."""
        views = {chunk: view for chunk, _, view in _chunks(state)}
        return {chunk: views[chunk] for file in self._mine for chunk in file.chunks.values()}

    def _copy_to_host(self, views: Mapping[Chunk, Tensor]) -> None:
        # Kept between saves: pinning memory, or touching new pages, costs more than the copy.
        self._snapshot = self._snapshot or allocate_snapshot(views)
        for chunk, copy in self._snapshot.items():
            copy.copy_(views[chunk], non_blocking=True)
        for device in {view.device for view in views.values()} - {torch.device("cpu")}:
            torch.accelerator.synchronize(device)

    def _write_snapshot(self, metadata: Metadata, pending: Future[None]) -> None:
        try:
            self._write(self._snapshot, metadata)
            pending.set_result(None)
        except BaseException as error:
            pending.set_exception(error)

    def _write(self, tensors: Mapping[Chunk, Tensor], metadata: Metadata) -> None:
        started = time.monotonic()
        unfinished = self._folder / f"{UNFINISHED}{self._attempt}-step_{metadata.counters['step']}"
        outcomes = gather({file.name: self._write_file(file, unfinished, tensors) for file in self._mine}, self._group)
        from_first(lambda: self._finish(unfinished, metadata, outcomes), self._group)
        self.seconds = time.monotonic() - started

    def _write_file(self, file: ShardFile, unfinished: Path, tensors: Mapping[Chunk, Tensor]) -> Outcome:
        def raw(label: str) -> np.ndarray:
            return to_raw(tensors[file.chunks[label]].contiguous().cpu())

        path = unfinished / file.name
        try:
            unfinished.mkdir(parents=True, exist_ok=True)
            if file.is_frozen and (header := link_if_same(self._folder, file, path, raw)):
                return file.record(header)
            # Writing through a link would change the checkpoints that share its file.
            path.unlink(missing_ok=True)
            with path.open("wb") as out:
                starts = file.layout.starts
                checksums = {label: write_at(out.fileno(), start, [raw(label)]) for label, start in starts.items()}
                header = file.header(checksums)
                out.write(header)
                out.flush()
                os.fsync(out.fileno())
        except OSError as error:
            return f"rank {self._group.rank()} could not write {file.name}: {error.strerror}"
        return file.record(header)

    def _finish(self, unfinished: Path, metadata: Metadata, outcomes: Sequence[Mapping[str, Outcome]]) -> None:
        step = metadata.counters["step"]
        try:
            records = {}
            for name, outcome in (item for of_rank in outcomes for item in of_rank.items()):
                if isinstance(outcome, str):
                    raise OSError(outcome)
                if not wait_to_see(unfinished / name):
                    raise OSError(f"rank 0 cannot see {name}; run.dir must be on a file system that all nodes share")
                records[name] = outcome
            write_manifest(unfinished, metadata, self._index, records)
            publish(unfinished, step, self._keep, self._damaged, metadata.best.get("step"))
        except OSError as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            cause = f"step {step} could not be saved in {self._folder}: {error}"
            raise RunError(f"{cause}. No earlier checkpoint was removed.") from None


def holdings_of(state: Sequence[ShardedTensor]) -> tuple[Shapes, dict[Key, Holding]]:
    owns: dict[Key, dict[Box, bool]] = defaultdict(dict)
    for chunk, owned, _ in _chunks(state):
        owns[chunk.key][chunk.box] = owned or owns[chunk.key].get(chunk.box, False)
    shapes = {key_of(held): (dtype_of(held.tensor), held.shard.shape) for held in state}
    return shapes, {key: tuple(boxes.items()) for key, boxes in owns.items()}


def _chunks(state: Sequence[ShardedTensor]) -> Iterator[tuple[Chunk, bool, Tensor]]:
    """Each chunk that this rank holds, whether it owns it, and its elements."""
    for held in state:
        for piece, view in held.shard.views(held.tensor.detach()):
            for chunk in chunks_of(key_of(held), dtype_of(view), piece.box):
                yield chunk, piece.owned, view if chunk.box == piece.box else view[chunk.box.within(piece.box).slices]
