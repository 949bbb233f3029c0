"""Attention inside each document and window, as one operator: one variable-length call, or one call a document.

Queries, keys and values are [rows, heads, tokens, dim]. Outputs and gradients are [rows, tokens, heads, dim].
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from launcher.attention import kernels, sinks, unfused, varlen
from launcher.attention.blocks import Block, visible_blocks
from launcher.attention.documents import Documents, starts_of
from launcher.attention.dropout import AttentionDropout
from launcher.operators.opaque import opaque
from launcher.operators.tape import costly

_DIM_ALIGNMENT = 8
_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? host_bounds, Tensor? device_bounds, int? window, float scale, "
    "float? softcap"
)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None,
    window: int | None,
    scale: float,
    softcap: float | None = None,
    sink_scores: Tensor | None = None,
    dropout: AttentionDropout | None = None,
) -> Tensor:
    """Each query sees the last `window` tokens of its document. With no `documents`, each row is one."""
    bounds = (None, None) if documents is None else (documents.host_bounds, documents.device_bounds)
    output = _Attention.apply(*aligned(query, key, value), *bounds, window, scale, softcap, sink_scores, dropout)
    return output if output.shape[-1] == value.shape[-1] else output[..., : value.shape[-1]].contiguous()


def aligned(*tensors: Tensor) -> list[Tensor]:
    """The kernels need one aligned size for queries, keys and values. Zeros change no product."""
    size = -(-max([tensor.shape[-1] for tensor in tensors]) // _DIM_ALIGNMENT) * _DIM_ALIGNMENT
    return [tensor if tensor.shape[-1] == size else pad(tensor, (0, size - tensor.shape[-1])) for tensor in tensors]


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    host_bounds: Tensor | None,
    device_bounds: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None = None,
    dropout: AttentionDropout | None = None,
) -> Sequence[Tensor]:
    """The output, and the log-sum-exp of each query's scores as [rows, heads, tokens]."""
    if softcap is None and dropout is None and kernels.has_flash(query):
        return varlen.forward(query, key, value, host_bounds, device_bounds, window, scale)
    output, lse = _forward_shapes(query)
    for block in _blocks(query, host_bounds, window, softcap is not None or dropout is not None):
        q, _ = block.indices
        output.transpose(1, 2)[q], lse[q] = block_forward(block, query, key, value, scale, softcap, dropout)
    return output, lse


def backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    host_bounds: Tensor | None,
    device_bounds: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None = None,
    dropout: AttentionDropout | None = None,
) -> Sequence[Tensor]:
    if softcap is None and dropout is None and kernels.has_flash(query):
        return varlen.backward(grad, output, lse, query, key, value, host_bounds, device_bounds, window, scale)
    # Under a window, neighbouring blocks share keys, and their terms add up.
    totals = [_tokens_first(tensor).zero_() for tensor in (query, key, value)]
    for block in _blocks(query, host_bounds, window, softcap is not None or dropout is not None):
        q, k = block.indices
        terms = block_backward(block, grad, output, lse, query, key, value, scale, softcap, dropout)
        for total, index, term in zip(totals, (q, k, k), terms, strict=True):
            total.transpose(1, 2)[index].add_(term)
    return totals


def block_forward(
    block: Block,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    softcap: float | None,
    dropout: AttentionDropout | None = None,
) -> tuple[Tensor, Tensor]:
    """The block's output as [rows, heads, queries, dim], and its log-sum-exp."""
    q, k = block.indices
    if softcap is None and dropout is None:
        return kernels.forward(query[q], key[k], value[k], block.bias(query), block.is_causal, scale)
    factors = dropout.factors(block) if dropout else None
    return unfused.forward(query[q], key[k], value[k], block.seen(query.device), scale, softcap, factors)


def block_backward(
    block: Block,
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    softcap: float | None,
    dropout: AttentionDropout | None = None,
) -> tuple[Tensor, ...]:
    """The block's terms of the three gradients, each as [rows, heads, its tokens, dim]."""
    q, k = block.indices
    inputs = grad.transpose(1, 2)[q], query[q], key[k], value[k], output.transpose(1, 2)[q], lse[q]
    if softcap is None and dropout is None:
        return kernels.backward(*inputs, block.bias(query), block.is_causal, scale)
    factors = dropout.factors(block) if dropout else None
    return unfused.backward(*inputs, block.seen(query.device), scale, softcap, factors)


def _blocks(query: Tensor, host_bounds: Tensor | None, window: int | None, few_queries: bool) -> Iterator[Block]:
    rows, _, length, _ = query.shape
    starts = None if host_bounds is None else starts_of(host_bounds, rows, length)
    return visible_blocks(range(length), range(length), window, starts, few_queries=few_queries)


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.transpose(1, 2).shape)


def _forward_shapes(query: Tensor, *_: Any) -> list[Tensor]:
    return [_tokens_first(query), query.new_empty(query.shape[:3], dtype=torch.float32)]


@opaque(f"({_INPUTS}) -> Tensor[]", _forward_shapes)
def _attention(*inputs: Any) -> list[Tensor]:
    return list(costly(lambda: forward(*inputs)))


@opaque(
    f"(Tensor grad, Tensor output, Tensor lse, {_INPUTS}) -> Tensor[]",
    lambda *inputs: [_tokens_first(tensor) for tensor in inputs[3:6]],
)
def _attention_backward(*inputs: Any) -> list[Tensor]:
    return list(backward(*inputs))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        host_bounds: Tensor | None,
        device_bounds: Tensor | None,
        window: int | None,
        scale: float,
        softcap: float | None,
        sink_scores: Tensor | None,
        dropout: AttentionDropout | None,
    ) -> Tensor:
        inputs = query, key, value, host_bounds, device_bounds, window, scale, softcap
        # With dropout it is never compiled, and so needs no operator.
        output, lse = costly(lambda: forward(*inputs, dropout)) if dropout else _attention(*inputs)
        if sink_scores is not None:
            output, lse = sinks.merge(output, lse, sink_scores)
        ctx.save_for_backward(output, lse, query, key, value, host_bounds, device_bounds, sink_scores)
        ctx.options, ctx.dropout = (window, scale, softcap), dropout
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        output, lse, *inputs, sink_scores = ctx.saved_tensors
        compute = partial(backward, dropout=ctx.dropout) if ctx.dropout else _attention_backward
        terms = compute(grad, output, lse, *inputs, *ctx.options)
        grads = [one.transpose(1, 2) for one in terms]
        grad_sinks = None if sink_scores is None else sinks.gradient(grad, output, lse, sink_scores)
        return *grads, None, None, None, None, None, grad_sinks, None
