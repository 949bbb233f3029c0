"""torch's fused attention kernels, called directly because only there do they give and take the log-sum-exp.

Tensors are [rows, heads, tokens, dim]; keys may have fewer heads than queries.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from launcher.compat import torch as compat

_BIAS_ALIGNMENT = 16
_LSE_ALIGNMENT = 32


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    if query.is_cpu:
        return compat.cpu_attention(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    if bias is None and has_flash(query):
        return compat.flash_attention(query, key, value, 0.0, causal, scale=scale)[:2]
    output, lse, *_ = compat.efficient_attention(
        *_for_efficient(query, key, value, bias), True, 0.0, causal, scale=scale
    )
    return output, lse[..., : query.shape[2]]


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    """One block's terms of the gradients, given the `output` and `lse` of all blocks together."""
    if query.is_cpu:
        return compat.cpu_attention_backward(
            grad, query, key, value, output, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    # The random state is read only with dropout.
    unused = torch.empty((), dtype=torch.long)
    if bias is None and has_flash(query):
        sizes = (None, None, query.shape[2], key.shape[2])
        seed = torch.empty(2, dtype=torch.uint64, device=query.device)
        return compat.flash_attention_backward(
            grad, query, key, value, output, lse.contiguous(), *sizes, 0.0, causal, seed, unused, scale=scale
        )
    lse = pad(lse, (0, -lse.shape[-1] % _LSE_ALIGNMENT), value=torch.inf).contiguous()
    # This kernel expects the output in the memory order that it writes itself.
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    wanted = [True, True, True, False]
    grad_query, *shared, _ = compat.efficient_attention_backward(
        grad, *_for_efficient(query, key, value, bias), output, lse, unused, unused, 0.0, wanted, causal, scale=scale
    )
    return grad_query, *(term.unflatten(1, (key.shape[1], -1)).sum(dim=2) for term in shared)


def has_flash(query: Tensor) -> bool:
    """Whether FlashAttention takes such queries, on a GPU."""
    if query.is_cpu or query.dtype == torch.float32 or torch.version.hip:
        return False
    # Only some GPUs have a backward pass for the sizes in between.
    has_size = query.shape[-1] <= 192 or query.shape[-1] == 256
    return has_size and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _for_efficient(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """That kernel needs a key head for every query head, and a bias whose rows are aligned."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    if bias is not None:
        aligned = pad(bias, (0, -bias.shape[-1] % _BIAS_ALIGNMENT))[..., : bias.shape[-1]]
        bias = aligned.expand(*query.shape[:2], *bias.shape)
    return query, key, value, bias
