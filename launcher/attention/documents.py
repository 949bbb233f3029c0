"""Where the documents of packed rows begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from launcher.comm.device import to_device
from launcher.compat.torch import mark_dynamic

Starts = Sequence[Sequence[int]]
"""For each row, where its documents start."""


@dataclass(frozen=True)
class Documents:
    starts: Starts
    host_bounds: Tensor
    """int32 [documents + 1]: the edges of the documents, with the rows end to end. Kernels call it `cu_seqlens`."""
    device_bounds: Tensor
    _parts: dict[tuple[range, ...] | int, "Documents"] = field(default_factory=dict)

    @staticmethod
    def of(starts: Starts, length: int, device: torch.device) -> "Documents":
        edges = [row * length + start for row, row_starts in enumerate(starts) for start in row_starts]
        bounds = np.array([*edges, len(starts) * length], dtype=np.int32)
        documents = Documents(starts, torch.from_numpy(bounds), to_device(bounds.copy(), device))
        for tensor in (documents.host_bounds, documents.device_bounds):
            # Without it, a second count of documents would compile the layers again.
            mark_dynamic(tensor, 0)
        return documents

    def in_chunks(self, size: int, length: int) -> "Documents":
        """Each document cut into chunks of `size` tokens. Chunked attention treats those as documents."""
        if size not in self._parts:
            starts = [[at for span in pairwise([*row, length]) for at in range(*span, size)] for row in self.starts]
            self._parts[size] = Documents.of(starts, length, self.device_bounds.device)
        return self._parts[size]

    def within(self, spans: Sequence[range]) -> "Documents":
        """Those of rows that hold only `spans`, end to end. Each span starts a document."""
        if (key := tuple(spans)) not in self._parts:
            starts: list[list[int]] = [[] for _ in self.starts]
            length = 0
            for span in spans:
                for row, row_starts in zip(starts, self.starts, strict=True):
                    row += [length, *(length + start - span.start for start in row_starts if start in span[1:])]
                length += len(span)
            self._parts[key] = Documents.of(starts, length, self.device_bounds.device)
        return self._parts[key]


def with_chunks(documents: Documents | None, size: int | None, like: Tensor, length: int) -> Documents | None:
    """What attention stays inside, in rows of `length` tokens. `like` has their number and their device."""
    if size is None or size >= length:
        return documents
    return (documents or Documents.of([[0]] * len(like), length, like.device)).in_chunks(size, length)


def starts_of(host_bounds: Tensor, rows: int, length: int) -> Starts:
    starts: list[list[int]] = [[] for _ in range(rows)]
    for edge in host_bounds.numpy()[:-1].tolist():
        starts[edge // length].append(edge % length)
    return starts
