"""Collectives with gradients, which a compiled layer keeps in its graph. Each is a pair of plain ones.

They are the regions of Megatron-LM (https://arxiv.org/abs/1909.08053) and of its sequence parallelism
(https://arxiv.org/abs/2205.05198).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.comm import collectives
from launcher.operators.opaque import opaque
from launcher.operators.tape import costly


def copy_to_region(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Nothing forward; the sum backward. For a tensor that all ranks hold and each uses for its own part."""
    return _CopyToRegion.apply(tensor, group)


def reduce_from_region(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum forward; nothing backward. For terms of a tensor that all ranks go on to use alike."""
    return _ReduceFromRegion.apply(tensor, group)


def scatter_to_region(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """This rank's part forward; a gather backward."""
    return _ScatterToRegion.apply(tensor, group, dim)


def gather_from_region(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """A gather forward; this rank's part backward. For a whole that all ranks go on to use alike."""
    return _GatherFromRegion.apply(tensor, group, dim)


def gather_from_sequence_region(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """A gather forward; a reduce-scatter backward. For a whole that each rank uses for its own part."""
    return _GatherFromSequenceRegion.apply(tensor, group, dim)


def reduce_scatter_to_sequence_region(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """A reduce-scatter forward; a gather backward."""
    return _ReduceScatterToSequenceRegion.apply(tensor, group, dim)


def all_to_all(tensor: Tensor, group: ProcessGroup, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """An all-to-all forward, and the opposite one backward."""
    return _AllToAll.apply(tensor, group, list(send), list(receive))


def local_chunk(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    length = tensor.shape[dim] // group.size()
    return tensor.narrow(dim, group.rank() * length, length)


def _resized(tensor: Tensor, dim: int, length: int) -> Tensor:
    return tensor.new_empty(*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])


# A sum is copied to the tape, since a replayed row linear leaves nothing to sum again.
@opaque("(Tensor tensor, str group) -> Tensor", lambda tensor, group: tensor.new_empty(tensor.shape))
def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """With no gradient."""
    return costly(lambda: [collectives.all_reduce(tensor, group)], copy=True)[0]


@opaque(
    "(Tensor tensor, str group, int dim) -> Tensor",
    lambda tensor, group, dim: _resized(tensor, dim, tensor.shape[dim] // group.size()),
)
def _reduce_scatter(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    return costly(lambda: [collectives.reduce_scatter(tensor, group, dim)], copy=True)[0]


@opaque(
    "(Tensor tensor, str group, int dim) -> Tensor",
    lambda tensor, group, dim: _resized(tensor, dim, tensor.shape[dim] * group.size()),
)
def all_gather(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """With no gradient. No tape keeps it, since the whole is what sequence parallelism is there not to hold."""
    return collectives.all_gather(tensor, group, dim)


@opaque(
    "(Tensor tensor, str group, SymInt[] send, SymInt[] receive) -> Tensor",
    lambda tensor, group, send, receive: _resized(tensor, 0, sum(receive)),
)
def _all_to_all(tensor: Tensor, group: ProcessGroup, send: list[int], receive: list[int]) -> Tensor:
    return costly(lambda: [collectives.all_to_all(tensor, group, send, receive)], copy=True)[0]


class _CopyToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return all_reduce(grad, ctx.group), None


class _ReduceFromRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        return all_reduce(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _ScatterToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return local_chunk(tensor, group, dim).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return all_gather(grad, ctx.group, ctx.dim), None, None


class _GatherFromRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return all_gather(tensor, group, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return local_chunk(grad, ctx.group, ctx.dim), None, None


class _GatherFromSequenceRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return all_gather(tensor, group, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _reduce_scatter(grad, ctx.group, ctx.dim), None, None


class _ReduceScatterToSequenceRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return _reduce_scatter(tensor, group, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return all_gather(grad, ctx.group, ctx.dim), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, send: list[int], receive: list[int]) -> Tensor:
        ctx.group, ctx.send, ctx.receive = group, send, receive
        return _all_to_all(tensor, group, send, receive)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _all_to_all(grad, ctx.group, ctx.receive, ctx.send), None, None, None
