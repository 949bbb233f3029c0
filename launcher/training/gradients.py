"""The norm of the unsplit model's gradient, from shard records alone."""

import torch
from torch import Tensor

from launcher.compat.torch import foreach_norm
from launcher.shards import Shard


def values_of(grad: Tensor) -> Tensor:
    """The elements that are stored, which can be changed in place."""
    return grad.values() if grad.is_sparse else grad


def owned_square_sum(shards: list[Shard], grads: list[Tensor]) -> Tensor | float:
    """This rank's term of the squared norm of the unsplit model's gradient."""
    parts: list[Tensor] = []
    for shard, grad in zip(shards, grads, strict=True):
        views = [grad.values()] if grad.is_sparse else [view for piece, view in shard.views(grad) if piece.owned]
        for view in views:
            if view.numel():
                # The CPU kernel adds squares up in fp32, one after the other, and is 1e-3 off on a whole embedding.
                parts.append(torch.linalg.vector_norm(view, dim=-1).double() if view.is_cpu else view)
    return torch.stack(foreach_norm(parts)).double().square().sum() if parts else 0.0
