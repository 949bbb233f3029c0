"""Lazy tensors whose elements are computed from others, a box at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from launcher.checkpoint import dtypes
from launcher.checkpoint.blobs import Blob, row_major
from launcher.checkpoint.lazy import LazyTensor, concatenate, in_one_type
from launcher.checkpoint.tiling import slabs
from launcher.shards import Box

_SLAB_ELEMENTS = 1 << 20


def values_of(tensor: LazyTensor, box: Box | None = None) -> Tensor:
    return dtypes.to_torch((tensor.window(box) if box else tensor).read(), tensor.dtype)


@dataclass(frozen=True, kw_only=True)
class _Computed(Blob):
    """Stands in for the bytes of a row-major fp32 tensor."""

    shape: tuple[int, ...]
    compute: Callable[[Box], Tensor]

    def read(self, at: int, strides: Sequence[int], out: np.ndarray, gap: int) -> None:
        own_strides = row_major(self.shape, out.itemsize)
        dim_with = {stride: dim for dim, stride in enumerate(own_strides) if self.shape[dim] > 1}
        # `out` may be a transposed window. Its strides are still ours, so each one identifies one of our dims.
        dims = [dim_with[stride] if length > 1 else None for length, stride in zip(out.shape, strides, strict=True)]
        size = tuple(out.shape[dims.index(dim)] if dim in dims else 1 for dim in range(len(self.shape)))
        corner = tuple(int(index) for index in np.unravel_index(at // out.itemsize, self.shape))
        values = self.compute(Box(corner, size)).float()
        steps = [0 if dim is None else values.stride(dim) for dim in dims]
        out[...] = dtypes.to_raw(values.as_strided(out.shape, steps))


def computed(shape: Sequence[int], compute: Callable[[Box], Tensor]) -> LazyTensor:
    """An fp32 tensor. `compute` gives the values of any box of it."""
    blob = _Computed(Path(), 0, 4 * prod(shape), shape=tuple(shape), compute=compute)
    return LazyTensor.stored(blob, "F32", shape)


def with_more_rows(table: LazyTensor, rows: int) -> LazyTensor:
    """Each new row is the mean of the old ones, so a new token starts out no more likely than an average one."""

    @cache
    def mean() -> Tensor:
        # The whole table in a fixed order, so that ranks with different boxes get the same bits.
        total = torch.zeros(table.shape[1:], dtype=torch.float64)
        for box in slabs(Box.whole(table.shape), _SLAB_ELEMENTS):
            total[box.slices[1:]] += torch.from_numpy(np.asarray(values_of(table, box).double().numpy().sum(axis=0)))
        return total / table.shape[0]

    added = computed((rows - table.shape[0], *table.shape[1:]), lambda box: mean()[box.slices[1:]].expand(box.size))
    return concatenate(in_one_type([table, added]), 0)
