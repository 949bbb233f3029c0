"""Attention with what torch's fused kernels lack: a dropout mask of ours, or Gemma 2's `cap * tanh(score / cap)`.

It works on one block of queries at a time and keeps no scores. Tensors are [rows, heads, tokens, dim]. Dropout
multiplies the weights by `factors`, which are [rows, heads, queries, keys].
"""

import torch
from torch import Tensor


def forward(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float, cap: float | None, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    scores = _scores(query, key, scale, cap).masked_fill_(~seen, -torch.inf)
    lse = scores.logsumexp(dim=-1, keepdim=True)
    weights = scores.sub_(lse).exp_()
    if factors is not None:
        weights.mul_(_by_key(factors, key))
    return (weights.to(value.dtype) @ value[:, :, None]).flatten(1, 2), lse.flatten(1, 2).squeeze(-1)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    seen: Tensor,
    scale: float,
    cap: float | None,
    factors: Tensor | None,
) -> tuple[Tensor, ...]:
    scores = _scores(query, key, scale, cap)
    grad, query, output, lse = (_by_key(tensor, key) for tensor in (grad, query, output, lse[..., None]))
    weights = (scores - lse).masked_fill_(~seen, -torch.inf).exp_()
    used = weights if factors is None else weights * _by_key(factors, key)
    grad_value = (used.to(value.dtype).mT @ grad).sum(dim=2)
    # Back through dropout, the softmax, and then the cap.
    grad_weights = (grad @ value[:, :, None].mT).float()
    if factors is not None:
        grad_weights.mul_(_by_key(factors, key))
    grad_scores = weights.mul_(grad_weights.sub_((grad.float() * output.float()).sum(dim=-1, keepdim=True)))
    if cap is not None:
        grad_scores.mul_(1 - scores.div_(cap).square_())
    grad_scores = grad_scores.mul_(scale).to(query.dtype)
    return (grad_scores @ key[:, :, None]).flatten(1, 2), (grad_scores.mT @ query).sum(dim=2), grad_value


def _scores(query: Tensor, key: Tensor, scale: float, cap: float | None) -> Tensor:
    """fp32 [rows, key heads, queries of a key head, queries, keys]"""
    products = (_by_key(query, key) @ key[:, :, None].mT).float()
    return products.mul_(scale) if cap is None else products.mul_(scale / cap).tanh_().mul_(cap)


def _by_key(tensor: Tensor, key: Tensor) -> Tensor:
    return tensor.unflatten(1, (key.shape[1], -1))
