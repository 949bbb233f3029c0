"""Convolutions and pooling. Each rank computes its even share of the result, from the window that this share sees."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from .halos import gather, on_window, overlap
from .strips import Strip, name_of, require, require_last, rule


@rule("conv1d conv2d conv3d")
def _convolution(
    func: Any,
    input: Strip,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    require_last(func, input, weight, bias)
    stride, dilation = _for_each_dim(func, stride, dilation)
    reaches = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
    if padding == "same":
        padding, extra = [reach // 2 for reach in reaches], [reach % 2 for reach in reaches]
    else:
        (padding,), extra = _for_each_dim(func, 0 if padding == "valid" else padding), [0] * len(reaches)

    def convolve(window: Tensor) -> Tensor:
        if any(extra[:-1]):
            window = nn.functional.pad(window, [0, 0, *(side for one in reversed(extra[:-1]) for side in (0, one))])
        return func(window, weight, bias, stride, [*padding[:-1], 0], dilation, groups)

    width = (input.width + 2 * padding[-1] + extra[-1] - reaches[-1] - 1) // stride[-1] + 1
    return _sliding(input, width, reaches[-1], stride[-1], padding[-1], lambda window, _: convolve(window))


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    func: Any,
    input: Strip,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    require_last(func, input, weight, bias)
    stride, padding, output_padding, dilation = _for_each_dim(func, stride, padding, output_padding, dilation)
    step, pad, reach = stride[-1], padding[-1], (weight.shape[-1] - 1) * dilation[-1]
    width = (input.width - 1) * step - 2 * pad + reach + output_padding[-1] + 1
    if width < input.ranks.count:
        return func(gather(input), weight, bias, stride, padding, output_padding, groups, dilation)

    def sources(span: range) -> range:
        """Column i adds to `i * step - pad` and the `reach` after it. Their results must also cover all of `span`."""
        first, last = span[0] + pad, span[-1] + pad
        return range(min(-((reach - first) // step), first // step), max(last // step, -((reach - last) // step)) + 1)

    def convolve(window: Tensor) -> Tensor:
        return func(window, weight, bias, stride, [*padding[:-1], 0], [*output_padding[:-1], 0], groups, dilation)

    spans = input.ranks.spans(width)
    mine, result = spans[input.ranks.index], on_window(input, [sources(span) for span in spans], convolve)
    return input.like(result.narrow(-1, mine.start + pad - sources(mine).start * step, len(mine)).clone(), width=width)


@rule("max_pool1d max_pool2d max_pool3d", [nn.functional])
def _max_pool(
    func: Any,
    input: Strip,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    require_last(func, input)
    require(not return_indices, func, "with return_indices")
    kernel, stride, padding, dilation = _for_each_dim(func, kernel_size, stride or kernel_size, padding, dilation)
    reach = (kernel[-1] - 1) * dilation[-1]

    def pool(window: Tensor, span: range) -> Tensor:
        return func(window, kernel, stride, [*padding[:-1], 0], dilation, ceil_mode)

    width = _pooled_width(input.width, reach, stride[-1], padding[-1], ceil_mode)
    return _sliding(input, width, reach, stride[-1], padding[-1], pool, fill=-inf)


@rule("avg_pool1d avg_pool2d avg_pool3d", [nn.functional])
def _average_pool(
    func: Any,
    input: Strip,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    require_last(func, input)
    kernel, stride, padding = _for_each_dim(func, kernel_size, stride or kernel_size, padding)
    size, step, pad = kernel[-1], stride[-1], padding[-1]
    counted = range(-pad, input.width + pad) if count_include_pad else range(input.width)

    def pool(window: Tensor, span: range) -> Tensor:
        arguments = (window, kernel, stride, [*padding[:-1], 0], ceil_mode, count_include_pad)
        if divisor_override:
            return func(*arguments, divisor_override)
        result, seen = func(*arguments), _seen_by(span, size - 1, step, pad)
        if overlap(seen, counted) == seen:
            return result
        # The zeros beyond the ends were counted like any other column.
        starts = torch.arange(span.start, span.stop, device=window.device) * step - pad
        counts = (starts + size).clamp(max=counted.stop) - starts.clamp(min=counted.start)
        return (result * (size / counts)).to(result.dtype)

    return _sliding(input, _pooled_width(input.width, size - 1, step, pad, ceil_mode), size - 1, step, pad, pool)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", [nn.functional])
def _adaptive_average_pool(func: Any, input: Strip, output_size: Any) -> Tensor:
    """The result is whole."""
    require_last(func, input)
    (sizes,) = _for_each_dim(func, output_size)
    count, mine = sizes[-1] or input.width, input.ranks.spans(input.width)[input.ranks.index]
    if count == input.width:
        return input.like(func(input.local, [*sizes[:-1], len(mine)]))
    sums = []
    for span in _bins(input.width, count):
        here = overlap(span, mine)
        part = input.local.narrow(-1, here.start - mine.start if here else 0, len(here))
        sums.append(part.sum(-1, dtype=torch.promote_types(input.dtype, torch.float32)) / len(span))
    return input.ranks.total(func(torch.stack(sums, -1), [*sizes[:-1], count])).to(input.dtype)


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", [nn.functional])
def _adaptive_max_pool(func: Any, input: Strip, output_size: Any, return_indices: bool = False) -> Tensor:
    """The result is whole."""
    require_last(func, input)
    require(not return_indices, func, "with return_indices")
    (sizes,) = _for_each_dim(func, output_size)
    count, mine = sizes[-1] or input.width, input.ranks.spans(input.width)[input.ranks.index]
    if count == input.width:
        return input.like(func(input.local, [*sizes[:-1], len(mine)]))
    maxima, places = [], []
    for span in _bins(input.width, count):
        # A rank with no column of this bin offers one that cannot win.
        here = overlap(span, mine) or mine[:1]
        value, index = func(input.local[..., here.start - mine.start : here.stop - mine.start], [*sizes[:-1], 1], True)
        maxima.append(value if here.start in span else value - inf)
        places.append(index // len(here) * input.width + here.start + index % len(here))
    values, indices = (input.ranks.of_each(torch.cat(found, -1)) for found in (maxima, places))
    # Of equal values, one process takes the first in memory, and only that one gets a gradient.
    first = indices.masked_fill(values < values.amax(-1, keepdim=True), input.numel()).argmin(-1, keepdim=True)
    return values.gather(-1, first).squeeze(-1)


def _bins(width: int, count: int) -> list[range]:
    return [range(index * width // count, -(-(index + 1) * width // count)) for index in range(count)]


def _sliding(
    input: Strip,
    width: int,
    reach: int,
    step: int,
    pad: int,
    compute: Callable[[Tensor, range], Tensor],
    fill: float = 0,
) -> Tensor:
    """`compute` makes a span of the result from its window. A result too narrow to share is whole on every rank."""
    ranks = input.ranks
    spans = ranks.spans(width) if width >= ranks.count else [range(width)] * ranks.count
    wanted = [_seen_by(span, reach, step, pad) for span in spans]
    result = on_window(input, wanted, lambda window: compute(window, spans[ranks.index]), fill)
    return input.like(result, width=width) if width >= ranks.count else result


def _seen_by(span: range, reach: int, step: int, pad: int) -> range:
    return range(span[0] * step - pad, span[-1] * step - pad + reach + 1)


def _pooled_width(width: int, reach: int, step: int, pad: int, ceil_mode: bool) -> int:
    room = width + 2 * pad - reach - 1
    if not ceil_mode:
        return room // step + 1
    # A last window that would start in the padding is dropped.
    last = -(-room // step)
    return last if last * step >= width + pad else last + 1


def _for_each_dim(func: Any, *settings: Any) -> list[list[Any]]:
    dims = int(name_of(func)[-2])
    lists = [[setting] if isinstance(setting, int) else list(setting) for setting in settings]
    return [one * dims if len(one) == 1 else one for one in lists]
