"""Checksummed runs of bytes in files, and reads that touch only the bytes asked for."""

import errno
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path, PurePosixPath

import numpy as np
import xxhash

from launcher.errors import Problem, RequestError

_SCRATCH_BYTES = 1 << 18
# The system reads whole pages, so skipping a smaller gap would save nothing and cost a call.
PAGE_BYTES = 4096


class DamageError(RequestError):
    """A file is missing, or does not hold what it should."""


def damaged(path: Path, cause: str) -> DamageError:
    return DamageError(Problem(str(path), cause, "restore the file from a copy, or use an earlier checkpoint"))


def file_in(folder: Path, name: str, named_by: Path) -> Path:
    """The file that an index names, which must lie in the index's folder."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\\" in name or "\0" in name:
        raise damaged(named_by, f"it names the file {name!r}, which is outside its folder")
    return folder / relative


def checksum(data: bytes | np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(data)  # type: ignore[arg-type]


# These say nothing about the file, so they must not make a run fall back to an older checkpoint.
_TRANSIENT_ERRORS = (errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ETIMEDOUT, errno.EAGAIN)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read as damage to the file."""
    try:
        yield
    except FileNotFoundError:
        raise damaged(path, "the file is missing") from None
    except PermissionError:
        raise RequestError(Problem(str(path), "permission denied", "make the file readable")) from None
    except OSError as error:
        if error.errno in _TRANSIENT_ERRORS:
            raise RequestError(Problem(str(path), f"cannot be read now: {error.strerror}", "try again")) from None
        raise damaged(path, f"the file cannot be read: {error.strerror}") from None
    except EOFError:
        raise damaged(path, "the file is cut short") from None


@dataclass(frozen=True)
class Blob:
    """Bytes of a file, with the checksum that their format gives them, if any."""

    path: Path
    start: int
    nbytes: int
    xxh3: str | None = None
    crc32: int | None = None

    def verify(self) -> None:
        """Read the bytes, in constant memory, and compare their checksum."""
        if self.xxh3 is None and self.crc32 is None:
            return
        digest, crc = xxhash.xxh3_64(), 0
        scratch = memoryview(bytearray(min(self.nbytes, _SCRATCH_BYTES)))
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            for done in range(0, self.nbytes, _SCRATCH_BYTES):
                block = scratch[: self.nbytes - done]
                _fill(file.fileno(), self.start + done, block)
                if self.xxh3 is None:
                    crc = zlib.crc32(block, crc)
                else:
                    digest.update(block)
        is_intact = crc == self.crc32 if self.xxh3 is None else digest.hexdigest() == self.xxh3
        if not is_intact:
            raise self.mismatch()

    def mismatch(self) -> DamageError:
        return damaged(self.path, f"bytes {self.start} to {self.start + self.nbytes} do not match their checksum")

    def read(self, at: int, strides: Sequence[int], out: np.ndarray, gap: int) -> None:
        """Fill `out` from the elements that start `at` bytes into the blob and lie `strides` bytes apart.

        Fewer than `gap` unwanted bytes in a row are read along, and more are skipped.
        """
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            _gather(file.fileno(), self.start + at, strides, out, gap)


def row_major(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides, in bytes, of a contiguous tensor."""
    return tuple(itemsize * prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _gather(fd: int, start: int, strides: Sequence[int], out: np.ndarray, gap: int) -> None:
    """Read straight into `out`, or else through a scratch buffer, or else in pieces along the outermost dim."""
    dims = sorted((dim for dim, length in enumerate(out.shape) if length > 1), key=strides.__getitem__)
    span, widest_gap = out.itemsize, 0
    for dim in dims:
        widest_gap = max(widest_gap, strides[dim] - span)
        span += (out.shape[dim] - 1) * strides[dim]
    if _lies_as_stored(out, strides):
        _fill(fd, start, out.reshape(-1).view(np.uint8).data)
        return
    if widest_gap < gap and span <= _SCRATCH_BYTES:
        scratch = np.empty(span, np.uint8)
        _fill(fd, start, scratch.data)
        out[...] = np.ndarray(out.shape, out.dtype, scratch, strides=tuple(strides))
        return
    outer, stride = dims[-1], strides[dims[-1]]
    rows = np.moveaxis(out, outer, 0)
    inner = [strides[dim] for dim in range(out.ndim) if dim != outer]
    if widest_gap >= gap and inner and _lies_as_stored(rows[0], inner):
        for index, row in enumerate(rows):
            _fill(fd, start + index * stride, row.data.cast("B"))
        return
    step = min(max(1, _SCRATCH_BYTES // max(1, stride)), len(rows) - 1) if widest_gap < gap else 1
    for index in range(0, len(rows), step):
        _gather(fd, start + index * stride, [stride, *inner], rows[index : index + step], gap)


def _lies_as_stored(out: np.ndarray, strides: Sequence[int]) -> bool:
    pairs = zip(out.shape, out.strides, strides, strict=True)
    return out.flags.c_contiguous and all(ours == theirs for length, ours, theirs in pairs if length > 1)


def _fill(fd: int, start: int, out: memoryview) -> None:
    while out:
        count = os.preadv(fd, [out], start)
        if count == 0:
            raise EOFError
        start, out = start + count, out[count:]
