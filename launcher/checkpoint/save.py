"""Save the ranks' state: each writes one file, and the first rank publishes the folder when all are on disk."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from secrets import token_hex
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.checkpoint.dtypes import dtype_of, to_raw
from launcher.checkpoint.folders import UNFINISHED, publish
from launcher.checkpoint.manifest import Chunk, Key, Metadata, ShardFile, chunks_of, write_manifest
from launcher.checkpoint.ranks import from_first, gather, key_of
from launcher.checkpoint.safetensors_file import write_at
from launcher.errors import RunError
from launcher.shards import ShardedTensor


class Saver:
    """Writes checkpoints of one layout into a run's checkpoints folder. All ranks make the same calls."""

    def __init__(
        self,
        folder: Path,
        state: Sequence[ShardedTensor],
        group: ProcessGroup,
        keep: int | None = None,
        damaged: Collection[Path] = (),
    ) -> None:
        """`group` is a gloo group that nothing else uses, since a background thread talks over it."""
        self._folder, self._group, self._keep, self._damaged = folder, group, keep, set(damaged)
        self._shapes: dict[Key, tuple[str, tuple[int, ...]]] = {}
        self._files: list[ShardFile] = []
        self._file = self._plan(state)
        # The folder names hold a random id, so that ranks left over from a killed attempt cannot write into ours.
        self._attempt = from_first(lambda: token_hex(4), group)
        self._snapshot: dict[Chunk, Tensor] = {}
        self._pending: Future[None] | None = None

    def save(self, state: Sequence[ShardedTensor], metadata: Metadata, background: bool = False) -> None:
        """In the background, this returns once the state is copied to host memory. Otherwise it makes no copy."""
        self.wait()
        views = {chunk: view for chunk, _, view in _chunks(state)}
        if not background:
            self._write(views, metadata)
            return
        self._copy_to_host(views)
        self._pending = Future()
        Thread(target=self._write_snapshot, args=(metadata, self._pending), name="checkpoint", daemon=True).start()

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

    def _plan(self, state: Sequence[ShardedTensor]) -> ShardFile:
        offer: dict[Chunk, bool] = {}
        for chunk, owned, _ in _chunks(state):
            offer[chunk] = owned or offer.get(chunk, False)
        shapes = {key_of(held): (dtype_of(held.tensor), held.shard.shape) for held in state}
        gathered = gather((shapes, offer), self._group)

        def decide() -> None:
            from launcher.checkpoint.writers import plan_writes

            self._shapes = {key: shape for shapes, _ in gathered for key, shape in shapes.items()}
            plans = plan_writes(self._shapes, [offer for _, offer in gathered])
            self._files = [ShardFile(rank, chunks) for rank, chunks in enumerate(plans)]

        from_first(decide, self._group)
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, self._files or None, group=self._group, group_src=0)
        return mine[0]

    def _copy_to_host(self, views: Mapping[Chunk, Tensor]) -> None:
        chunks = self._file.chunks
        devices = {views[chunk].device for chunk in chunks.values()} - {torch.device("cpu")}
        if not self._snapshot:
            # Kept between saves: pinning memory, or touching new pages, costs more than the copy.
            self._snapshot = {
                chunk: torch.empty(chunk.box.size, dtype=views[chunk].dtype, pin_memory=not views[chunk].is_cpu)
                for chunk in chunks.values()
            }
        for chunk, copy in self._snapshot.items():
            copy.copy_(views[chunk], non_blocking=True)
        for device in devices:
            torch.accelerator.synchronize(device)

    def _write_snapshot(self, metadata: Metadata, pending: Future[None]) -> None:
        try:
            self._write(self._snapshot, metadata)
            pending.set_result(None)
        except BaseException as error:
            pending.set_exception(error)

    def _write(self, tensors: Mapping[Chunk, Tensor], metadata: Metadata) -> None:
        unfinished = self._folder / f"{UNFINISHED}{self._attempt}-step_{metadata.counters['step']}"
        outcome: dict[str, str] | str
        try:
            outcome = self._write_file(unfinished, tensors)
        except OSError as error:
            outcome = f"rank {self._group.rank()} could not write {self._file.name}: {error.strerror}"
        outcomes = gather(outcome, self._group)
        from_first(lambda: self._finish(unfinished, metadata, outcomes), self._group)

    def _write_file(self, unfinished: Path, tensors: Mapping[Chunk, Tensor]) -> dict[str, str]:
        unfinished.mkdir(parents=True, exist_ok=True)
        checksums: dict[str, str] = {}
        if not self._file.chunks:
            return checksums
        with (unfinished / self._file.name).open("wb") as file:
            file.write(self._file.layout.header)
            file.flush()
            for label, start in self._file.layout.starts.items():
                host = tensors[self._file.chunks[label]].contiguous().cpu()
                checksums[label] = write_at(file.fileno(), start, [to_raw(host)])
            os.fsync(file.fileno())
        return checksums

    def _finish(self, unfinished: Path, metadata: Metadata, outcomes: Sequence[dict[str, str] | str]) -> None:
        step = metadata.counters["step"]
        try:
            files = []
            for file, outcome in zip(self._files, outcomes, strict=True):
                if isinstance(outcome, str):
                    raise OSError(outcome)
                if file.chunks and not (unfinished / file.name).exists():
                    fix = "run.dir must be on a file system that all nodes share"
                    raise OSError(f"rank 0 cannot see {file.name}; {fix}")
                if file.chunks:
                    files.append((file, outcome))
            write_manifest(unfinished, metadata, self._shapes, files)
            publish(unfinished, step, self._keep, self._damaged, metadata.best.get("step"))
        except OSError as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            cause = f"step {step} could not be saved in {self._folder}: {error}"
            raise RunError(f"{cause}. No earlier checkpoint was removed.") from None


def _chunks(state: Sequence[ShardedTensor]) -> Iterator[tuple[Chunk, bool, Tensor]]:
    """Each chunk that this rank holds, whether it owns it, and its elements."""
    for held in state:
        for piece, view in held.shard.views(held.tensor.detach()):
            for chunk in chunks_of(key_of(held), dtype_of(view), piece.box):
                yield chunk, piece.owned, view if chunk.box == piece.box else view[chunk.box.within(piece.box).slices]
