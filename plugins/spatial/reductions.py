"""Norms, sums and means. Those that reach across the cut add up a few numbers over the ranks."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from .strips import Strip, require, require_last, rule


@rule("group_norm", [nn.functional])
def _group_norm(
    func: Any, input: Strip, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    require_last(func, input, weight, bias)
    require(input.ndim > 2, func, "over split channels")
    ranks, local = input.ranks, input.local
    # Every rank gets each one's mean and variance. Sums of squares would cancel where the mean is large.
    moments = _Moments.apply(local, num_groups)
    means, variances = ranks.of_each(moments)
    shares = torch.full_like(means[0, 0], input.width // ranks.count / input.width)
    shares[: input.width % ranks.count] += 1 / input.width
    mean = (shares * means).sum(-1, keepdim=True)
    variance = (shares * (variances + (means - mean).square())).sum(-1, keepdim=True)

    channels = local.shape[1] // num_groups
    # From here on they are [rows, channels].
    scale, mean = (one.expand(-1, -1, channels).flatten(1) for one in ((variance + eps).rsqrt(), mean))
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    shape = (*scale.shape, *[1] * (local.ndim - 2))
    return input.like(torch.addcmul(shift.view(shape), local, scale.view(shape)).to(local.dtype))


class _Moments(torch.autograd.Function):
    """[2, rows, groups]: each group's mean and variance. It keeps no fp32 copy of a 16-bit strip."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, groups: int) -> Tensor:
        grouped = local.reshape(len(local), groups, -1)
        mean = grouped.mean(-1, keepdim=True, dtype=_wide(local))
        ctx.save_for_backward(local, mean)
        return torch.stack([mean.squeeze(-1), (grouped - mean).square_().mean(-1)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        local, mean = ctx.saved_tensors
        centred = local.reshape(*mean.shape[:2], -1) - mean
        of_mean, of_variance = grad[..., None] / centred.shape[-1]
        return centred.mul_(2 * of_variance).add_(of_mean).view(local.shape).to(local.dtype), None


@rule("instance_norm", [nn.functional])
def _instance_norm(
    func: Any,
    input: Strip,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    require(running_mean is None and running_var is None, func, "with running statistics")
    return _group_norm(func, input, input.shape[1], weight, bias, eps)


@rule("batch_norm", [nn.functional])
def _batch_norm(
    func: Any,
    input: Strip,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    require_last(func, input, weight, bias)
    require(not training and input.ndim > 2, func, "with the statistics of the batch")
    return input.like(func(input.local, running_mean, running_var, weight, bias, training, momentum, eps))


@rule("layer_norm rms_norm", [nn.functional])
def _layer_norm(func: Any, input: Strip, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    require(isinstance(input, Strip) and -input.cut > len(normalized_shape), func, "over the split dim")
    return input.like(func(input.local, normalized_shape, *args, **kwargs))


@rule("linear", [nn.functional])
def _linear(func: Any, input: Strip, weight: Tensor, bias: Any = None) -> Tensor:
    require(isinstance(input, Strip) and input.cut != -1, func, "over the split dim")
    require(weight.ndim == 2, func, "with a weight that is no matrix")
    return input.like(func(input.local, weight, bias))


@rule("softmax log_softmax glu cumsum")
def _along_one_dim(func: Any, input: Strip, dim: int | None = None, *args: Any, **kwargs: Any) -> Tensor:
    require(dim is not None and not input.is_cut(dim), func, "over the split dim")
    return input.like(func(input.local, dim, *args, **kwargs))


@rule("normalize", [nn.functional])
def _normalize(func: Any, input: Strip, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Tensor:
    require(not any(map(input.is_cut, _dims(input, dim))), func, "over the split dim")
    return input.like(func(input.local, p, dim, eps))


@rule("sum mean")
def _sum(func: Any, input: Strip, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Over the split dim the result is whole."""
    dims = _dims(input, dim)
    if not any(map(input.is_cut, dims)):
        return _reduced(input, dims, func(input.local, dims, keepdim, dtype=dtype))
    require(input.is_floating_point(), func, "of whole numbers")
    total = input.ranks.total(input.local.sum(dims, keepdim, dtype=_wide(input)))
    if func in (torch.mean, Tensor.mean):
        total = total / prod(input.shape[one] for one in dims)
    return total.to(dtype or input.dtype)


@rule("amax amin var std max min logsumexp")
def _other_reduction(func: Any, input: Strip, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    require(not isinstance(dim, Tensor), func, "of two tensors, unlike maximum and minimum,")
    require(not isinstance(dim, bool) and not any(map(input.is_cut, _dims(input, dim))), func, "over the split dim")
    result = func(input.local, dim, *args, **kwargs)
    if isinstance(result, Tensor):
        return _reduced(input, _dims(input, dim), result)
    return type(result)([_reduced(input, _dims(input, dim), one) for one in result])


def _reduced(input: Strip, dims: list[int], local: Tensor) -> Strip:
    behind = sum(dim % input.ndim > input.cut % input.ndim for dim in dims)
    return input.like(local, input.cut if local.ndim == input.ndim else input.cut + behind)


def _dims(input: Strip, dim: Any) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(input.ndim))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
