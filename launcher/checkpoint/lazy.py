"""Tensors that stay on disk. Cutting, joining and transposing one only rewrites where its elements lie."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from launcher.checkpoint import dtypes
from launcher.checkpoint.blobs import PAGE_BYTES, Blob, row_major
from launcher.shards import Box, flat_boxes


@dataclass(frozen=True)
class Part:
    """A box of a tensor, whose elements start `at` bytes into a blob and lie `strides` bytes apart."""

    box: Box
    blob: Blob
    at: int
    strides: tuple[int, ...]
    dtypes: tuple[str, ...]
    """The type on disk, then each type that it is cast to."""

    def cut(self, box: Box, origin: Box) -> Part:
        """Keep a box that lies inside this one, and count it from the corner of `origin`."""
        skipped = sum(index * stride for index, stride in zip(box.within(self.box).offset, self.strides, strict=True))
        return Part(box.within(origin), self.blob, self.at + skipped, self.strides, self.dtypes)

    def read(self, out: np.ndarray, gap: int = PAGE_BYTES) -> None:
        if len(self.dtypes) == 1:
            self.blob.read(self.at, self.strides, out, gap)
            return
        raw = dtypes.empty(self.box.size, self.dtypes[0])
        self.blob.read(self.at, self.strides, raw, gap)
        for source, target in pairwise(self.dtypes):
            raw = dtypes.convert(raw, source, target)
        out[...] = raw


class IndexedParts(Sequence[Part]):
    """Parts that are made when they are asked for, and whose boxes are known without that."""

    @abstractmethod
    def part(self, index: int) -> Part: ...

    @abstractmethod
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """As `bounds_of` gives them."""

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return tuple(map(self.part, chosen)) if isinstance(chosen, range) else self.part(chosen)


def bounds_of(boxes: Sequence[Box]) -> tuple[np.ndarray, np.ndarray]:
    """Where the boxes start and end, as [boxes, dims]."""
    starts = np.array([box.offset for box in boxes], np.int64)
    return starts, starts + np.array([box.size for box in boxes], np.int64)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor as the parts that tile it."""

    dtype: str
    shape: tuple[int, ...]
    parts: Sequence[Part]

    @staticmethod
    def stored(
        blob: Blob, dtype: str, shape: Sequence[int], at: int = 0, strides: Sequence[int] | None = None
    ) -> LazyTensor:
        """A tensor that lies in one blob, by default in row-major order."""
        box, itemsize = Box.whole(shape), dtypes.ITEMSIZE[dtype]
        strides = row_major(shape, itemsize) if strides is None else tuple(strides)
        if not all(type(number) is int and number >= 0 for number in (at, *shape, *strides)):
            raise ValueError(f"{list(shape)} is not the shape of a tensor")
        last = at + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if box.numel and last + itemsize > blob.nbytes:
            raise ValueError(f"a tensor of shape {list(shape)} does not fit in its {blob.nbytes} bytes")
        return LazyTensor(dtype, box.size, (Part(box, blob, at, strides, (dtype,)),) if box.numel else ())

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * dtypes.ITEMSIZE[self.dtype]

    def read(self, gap: int = PAGE_BYTES) -> np.ndarray:
        """All elements, as raw integers. Checksums are the caller's to verify."""
        out = dtypes.empty(self.shape, self.dtype)
        for part in self.parts:
            part.read(out[part.box.slices] if self.shape else out, gap)
        return out

    def window(self, box: Box) -> LazyTensor:
        """The elements in `box`."""
        if box.size == self.shape and not any(box.offset):
            return self
        parts = (self.parts[index] for index in self.touching(box))
        cuts = (part.cut(common, box) for part in parts if (common := part.box.intersect(box)))
        return LazyTensor(self.dtype, box.size, tuple(cuts))

    def touching(self, box: Box) -> list[int]:
        """The indices of the parts that have elements in `box`."""
        if not self.parts:
            return []
        starts, ends = self._bounds
        return np.flatnonzero(((starts < box.end) & (ends > box.offset)).all(axis=1)).tolist()

    def narrow(self, dim: int, span: range) -> LazyTensor:
        return self.window(Box.whole(self.shape).along(dim, span))

    def placed(self, offset: Sequence[int]) -> Iterator[Part]:
        """The parts, as those of a larger tensor in which this one starts at `offset`."""
        return (replace(part, box=part.box.moved(offset)) for part in self.parts)

    def rearranged(self, dims: Sequence[int | None]) -> LazyTensor:
        """The same elements under the old `dims`. None is a new dim of length 1, and such dims may be left out."""

        def pick(values: Sequence[int], new: int) -> tuple[int, ...]:
            return tuple(new if dim is None else values[dim] for dim in dims)

        parts = (
            replace(part, box=Box(pick(part.box.offset, 0), pick(part.box.size, 1)), strides=pick(part.strides, 0))
            for part in self.parts
        )
        return LazyTensor(self.dtype, pick(self.shape, 1), tuple(parts))

    def reshaped(self, shape: tuple[int, ...]) -> LazyTensor:
        """The same elements in row-major order under another shape."""
        most = min(len(shape), len(self.shape))
        before = next((dim for dim in range(most) if shape[dim] != self.shape[dim]), most)
        after = next((dim for dim in range(most - before) if shape[-1 - dim] != self.shape[-1 - dim]), most - before)
        if shape == self.shape:
            return self
        if before + after == len(self.shape):
            return self.rearranged([*range(before), *[None] * (len(shape) - most), *range(before, most)])
        old, new = slice(before, len(self.shape) - after), shape[before : len(shape) - after]

        def spliced(values: tuple[int, ...], middle: tuple[int, ...]) -> tuple[int, ...]:
            return (*values[: old.start], *middle, *values[old.stop :])

        # Only the dims in `old` change. In a part, each row along the last of them is contiguous in row-major order,
        # so `flat_boxes` can say which boxes it fills in the new dims.
        parts = []
        for part in self.parts:
            corner, size, strides = part.box.offset[old], part.box.size[old], part.strides[old]
            for index in np.ndindex(*size[:-1], 1):
                first = int(np.ravel_multi_index(tuple(np.add(corner, index)), self.shape[old]))
                at = part.at + sum(step * stride for step, stride in zip(index, strides, strict=True))
                for run in flat_boxes(new, first, first + size[-1]):
                    box = Box(spliced(part.box.offset, run.offset), spliced(part.box.size, run.size))
                    steps = spliced(part.strides, row_major(new, strides[-1]))
                    parts.append(replace(part, box=box, at=at, strides=steps))
                    at += run.numel * strides[-1]
        return LazyTensor(self.dtype, shape, tuple(parts))

    def cast(self, dtype: str) -> LazyTensor:
        if dtype == self.dtype:
            return self
        return LazyTensor(dtype, self.shape, tuple(replace(part, dtypes=(*part.dtypes, dtype)) for part in self.parts))

    def unflattened(self, shape: Sequence[int], start: int = 0) -> Iterator[Part]:
        """The parts of this 1-D tensor, as those of a row-major tensor in which it starts at element `start`."""
        for part in self.parts:
            first, (stride,), at = start + part.box.offset[0], part.strides, part.at
            for box in flat_boxes(shape, first, first + part.box.numel):
                yield replace(part, box=box, at=at, strides=row_major(shape, stride))
                at += box.numel * stride

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.parts, IndexedParts):
            return self.parts.bounds()
        return bounds_of([part.box for part in self.parts])


def in_one_type(tensors: Sequence[LazyTensor]) -> list[LazyTensor]:
    """As they are if their types agree, or else in fp32, which holds every narrower float exactly."""
    if len({tensor.dtype for tensor in tensors}) <= 1:
        return list(tensors)
    return [tensor.cast("F32") for tensor in tensors]


def concatenate(tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    """Raises ValueError unless the tensors have one type, and one shape apart from `dim`."""
    first = tensors[0]
    if len({(t.dtype, len(t.shape), t.shape[:dim], t.shape[dim + 1 :]) for t in tensors}) > 1:
        listed = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
        raise ValueError(f"{listed} cannot be joined along dim {dim}")
    parts: list[Part] = []
    length = 0
    for tensor in tensors:
        parts += tensor.placed([length if d == dim else 0 for d in range(len(first.shape))])
        length += tensor.shape[dim]
    return LazyTensor(first.dtype, Box.whole(first.shape).along(dim, range(length)).size, tuple(parts))
