"""Collectives with gradients: each is a pair of plain ones, one for each direction."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.comm import collectives

_Move = Callable[[Tensor], Tensor]


def copy_to(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Nothing forward; the sum backward. For a tensor that all ranks hold and each uses for its own part."""
    return _pair(tensor, torch.Tensor.detach, lambda grad: collectives.all_reduce(grad, group))


def sum_from(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum forward; nothing backward. For terms of a tensor that all ranks go on to use alike."""
    return _pair(tensor, lambda value: collectives.all_reduce(value, group), lambda grad: grad)


def split(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """This rank's part forward; a gather backward."""
    return _pair(
        tensor,
        lambda value: own_part(value, group, dim).clone(memory_format=torch.contiguous_format),
        lambda grad: collectives.all_gather(grad, group, dim),
    )


def join(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """A gather forward; this rank's part backward. For a whole that all ranks go on to use alike."""
    return _pair(
        tensor,
        lambda value: collectives.all_gather(value, group, dim).detach(),
        lambda grad: own_part(grad, group, dim),
    )


def gather(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """A gather forward; a reduce-scatter backward. For a whole that each rank uses for its own part."""
    return _pair(
        tensor,
        lambda value: collectives.all_gather(value, group, dim).detach(),
        lambda grad: collectives.reduce_scatter(grad, group, dim),
    )


def scatter_sum(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """A reduce-scatter forward; a gather backward."""
    return _pair(
        tensor,
        lambda value: collectives.reduce_scatter(value, group, dim),
        lambda grad: collectives.all_gather(grad, group, dim),
    )


def all_to_all(tensor: Tensor, group: ProcessGroup, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """An all-to-all forward, and the opposite one backward."""
    return _pair(
        tensor,
        lambda value: collectives.all_to_all(value, group, send, receive),
        lambda grad: collectives.all_to_all(grad, group, receive, send),
    )


def own_part(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    length = tensor.shape[dim] // group.size()
    return tensor.narrow(dim, group.rank() * length, length)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: _Move, backward: _Move) -> Tensor:
        ctx.move = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.move(grad), None, None


# Compiled layers break their graph here, so that ranks never differ in the order of their collectives.
_pair: Callable[[Tensor, _Move, _Move], Tensor] = torch.compiler.disable(_Pair.apply)
