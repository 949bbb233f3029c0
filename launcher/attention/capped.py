"""Attention whose scores pass through `cap * tanh(score / cap)`, as Gemma 2's do. torch's fused kernels have no cap.

It works on one block of queries at a time and keeps no scores. Tensors are [rows, heads, tokens, dim].
"""

import torch
from torch import Tensor


def forward(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float, cap: float) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    scores = _squashed(query, key, scale, cap).mul_(cap).masked_fill_(~seen, -torch.inf)
    lse = scores.logsumexp(dim=-1, keepdim=True)
    weights = scores.sub_(lse).exp_().to(value.dtype)
    return (weights @ value[:, :, None]).flatten(1, 2), lse.flatten(1, 2).squeeze(-1)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    seen: Tensor,
    scale: float,
    cap: float,
) -> tuple[Tensor, ...]:
    squashed = _squashed(query, key, scale, cap)
    grad, query, output, lse = (_by_key(tensor, key) for tensor in (grad, query, output, lse[..., None]))
    weights = (cap * squashed - lse).masked_fill_(~seen, -torch.inf).exp_()
    grad_value = (weights.to(value.dtype).mT @ grad).sum(dim=2)
    # Back through the softmax, and then through the cap.
    mean = (grad.float() * output.float()).sum(dim=-1, keepdim=True)
    grad_scores = weights.mul_((grad @ value[:, :, None].mT).float() - mean)
    grad_scores = grad_scores.mul_(1 - squashed.square_()).mul_(scale).to(query.dtype)
    return (grad_scores @ key[:, :, None]).flatten(1, 2), (grad_scores.mT @ query).sum(dim=2), grad_value


def _squashed(query: Tensor, key: Tensor, scale: float, cap: float) -> Tensor:
    """fp32 [rows, key heads, queries of a key head, queries, keys]"""
    return (_by_key(query, key) @ key[:, :, None].mT).float().mul_(scale / cap).tanh_()


def _by_key(tensor: Tensor, key: Tensor) -> Tensor:
    return tensor.unflatten(1, (key.shape[1], -1))
