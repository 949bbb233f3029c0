"""The chunks of a checkpoint in format 2. The manifest says which file has a box, and that file's header says where.

A header is read when one of its chunks is first needed, so a rank parses those of its own share and no others.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from launcher.checkpoint.blobs import PAGE_BYTES, Blob, checksum, damaged, row_major
from launcher.checkpoint.dtypes import ITEMSIZE
from launcher.checkpoint.lazy import IndexedParts, Part, bounds_of
from launcher.shards import Box

CHECKSUMS = "xxh3"
"""The key, in a header's metadata, of its chunks' checksums. They are in the order of the chunks' bytes."""


def label_of(slot: str, name: str, offset: Iterable[int]) -> str:
    return f"{slot}/{name}@{','.join(map(str, offset))}"


@dataclass(frozen=True)
class StoredFile:
    header: Blob
    nbytes: int

    def blob(self, label: str, nbytes: int) -> Blob:
        start, end, xxh3 = self._chunks.get(label, (0, 0, ""))
        if end - start != nbytes or not self.header.nbytes <= start <= end <= self.nbytes:
            raise damaged(self.header.path, f"it does not hold {label} as the manifest says")
        return Blob(self.header.path, start, nbytes, xxh3)

    @cached_property
    def _chunks(self) -> dict[str, tuple[int, int, str]]:
        path, length = self.header.path, self.header.nbytes
        if length > self.nbytes:
            raise damaged(path, "it is shorter than the manifest says its header is")
        header = np.empty(length, np.uint8)
        self.header.read(0, (1,), header, PAGE_BYTES)
        if checksum(header) != self.header.xxh3:
            raise self.header.mismatch()
        try:
            entries = json.loads(header[8:].tobytes())
            checksums = entries.pop("__metadata__")[CHECKSUMS].split()
            spans = sorted((*entry["data_offsets"], label) for label, entry in entries.items())
            return {
                label: (length + start, length + end, xxh3)
                for (start, end, label), xxh3 in zip(spans, checksums, strict=True)
            }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(path, f"its header is not valid: {error!r}") from None


@dataclass(frozen=True)
class StoredTiling:
    """Boxes that hold each element of a shape once, and the file of each. All tensors that are cut alike share one."""

    boxes: Sequence[Box]
    files: Sequence[StoredFile]

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return bounds_of(self.boxes)


class StoredParts(IndexedParts):
    def __init__(self, slot: str, name: str, dtype: str, tiling: StoredTiling) -> None:
        self._slot, self._name, self._dtype, self._tiling = slot, name, dtype, tiling

    def __len__(self) -> int:
        return len(self._tiling.boxes)

    def part(self, index: int) -> Part:
        box, itemsize = self._tiling.boxes[index], ITEMSIZE[self._dtype]
        blob = self._tiling.files[index].blob(label_of(self._slot, self._name, box.offset), box.numel * itemsize)
        return Part(box, blob, 0, row_major(box.size, itemsize), (self._dtype,))

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self._tiling.bounds
