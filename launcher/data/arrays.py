"""Flat arrays that stay on disk."""

import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.errors import RunError

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

BLOCK = 1 << 18
_MOST_OPEN_FILES = 64


class Extent(NamedTuple):
    """`length` values of `dtype`, from byte `offset` of a file."""

    path: str
    dtype: str
    offset: int
    length: int


class DiskArray:
    """Extents joined end to end, and read in place.

    Reads are `pread`s: the pages of a memory map would count as the rank's memory, more with every step.
    """

    def __init__(self, extents: Sequence[Extent], watched: bool = False) -> None:
        """`watched` is for the user's own files, which may be written again while a run reads them."""
        self._extents = extents
        self._stamps = {extent.path: _stamp(Path(extent.path).stat()) for extent in extents if watched}
        self._starts = [0, *accumulate(extent.length for extent in extents)]
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)

    @classmethod
    def of_file(cls, path: Path, dtype: str) -> "DiskArray":
        return cls([Extent(str(path), dtype, 0, path.stat().st_size // np.dtype(dtype).itemsize)])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, stop: int) -> Ints:
        """Values `start` to `stop - 1`, or to the end."""
        stop = min(stop, len(self))
        values = np.empty(max(stop - start, 0), np.int64)
        at = start
        while at < stop:
            number = bisect_right(self._starts, at) - 1
            until = min(stop, self._starts[number + 1])
            values[at - start : until - start] = self._read(
                self._extents[number], at - self._starts[number], until - at
            )
            at = until
        return values

    def read_floats(self, start: int, stop: int) -> Floats:
        """From an array of `<u4` that holds their bits."""
        return self.read(start, stop).astype(np.uint32).view(np.float32)

    def blocks(self, overlap: int = 0) -> Iterator[tuple[int, Ints]]:
        """The whole array in bounded pieces, each with its start and `overlap` values of the next."""
        for start in range(0, len(self) - overlap, BLOCK):
            yield start, self.read(start, start + BLOCK + overlap)

    def _read(self, extent: Extent, start: int, count: int) -> NDArray[np.integer]:
        width = np.dtype(extent.dtype).itemsize
        try:
            descriptor = self._descriptor(extent.path)
            data = os.pread(descriptor, count * width, extent.offset + start * width)
            changed = self._stamps and self._stamps[extent.path] != _stamp(os.fstat(descriptor))
        except OSError as error:
            raise RunError(f"{extent.path} can no longer be read: {error.strerror}") from error
        if len(data) != count * width:
            raise RunError(f"{extent.path} became shorter while it was in use")
        if changed:
            raise RunError(f"{extent.path} was changed while it was in use; a resume checks whether its tokens were")
        return np.frombuffer(data, extent.dtype)

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            if len(self._descriptors) == _MOST_OPEN_FILES:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            self._descriptors[path] = os.open(path, os.O_RDONLY)
        return self._descriptors[path]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
