"""torch's random operations, with their numbers taken from a `Chance`. Each has the arguments of the original."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.compat.torch import is_plain
from launcher.randomness.keys import scale_for


class Chance(ABC):
    """Each call is one draw."""

    @abstractmethod
    def kept(self, shape: Sequence[int], rate: float, of: Tensor) -> Tensor:
        """bool, False with probability `rate`. It is a mask for the tensor `of`."""

    @abstractmethod
    def uniform(self, shape: Sequence[int]) -> Tensor:
        """fp32, above 0 and below 1."""


def dropout(chance: Chance, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _dropout_of_dims(input.ndim, chance, input, p, training, inplace)


def _channel_dropout(batched_ndim: int, chance: Chance, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch takes an input with fewer dims for one sample, whose channels are on dim 0."""
    return _dropout_of_dims(2 if input.ndim == batched_ndim else 1, chance, input, *args, **kwargs)


def _dropout_of_dims(
    dims: int, chance: Chance, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Elements share their fate if they differ only behind the first `dims` dims."""
    if not training or not p:
        return input
    kept = chance.kept((*input.shape[:dims], *[1] * (input.ndim - dims)), p, input)
    if not is_plain(input):
        # Such a tensor keeps only its own part of a mask that is made like it.
        dropped = torch.zeros_like(input, dtype=torch.bool) | ~kept
        return (input if inplace else input.clone()).masked_fill_(dropped, 0).mul_(scale_for(p))
    result = _Masked.apply(input, kept.expand(input.shape), scale_for(p))
    return input.copy_(result) if inplace else result


class _Masked(torch.autograd.Function):
    """Dropout's backward kernel is a fused `tensor * kept * scale`, and serves both passes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return torch.ops.aten.native_dropout_backward(tensor, kept, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.native_dropout_backward(grad, ctx.saved_tensors[0], ctx.scale), None, None


def _rand(chance: Chance, *size: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    dtype = dtype or torch.float32
    # Rounding to 16 bits could give a 1.
    return chance.uniform(_shape(size)).clamp(max=1 - torch.finfo(dtype).eps / 2).to(device or "cpu", dtype)


def _randn(chance: Chance, *size: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    return torch.special.ndtri(chance.uniform(_shape(size))).to(device or "cpu", dtype or torch.float32)


def _like(make: Callable[..., Tensor], chance: Chance, input: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    return make(chance, input.shape, dtype=dtype or input.dtype, device=input.device)


def _bernoulli(chance: Chance, input: Tensor) -> Tensor:
    return (chance.uniform(input.shape) < input).to(input.dtype)


def _bernoulli_(chance: Chance, input: Tensor, p: float | Tensor = 0.5) -> Tensor:
    return input.copy_(chance.uniform(input.shape) < p)


def _uniform_(chance: Chance, input: Tensor, low: float = 0.0, to: float = 1.0) -> Tensor:
    return input.copy_(low + (to - low) * chance.uniform(input.shape))


def _normal_(chance: Chance, input: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return input.copy_(mean + std * torch.special.ndtri(chance.uniform(input.shape)))


def _exponential_(chance: Chance, input: Tensor, lambd: float = 1.0) -> Tensor:
    return input.copy_(-chance.uniform(input.shape).log() / lambd)


def _shape(size: tuple[Any, ...]) -> Sequence[int]:
    return size[0] if len(size) == 1 and isinstance(size[0], tuple | list) else size


def is_one_number(func: Any, args: tuple[Any, ...]) -> bool:
    """As transformers draws to decide whether to skip a layer, even at a rate of 0."""
    return func is torch.rand and len(args) == 1 and isinstance(args[0], tuple | list) and not args[0]


OPERATIONS: dict[Any, Callable[..., Tensor]] = {
    functional.dropout: dropout,
    functional.dropout1d: partial(_channel_dropout, 3),
    functional.dropout2d: partial(_dropout_of_dims, 2),
    functional.dropout3d: partial(_channel_dropout, 5),
    torch.rand: _rand,
    torch.rand_like: partial(_like, _rand),
    torch.randn: _randn,
    torch.randn_like: partial(_like, _randn),
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli_: _bernoulli_,
    Tensor.uniform_: _uniform_,
    Tensor.normal_: _normal_,
    Tensor.exponential_: _exponential_,
}
UNSEEN_WHEN_COMPILED = (torch.rand_like, torch.randn_like)
"""The compiler shows no function mode these, and would draw them from torch's generator."""
