"""Finishing the gradients, from shard records alone: copies that must stay equal, and the norm."""

import torch
from torch import Tensor

from launcher.comm.collectives import broadcast
from launcher.shards import Shard
from launcher.training.job import Job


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
        if copies := [grads[index].view(-1) for index in self._indices]:
            flat = torch.cat(copies)
            broadcast(flat, self._group)
            torch._foreach_copy_(copies, flat.split([len(copy) for copy in copies]))


def owned_square_sum(shards: list[Shard], grads: list[Tensor]) -> Tensor | float:
    """This rank's term of the squared norm of the unsplit model's gradient."""
    parts: list[Tensor] = []
    for shard, grad in zip(shards, grads, strict=True):
        for piece, view in shard.views(grad):
            if piece.owned:
                # The CPU kernel adds squares up in fp32, one after the other, and is 1e-3 off on a whole embedding.
                parts.append(torch.linalg.vector_norm(view, dim=-1).double() if view.is_cpu else view)
    return torch.stack(torch._foreach_norm(parts)).double().square().sum() if parts else 0.0
