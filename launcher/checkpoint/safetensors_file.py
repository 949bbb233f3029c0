"""The safetensors container. The library writes only whole files from memory, so streaming needs the header apart."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import xxhash

from launcher.checkpoint.blobs import Blob, damaged, reading
from launcher.checkpoint.dtypes import ITEMSIZE
from launcher.checkpoint.lazy import LazyTensor

_MOST_HEADER_BYTES = 100_000_000
_FLUSH_BYTES = 1 << 20


@dataclass(frozen=True)
class FileLayout:
    """A file's header, its length, and the byte at which each tensor starts, in that order."""

    header: bytes
    nbytes: int
    starts: dict[str, int]


def lay_out(tensors: Mapping[str, tuple[str, Sequence[int]]], notes: Mapping[str, str] | None = None) -> FileLayout:
    """Place tensors, given as key -> (dtype, shape). The widest types go first, which aligns them all."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **(notes or {})}}
    starts, end = {}, 0
    for key, (dtype, shape) in sorted(tensors.items(), key=lambda item: (-ITEMSIZE[item[1][0]], item[0])):
        starts[key], end = end, end + prod(shape) * ITEMSIZE[dtype]
        entries[key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [starts[key], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return FileLayout(header, len(header) + end, {key: len(header) + start for key, start in starts.items()})


def write_at(fd: int, start: int, arrays: Iterable[np.ndarray]) -> str:
    """Write contiguous arrays end to end, and return their checksum."""
    digest, at = xxhash.xxh3_64(), start
    for array in arrays:
        data = array.reshape(-1).view(np.uint8).data
        digest.update(data)
        while data:
            count = os.pwrite(fd, data, at)
            at, data = at + count, data[count:]
    if hasattr(os, "posix_fadvise") and at - start >= _FLUSH_BYTES:
        # Starts the write to disk, so that the final sync has little left to wait for, and frees for reuse the
        # pages that are already there.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    return digest.hexdigest()


def read_safetensors(path: Path, start: int = 0) -> dict[str, LazyTensor]:
    """The tensors of another program's file."""
    with reading(path), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(start)
        length = int.from_bytes(file.read(8), "little")
        data = start + 8 + length
        if length > _MOST_HEADER_BYTES or data > size:
            raise damaged(path, "the file is cut short, or is not safetensors")
        try:
            entries = json.loads(file.read(length))
            entries.pop("__metadata__", None)
            tensors = {}
            for key, entry in entries.items():
                first, end = entry["data_offsets"]
                if not 0 <= first <= end <= size - data:
                    raise EOFError
                tensors[key] = LazyTensor.stored(Blob(path, data + first, end - first), entry["dtype"], entry["shape"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(path, f"its safetensors header is not valid: {error!r}") from None
    return tensors


def is_safetensors(path: Path, start: int = 0) -> bool:
    """Such a file opens with its header's length in 8 bytes, little-endian, and then the header's `{`."""
    with reading(path), path.open("rb") as file:
        file.seek(start)
        return file.read(9).endswith(b"\0{")
