"""Operations in which a column of the result depends on that column alone."""

from typing import Any

import torch
from torch import Tensor, nn

from .resizing import crop
from .strips import Strip, local_of, name_of, require, require_last, rule

_ELEMENTWISE = """
    add sub mul div true_divide neg pow square sqrt rsqrt reciprocal abs sign exp expm1 log log1p sin cos erf lerp
    addcmul addcdiv clamp clamp_min clamp_max clip maximum minimum masked_fill nan_to_num floor ceil round
    relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid logsigmoid tanh softplus softsign hardtanh hardswish
    hardsigmoid eq ne lt le gt ge logical_and logical_or logical_not isnan isfinite
"""
_OPERATORS = """
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __truediv__ __rtruediv__ __rdiv__
    __itruediv__ __idiv__ __pow__ __rpow__ __ipow__ __neg__ __abs__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    __and__ __or__ __invert__ float double half bfloat16 bool long int
"""


@rule(_ELEMENTWISE)
@rule(" ".join(f"{name}_" for name in _ELEMENTWISE.split()))
@rule(_OPERATORS, [Tensor])
@rule("clone contiguous detach requires_grad_ zeros_like ones_like full_like expand_as where")
def _elementwise(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    values = [*args, *kwargs.values()]
    require(func is not torch.where or len(values) == 3, func, "with one argument")
    strip = _alike(func, values)
    return strip.like(
        func(*(_part(strip, value) for value in args), **{key: _part(strip, value) for key, value in kwargs.items()})
    )


@rule("to type_as new_empty new_zeros new_ones new_full new_tensor", [Tensor])
def _with_type(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if name_of(func).startswith("new_"):
        return func(local_of(input), *args, **kwargs)
    result = func(local_of(input), *map(local_of, args), **{key: local_of(value) for key, value in kwargs.items()})
    return input.like(result) if isinstance(input, Strip) else result


@rule("view_as")
def _view_as(func: Any, input: Tensor, other: Tensor) -> Tensor:
    require(isinstance(input, Strip) and input.shape == other.shape, func, "another shape")
    return _elementwise(func, input, other)


@rule("prelu")
def _prelu(func: Any, input: Strip, weight: Tensor) -> Tensor:
    require_last(func, input, weight)
    require(input.ndim > 2, func, "over split channels")
    return input.like(func(input.local, weight))


@rule("dropout dropout1d dropout2d dropout3d", [nn.functional])
def _dropout(func: Any, input: Strip, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """All ranks draw the mask of the whole, so that it does not depend on where the cuts are."""
    if not training or not p:
        return input
    shape = input.shape
    if func is not nn.functional.dropout:
        require(input.cut == -1 and input.ndim == int(name_of(func)[-2]) + 2, func, "of another shape than its own")
        shape = torch.Size([*shape[:2], *[1] * (input.ndim - 2)])
    mask = _part(input, func(input.local.new_ones(shape), p, training)).clone()
    return input.like(input.local.mul_(mask) if inplace else input.local * mask)


@rule("cat concat concatenate")
def _cat(func: Any, tensors: Any, dim: int = 0) -> Tensor:
    strip = _alike(func, tensors)
    require(not strip.is_cut(dim), func, "along the split dim")
    return strip.like(func([_part(strip, tensor) for tensor in tensors], dim))


@rule("chunk split")
def _split(func: Any, input: Strip, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    require(not input.is_cut(args[1] if len(args) > 1 else kwargs.get("dim", 0)), func, "along the split dim")
    return tuple(map(input.like, func(input.local, *args, **kwargs)))


@rule("narrow")
def _narrow(func: Any, input: Strip, dim: int, start: int, length: int) -> Tensor:
    if input.is_cut(dim):
        return crop(func, input, range(input.width)[start:][:length])
    return input.like(func(input.local, dim, start, length))


@rule("__getitem__", [Tensor])
def _index(func: Any, input: Strip, index: Any) -> Tensor:
    entries = list(index) if isinstance(index, tuple) else [index]
    is_plain = all(entry is None or entry is ... or type(entry) in (int, slice) for entry in entries)
    require(is_plain, func, "with anything but numbers and slices")
    if ... not in entries:
        entries.append(...)
    # Spell the ellipsis out, so that each dim has an entry.
    ellipsis, named = entries.index(...), sum(entry is not None for entry in entries) - 1
    entries[ellipsis : ellipsis + 1] = [slice(None)] * (input.ndim - named)
    # The split dim's entry is taken out of the local index, and applied by `crop`.
    place = [place for place, entry in enumerate(entries) if entry is not None][input.cut]
    kept, entries[place] = entries[place], slice(None)
    require(isinstance(kept, slice), func, "of one column of the split dim")
    cut = -sum(not isinstance(entry, int) for entry in entries[place:])
    return crop(func, input.like(input.local[tuple(entries)], cut), range(input.width)[kept])


@rule("permute transpose movedim unsqueeze")
def _move_dims(func: Any, input: Strip, *args: Any, **kwargs: Any) -> Tensor:
    # The same operation on a tensor whose only long dim is the split one shows where that goes.
    marker = torch.empty([2 if input.is_cut(dim) else 1 for dim in range(input.ndim)])
    shape = func(marker, *args, **kwargs).shape
    return input.like(func(input.local, *args, **kwargs), shape.index(2) - len(shape))


def _alike(func: Any, values: Any) -> Strip:
    """The first of the strips among `values`, whose columns must lie side by side."""
    first, *others = (value for value in values if isinstance(value, Strip))
    is_alike = all((other.cut, other.width) == (first.cut, first.width) for other in others)
    require(is_alike, func, "of tensors that are split along different dims")
    return first


def _part(strip: Strip, value: Any) -> Any:
    """What of an operand meets this rank's columns."""
    if isinstance(value, Strip):
        return value.local
    if isinstance(value, Tensor) and value.ndim >= -strip.cut and value.shape[strip.cut] == strip.width:
        return strip.ranks.part(value, strip.cut)
    return value
