"""FlashAttention's variable-length kernel: all documents of all rows in one call, with or without a window.

These operators are what `torch.nn.attention.varlen.varlen_attn` calls. It has no backward pass that takes the
log-sum-exp, which the ring needs, and no grouped heads in torch 2.11. Shapes are those of `fused`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.compat import torch as compat


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    host_bounds: Tensor | None,
    device_bounds: Tensor | None,
    window: int | None,
    scale: float,
) -> list[Tensor]:
    rows, heads, tokens, size = query.shape
    inputs = [_end_to_end(tensor.transpose(1, 2)) for tensor in (query, key, value)]
    lengths = _lengths(query, host_bounds, device_bounds)
    # [rows * tokens, heads, dim] and [heads, rows * tokens]
    output, lse, *_ = compat.varlen_attention(*inputs, *lengths, 0.0, True, False, **_options(window, scale))
    output = output.contiguous().view(rows, tokens, heads, size).detach()
    return [output, lse.view(heads, rows, tokens).transpose(0, 1).contiguous()]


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
) -> list[Tensor]:
    inputs = [_end_to_end(tensor.transpose(1, 2)) for tensor in (query, key, value)]
    lengths = _lengths(query, host_bounds, device_bounds)
    lse = lse.transpose(0, 1).flatten(1).contiguous()
    # The random state is read only with dropout.
    state = torch.zeros(2, dtype=torch.uint64, device=query.device), torch.empty(0, device=query.device)
    grads = compat.varlen_attention_backward(
        _end_to_end(grad), *inputs, _end_to_end(output), lse, *lengths, 0.0, True, *state, **_options(window, scale)
    )
    return [one.contiguous().unflatten(0, (len(query), -1)) for one in grads]


def _end_to_end(tensor: Tensor) -> Tensor:
    """[rows, tokens, heads, dim] -> [rows * tokens, heads, dim]"""
    return tensor.contiguous().flatten(0, 1)


def _lengths(query: Tensor, host_bounds: Tensor | None, device_bounds: Tensor | None) -> tuple[Any, ...]:
    """The bounds of the queries' and the keys' documents, and the longest of each."""
    rows, _, longest, _ = query.shape
    if host_bounds is None:
        device_bounds = torch.arange(0, (rows + 1) * longest, longest, dtype=torch.int32, device=query.device)
    else:
        longest = int(np.diff(host_bounds.numpy()).max())
    return device_bounds, device_bounds, longest, longest


def _options(window: int | None, scale: float) -> dict[str, Any]:
    # The kernel's window counts the tokens before the query, and ours counts the query too.
    return {"scale": scale, "window_size_left": -1 if window is None else window - 1, "window_size_right": 0}
