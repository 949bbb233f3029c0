"""Summing the terms that several ranks compute for one element: tied embeddings, a shared head, a replicated norm."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.comm.collectives import start_exchange
from launcher.comm.groups import Groups
from launcher.shards import Box, Shard, even_ranges
from launcher.topology.axes import MODEL_AXES


class _Cell(NamedTuple):
    """A box of which each rank holds all or nothing. Cells sort alike on all their holders."""

    name: str
    box: Box
    shard: int
    piece: int


class SharedSums:
    """The holders need not cut a tensor alike, so it is summed in cells, together with all that have the same holders.

    Each holder adds up one part of those and sends the sum to the others. A rank's memory and traffic therefore do not
    grow with the number of holders, and the copies stay equal to the last bit.
    """

    def __init__(self, shards: list[Shard], groups: Groups, replica_axes: tuple[str, ...]) -> None:
        self._shards, self._groups = shards, groups
        self._cells: dict[tuple[int, ...], list[_Cell]] = defaultdict(list)
        if groups.degrees.size(*MODEL_AXES) == 1:
            return
        mine = {shard.name: index for index, shard in enumerate(shards) if shard.summed_over}
        everyone: list[Any] = [None] * groups.topology.world
        boxes = {name: [piece.box for piece in shards[index].pieces] for name, index in mine.items()}
        dist.all_gather_object(everyone, boxes, group=groups.control)
        held: dict[str, list[tuple[int, Box]]] = defaultdict(list)
        for rank, theirs in enumerate(everyone):
            apart = {axis for axis, at in groups.topology.coordinates(rank).items() if at != groups.at[axis]}
            if not apart & set(replica_axes):
                for name in mine.keys() & theirs.keys():
                    if apart & set(MODEL_AXES) <= shards[mine[name]].summed_over:
                        held[name] += [(rank, box) for box in theirs[name]]
        for name, index in mine.items():
            for number, piece in enumerate(shards[index].pieces):
                for box, holders in _cells_of(piece.box, held[name]):
                    if len(holders) > 1:
                        self._cells[holders].append(_Cell(name, box, index, number))
        # One order for all ranks, so that none waits for a rank that waits for it.
        self._cells = {holders: sorted(cells) for holders, cells in sorted(self._cells.items())}

    def add_up(self, grads: list[Tensor]) -> None:
        for holders, cells in self._cells.items():
            views = [self._view(grads[cell.shard], cell) for cell in cells]
            if len(views) == 1 and views[0].is_contiguous():
                self._sum_among(holders, views[0].view(-1))
                continue
            flat = torch.cat([view.flatten() for view in views])
            self._sum_among(holders, flat)
            for view, total in zip(views, flat.split([view.numel() for view in views]), strict=True):
                view.copy_(total.view(view.shape))

    def _sum_among(self, holders: tuple[int, ...], flat: Tensor) -> None:
        world, device = self._groups.world, self._groups.device
        spans = even_ranges(len(flat), len(holders))
        theirs = {rank: flat[span.start : span.stop] for rank, span in zip(holders, spans, strict=True) if span}
        total = theirs.pop(self._groups.rank, None)
        to_others = {} if total is None else {rank: total for rank in holders if rank != self._groups.rank}
        terms = start_exchange(theirs, to_others, world, device)()
        for rank, part in to_others.items():
            part.add_(terms.pop(rank))
        for rank, part in start_exchange(to_others, theirs, world, device)().items():
            theirs[rank].copy_(part)

    def _view(self, grad: Tensor, cell: _Cell) -> Tensor:
        piece, view = list(self._shards[cell.shard].views(grad))[cell.piece]
        return view[cell.box.within(piece.box).slices]


def _cells_of(box: Box, held: list[tuple[int, Box]]) -> Iterator[tuple[Box, tuple[int, ...]]]:
    """`box`, cut at the edges of all the boxes that are held, and the ranks that hold each cell."""
    spans = []
    for dim, (start, size) in enumerate(zip(box.offset, box.size, strict=True)):
        edges = {edge for _, other in held for edge in (other.offset[dim], other.offset[dim] + other.size[dim])}
        spans.append(list(pairwise(sorted(edge for edge in edges if start <= edge <= start + size))))
    near = [(rank, other) for rank, other in held if other.intersect(box) is not None]
    for sides in product(*spans):
        cell = Box(tuple(start for start, _ in sides), tuple(stop - start for start, stop in sides))
        yield cell, tuple(rank for rank, other in near if other.intersect(cell) is not None)
