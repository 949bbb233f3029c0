"""Finishing the gradients, from shard records alone: sums over ranks that share elements, and the norm."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.comm.collectives import start_exchange
from launcher.comm.groups import Groups
from launcher.shards import Box, Shard
from launcher.training.job import Job

_MODEL_AXES = ("mp", "pp")


class SharedSums:
    """Sums the terms that several ranks compute for one element: tied embeddings, a shared head, a replicated norm.

    The holders need not cut the tensor alike, so they trade just the boxes that they have in common.
    """

    def __init__(self, shards: list[Shard], groups: Groups, replica_axes: tuple[str, ...]) -> None:
        self._shards, self._groups = shards, groups
        # For each peer: (index of my shard, index of my piece, common box), in an order that both sides share.
        self._common: dict[int, list[tuple[int, int, Box]]] = {}
        if all(getattr(groups.degrees, axis) == 1 for axis in _MODEL_AXES):
            return
        mine = {shard.name: index for index, shard in enumerate(shards) if shard.summed_over}
        everyone: list[Any] = [None] * groups.topology.world
        boxes = {name: [piece.box for piece in shards[index].pieces] for name, index in mine.items()}
        dist.all_gather_object(everyone, boxes, group=groups.control)
        for peer, theirs in enumerate(everyone):
            apart = {axis for axis, at in groups.topology.coordinates(peer).items() if at != groups.at[axis]}
            if peer == groups.rank or apart & set(replica_axes):
                continue
            common = [
                (name, box, mine[name], number)
                for name in mine.keys() & theirs.keys()
                if apart & set(_MODEL_AXES) <= shards[mine[name]].summed_over
                for number, piece in enumerate(shards[mine[name]].pieces)
                for box in filter(None, map(piece.box.intersect, theirs[name]))
            ]
            if common:
                self._common[peer] = [(index, number, box) for _, box, index, number in sorted(common)]

    def add_up(self, grads: list[Tensor]) -> None:
        views = {peer: list(self._views(grads, common)) for peer, common in self._common.items()}
        outgoing = {peer: torch.cat([view.flatten() for view in parts]) for peer, parts in views.items()}
        incoming = start_exchange(outgoing, outgoing, self._groups.world, self._groups.device)()
        terms: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for peer, parts in views.items():
            for view, values in zip(parts, incoming[peer].split([view.numel() for view in parts]), strict=True):
                terms[peer].append((view, values.view(view.shape)))
        # Every holder adds in the order of the ranks, so that replicas stay equal to the last bit.
        if len(terms) > 1:
            for index in {index for common in self._common.values() for index, _, _ in common}:
                terms[self._groups.rank].append((grads[index], grads[index].clone()))
                grads[index].zero_()
        for rank in sorted(terms):
            for view, values in terms[rank]:
                view.add_(values)

    def _views(self, grads: list[Tensor], common: list[tuple[int, int, Box]]) -> Iterator[Tensor]:
        for index, number, box in common:
            piece, view = list(self._shards[index].views(grads[index]))[number]
            yield view[box.within(piece.box).slices]


class MpCopies:
    """Gives all mp ranks the first one's gradient of each tensor that they all hold, and all compute in full.

    A GPU's atomic sums and autotuned kernels round differently on each rank, and the copies would drift apart.
    """

    def __init__(self, job: Job, shards: list[Shard]) -> None:
        """`shards` must be cut alike over the data axes on all mp ranks."""
        self._group, cuts = job.groups["mp"], job.blueprint.cuts()["tensors"]
        self._indices = [
            index
            for index, shard in enumerate(shards)
            if job.shards[shard.name].local_shape == shard.shape
            and not ("mp" in shard.summed_over or cuts[shard.name].get("first_rank_only"))
            and shard.pieces
        ]

    def make_equal(self, grads: list[Tensor]) -> None:
        for index in self._indices:
            dist.broadcast(grads[index], group=self._group, group_src=0)


def owned_square_sum(shards: list[Shard], grads: list[Tensor]) -> Tensor:
    """This rank's term of the squared norm of the unsplit model's gradient."""
    parts: list[Tensor] = []
    for shard, grad in zip(shards, grads, strict=True):
        for piece, view in shard.views(grad):
            if piece.owned:
                # The CPU kernel adds squares up in fp32, one after the other, and is 1e-3 off on a whole embedding.
                parts.append(torch.linalg.vector_norm(view, dim=-1).double() if view.is_cpu else view)
    return torch.stack(torch._foreach_norm(parts)).double().square().sum() if parts else torch.zeros(())
