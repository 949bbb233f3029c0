"""Verify and write lazy tensors a slab at a time, so that memory does not depend on their size."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import TypeVar

import numpy as np

from launcher.checkpoint.blobs import Blob
from launcher.checkpoint.dtypes import ITEMSIZE
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import Key, Metadata, ShardFile, index_of, write_manifest
from launcher.checkpoint.safetensors_file import FileLayout, write_at
from launcher.checkpoint.tiling import slabs
from launcher.errors import Problem, RequestError
from launcher.shards import Box

DEFAULT_MEMORY = 512 << 20
LEAST_MEMORY = 8 << 20
_MOST_SLAB_BYTES = 2 << 20
_MOST_THREADS = 4
# A blob that was just verified is in the page cache, where copying this much costs no more than another call.
_CACHED_GAP_BYTES = 16 << 10

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stream:
    """One command's reading and writing: its memory cap, its progress, and the blobs that it has verified."""

    def __init__(self, memory: int = DEFAULT_MEMORY, show: Callable[[int, int], None] = lambda *_: None) -> None:
        """`show` is called with the bytes done and the bytes in all."""
        self.memory = memory
        self._threads = min(_MOST_THREADS, max(1, memory // LEAST_MEMORY))
        # A cast holds a slab several times over, in wider types.
        self._slab_bytes = min(_MOST_SLAB_BYTES, memory // self._threads // 16)
        self._show = show
        self._done = self._total = 0
        self._verified: set[Blob] = set()
        self._lock = Lock()

    def verify(self, blobs: Iterable[Blob]) -> None:
        """Check those of the blobs that have not been checked yet."""

        def check(blob: Blob) -> None:
            self._verify_once(blob)
            self.advance(blob.nbytes)

        left = [blob for blob in dict.fromkeys(blobs) if blob not in self._verified]
        self.expect(sum(blob.nbytes for blob in left))
        self._in_threads(check, left)

    def slabs(self, name: str, tensor: LazyTensor) -> Iterator[np.ndarray]:
        """The tensor's elements in row-major order."""
        for box in slabs(Box.whole(tensor.shape), self._slab_bytes // ITEMSIZE[tensor.dtype]):
            yield self.read(name, tensor.window(box))

    def read(self, name: str, tensor: LazyTensor) -> np.ndarray:
        """A blob is verified right before its first use, so the disk reads it once."""
        for part in tensor.parts:
            self._verify_once(part.blob)
        try:
            return tensor.read(_CACHED_GAP_BYTES)
        except OverflowError as error:
            raise RequestError(Problem(name, str(error), "use bf16 or fp32")) from None

    def write_files(
        self, files: Sequence[tuple[Path, FileLayout]], tensor_at: Callable[[Path, str], LazyTensor]
    ) -> dict[str, str]:
        """Write safetensors files, and return the checksum of each key, which no two files share."""

        def write(task: tuple[str, Path, int]) -> str:
            key, path, start = task
            tensor = tensor_at(path, key)
            with path.open("r+b", buffering=0) as file:
                written = write_at(file.fileno(), start, self.slabs(key, tensor))
            self.advance(tensor.nbytes)
            return written

        for path, layout in files:
            path.write_bytes(layout.header)
            os.truncate(path, layout.nbytes)
            self.expect(layout.nbytes - len(layout.header))
        # By key, so that the pieces of one tensor are read together whichever files they go to.
        tasks = sorted((key, path, start) for path, layout in files for key, start in layout.starts.items())
        return dict(zip((key for key, _, _ in tasks), self._in_threads(write, tasks), strict=True))

    def write_checkpoint(
        self, folder: Path, metadata: Metadata, tensors: Mapping[Key, LazyTensor], files: Sequence[ShardFile]
    ) -> None:
        def tensor_at(path: Path, label: str) -> LazyTensor:
            chunk = by_name[path.name].chunks[label]
            return tensors[chunk.key].window(chunk.box)

        by_name = {file.name: file for file in files if file.chunks}
        checksums = self.write_files([(folder / name, file.layout) for name, file in by_name.items()], tensor_at)
        shapes = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
        records = {}
        for name, file in by_name.items():
            header = file.header(checksums)
            with (folder / name).open("r+b") as out:
                out.write(header)
            records[name] = file.record(header)
        write_manifest(folder, metadata, index_of(shapes, by_name.values()), records)

    def expect(self, nbytes: int) -> None:
        self._total += nbytes

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            self._show(self._done, self._total)

    def _verify_once(self, blob: Blob) -> None:
        # Another thread may use the blob before the check ends, but a failure fails the whole command.
        with self._lock:
            if blob in self._verified:
                return
            self._verified.add(blob)
        blob.verify()

    def _in_threads(self, work: Callable[[Item], Result], tasks: Sequence[Item]) -> list[Result]:
        results: list[Result] = []
        with ThreadPoolExecutor(self._threads) as pool:
            # In batches, because a pending future costs more memory than its task.
            for first in range(0, len(tasks), 512):
                results += pool.map(work, tasks[first : first + 512])
        return results
