"""Follow the elements of tensors through code that only moves them, such as transformers' weight conversions.

The code runs on meta tensors. Beside each stands a lazy tensor whose elements have one byte each, and whose blobs
are named after the tensors that went in.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.checkpoint.blobs import Blob, row_major
from launcher.checkpoint.lazy import LazyTensor, Part, concatenate, in_one_type
from launcher.compat.torch import TorchDispatchMode, arguments_by_name, to_copy, unsafe_view
from launcher.shards import Box

aten = torch.ops.aten
_COPIES = (aten.clone, to_copy, aten.detach, aten.alias)
_RESHAPES = (aten.view, unsafe_view, aten.squeeze, aten.unsqueeze)


class Untraceable(Exception):
    """The code computes new values, or moves elements in a way that is not followed."""


@dataclass(frozen=True)
class SliceMapping:
    """Says that `box` of one tensor holds the elements in `source_box` of the tensor named `source`."""

    box: Box
    source: str
    source_box: Box
    dims: tuple[int | None, ...]
    """For each dim of `box`, the source's dim that it runs along, or None if it has length 1."""

    def reversed(self, name: str) -> "SliceMapping":
        """The mapping in the other direction. `name` is the tensor that `box` is in."""
        dims = tuple(self.dims.index(dim) if dim in self.dims else None for dim in range(len(self.source_box.size)))
        return SliceMapping(self.source_box, name, self.box, dims)


def as_is(source: str, shape: Sequence[int]) -> SliceMapping:
    return SliceMapping(Box.whole(shape), source, Box.whole(shape), tuple(range(len(shape))))


def gathered(shape: Sequence[int], places: Sequence[SliceMapping], sources: Mapping[str, LazyTensor]) -> LazyTensor:
    """The tensor that the mappings put together from slices of `sources`."""
    windows = in_one_type([sources[place.source].window(place.source_box) for place in places])
    parts: list[Part] = []
    for place, window in zip(places, windows, strict=True):
        parts += window.rearranged(place.dims).placed(place.box.offset)
    return LazyTensor(windows[0].dtype if windows else "F32", tuple(shape), tuple(parts))


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[Tensor, LazyTensor] = {}
        self._sources: dict[Blob, tuple[str, tuple[int, ...]]] = {}

    def blank(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A tensor to hand to the code. Call this outside the mode."""
        tensor, blob = torch.empty(shape, device="meta"), Blob(Path(), len(self._sources), prod(shape))
        self._sources[blob] = name, shape
        self._layouts[tensor] = LazyTensor.stored(blob, "U8", shape)
        return tensor

    def places(self, tensor: Tensor) -> list[SliceMapping]:
        """Where the elements of a result came from."""
        return [place for part in self._layout(tensor).parts for place in _locate(part, *self._sources[part.blob])]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        named = arguments_by_name(func, args, kwargs or {})
        results = result if isinstance(result, list | tuple) else [result]
        layouts = self._follow(func.overloadpacket, named, results)
        self._layouts.update(zip(results, layouts, strict=True))
        return result

    def _follow(self, operation: Any, arguments: dict[str, Any], results: Sequence[Tensor]) -> Iterator[LazyTensor]:
        if operation in (aten.cat, aten.stack):
            dim = arguments.get("dim", 0) % results[0].ndim
            layouts = [self._layout(tensor) for tensor in arguments["tensors"]]
            if operation is aten.stack:
                dims = [*range(dim), None, *range(dim, results[0].ndim - 1)]
                layouts = [layout.rearranged(dims) for layout in layouts]
            yield concatenate(layouts, dim)
            return
        given = arguments.get("self")
        if given is None:
            raise Untraceable(f"it calls torch.{operation.__name__}")
        layout = self._layout(given)
        if operation in _COPIES:
            yield layout
        elif operation in _RESHAPES:
            yield layout.reshaped(tuple(results[0].shape))
        elif operation is aten.transpose:
            order, first, second = list(range(given.ndim)), arguments["dim0"], arguments["dim1"]
            order[first], order[second] = order[second], order[first]
            yield layout.rearranged(order)
        elif operation is aten.permute:
            yield layout.rearranged([dim % given.ndim for dim in arguments["dims"]])
        elif operation is aten.slice and arguments.get("step", 1) == 1:
            dim = arguments.get("dim", 0) % given.ndim
            yield layout.narrow(dim, range(given.shape[dim])[arguments.get("start") : arguments.get("end")])
        elif operation in (aten.split, aten.split_with_sizes, aten.unbind):
            dim, start = arguments.get("dim", 0) % given.ndim, 0
            for result in results:
                length = 1 if operation is aten.unbind else result.shape[dim]
                yield layout.narrow(dim, range(start, start + length)).reshaped(tuple(result.shape))
                start += length
        else:
            raise Untraceable(f"it calls torch.{operation.__name__}")

    def _layout(self, tensor: Tensor) -> LazyTensor:
        if tensor not in self._layouts:
            raise Untraceable("it makes up values")
        return self._layouts[tensor]


def _locate(part: Part, source: str, shape: tuple[int, ...]) -> Iterator[SliceMapping]:
    """A part that skips rows of its source is not one box of that source, so each row gets its own mapping."""
    corner = tuple(int(index) for index in np.unravel_index(part.at, shape)) if shape else ()
    free = {stride: dim for dim, stride in enumerate(row_major(shape, 1)) if shape[dim] > 1}
    size, dims = [1] * len(shape), []
    for own, (length, stride) in enumerate(zip(part.box.size, part.strides, strict=True)):
        dim = free.pop(stride, None) if length > 1 else None
        if length > 1 and (dim is None or corner[dim] + length > shape[dim]):
            for step in range(length):
                start = part.box.offset[own] + step
                row = replace(part, box=part.box.along(own, range(start, start + 1)), at=part.at + step * stride)
                yield from _locate(row, source, shape)
            return
        dims.append(dim)
        if dim is not None:
            size[dim] = length
    yield SliceMapping(part.box, source, Box(corner, tuple(size)), tuple(dims))
