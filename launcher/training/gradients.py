"""The norm of the unsplit model's gradient, from shard records alone."""

import torch
from torch import Tensor

from launcher.compat.torch import foreach_norm
from launcher.shards import Shard


def owned_square_sum(shards: list[Shard], grads: list[Tensor]) -> Tensor | float:
    """This rank's term of the squared norm of the unsplit model's gradient."""
    parts: list[Tensor] = []
    for shard, grad in zip(shards, grads, strict=True):
        for piece, view in shard.views(grad):
            if piece.owned:
                # The CPU kernel adds squares up in fp32, one after the other, and is 1e-3 off on a whole embedding.
                parts.append(torch.linalg.vector_norm(view, dim=-1).double() if view.is_cpu else view)
    return torch.stack(foreach_norm(parts)).double().square().sum() if parts else 0.0
