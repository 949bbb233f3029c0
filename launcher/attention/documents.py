"""Where the documents of packed rows begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
    _parts: dict[tuple[range, ...], "Documents"] = field(default_factory=dict)

    @staticmethod
    def of(starts: Starts, length: int, device: torch.device) -> "Documents":
        edges = [row * length + start for row, row_starts in enumerate(starts) for start in row_starts]
        bounds = np.array([*edges, len(starts) * length], dtype=np.int32)
        documents = Documents(starts, torch.from_numpy(bounds), to_device(bounds.copy(), device))
        for tensor in (documents.host_bounds, documents.device_bounds):
            # Without it, a second count of documents would compile the layers again.
            mark_dynamic(tensor, 0)
        return documents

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


def starts_of(host_bounds: Tensor, rows: int, length: int) -> Starts:
    starts: list[list[int]] = [[] for _ in range(rows)]
    for edge in host_bounds.numpy()[:-1].tolist():
        starts[edge // length].append(edge % length)
    return starts
