"""The record of what one local tensor holds of a tensor in the unsplit model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from launcher.shards.box import Box, flat_boxes

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """One box of the unsplit tensor, and where it starts in the local one."""

    box: Box
    at: tuple[int, ...]
    owned: bool = True
    """Of the ranks that hold an element, exactly one owns it."""

    @property
    def local(self) -> Box:
        return Box(self.at, self.box.size)

    def cut(self, local: Box) -> Piece | None:
        """The part of this piece that lies in a box of the local tensor."""
        if (common := self.local.intersect(local)) is None:
            return None
        return Piece(common.within(self.local).moved(self.box.offset), common.offset, self.owned)


@dataclass(frozen=True)
class Shard:
    """A local tensor as pieces of the tensor `name`, whose unsplit shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    summed_over: frozenset[str] = frozenset()
    """Axes along which the holders of an element each compute only a term of its gradient."""
    flat_start: int = 0
    """Where the local tensor starts, if it is only a flat run of the elements of `local_shape`."""
    split_over: frozenset[str] = frozenset()
    """Axes along which a plugin has given each rank other elements."""

    @staticmethod
    def whole(name: str, shape: Sequence[int]) -> Shard:
        box = Box.whole(shape)
        return Shard(name, box.size, box.size, (Piece(box, box.offset),) if box.numel else ())

    @cached_property
    def numel(self) -> int:
        return prod(self.local_shape)

    def select(self, dim: int, spans: Sequence[range], borrowed: Sequence[range] = ()) -> Shard:
        """Keep `spans` of the local tensor along `dim`, end to end. Another rank owns those in `borrowed`."""
        pieces, length = [], 0
        for span in spans:
            shift = [length - span.start if d == dim else 0 for d in range(len(self.shape))]
            for piece in self._cut(Box.whole(self.local_shape).along(dim, span)):
                pieces.append(Piece(piece.box, piece.local.moved(shift).offset, piece.owned and span not in borrowed))
            length += len(span)
        local_shape = Box.whole(self.local_shape).along(dim, range(length)).size
        return replace(self, local_shape=local_shape, pieces=tuple(pieces))

    def flat(self, start: int, stop: int) -> Shard:
        """Keep a run of the flattened local tensor."""
        pieces = [piece for box in flat_boxes(self.local_shape, start, stop) for piece in self._cut(box)]
        return replace(self, pieces=tuple(pieces), flat_start=start)

    def replicated(self, owner: bool) -> Shard:
        """The same elements on several ranks, of which this one is the `owner` or not."""
        return self if owner else replace(self, pieces=tuple(replace(piece, owned=False) for piece in self.pieces))

    def summed(self, axis: str) -> Shard:
        """Say that each rank of `axis` computes only a term of the gradient, so that the terms are added up."""
        return replace(self, summed_over=self.summed_over | {axis})

    def split(self, axis: str) -> Shard:
        """Say that `select` has kept other elements on each rank of `axis`, so that no plugin takes them for copies."""
        return replace(self, split_over=self.split_over | {axis})

    def views(self, local: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """Each piece, with its elements as a view of the contiguous `local` tensor."""
        if not local.is_contiguous():
            raise ValueError(f"the local tensor of {self.name} is not contiguous")
        strides = [prod(self.local_shape[dim + 1 :]) for dim in range(len(self.local_shape))]
        for piece in self.pieces:
            start = sum(at * stride for at, stride in zip(piece.at, strides, strict=True)) - self.flat_start
            yield piece, local.as_strided(piece.box.size, strides, local.storage_offset() + start)

    def _cut(self, local: Box) -> list[Piece]:
        return [part for piece in self.pieces if (part := piece.cut(local))]


class ShardedTensor(NamedTuple):
    """A tensor of a run's state. `slot` is `weight`, `buffer`, or the optimizer's name for it (`exp_avg`)."""

    slot: str
    shard: Shard
    tensor: Tensor
