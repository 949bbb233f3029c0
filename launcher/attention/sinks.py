"""Attention sinks (https://arxiv.org/abs/2309.17453): each head has one more score, which belongs to no token.

A sink takes a share of the softmax and adds nothing to the output, so it is merged in after any kernel. The kernels'
backward passes are right with the merged output and log-sum-exp. Shapes are those of `fused`.
"""

import torch
from torch import Tensor


def merge(output: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    merged = torch.logaddexp(lse, sinks.float()[:, None])
    return (output * (lse - merged).exp().mT[..., None]).to(output.dtype), merged


def gradient(grad: Tensor, output: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """From what `merge` gave."""
    shares = (sinks.float()[:, None] - lse).exp()
    return -(shares * (grad.float() * output.float()).sum(dim=-1).mT).sum(dim=(0, 2)).to(sinks.dtype)
