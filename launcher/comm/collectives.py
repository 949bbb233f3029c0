"""Collectives on plain tensors. Each takes any strides: gloo gives wrong values for those it does not expect."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.comm.shared_memory import shared_memory_of

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def is_gloo(group: ProcessGroup) -> bool:
    return dist.get_backend(group) == "gloo"


def wire_device(group: ProcessGroup, device: torch.device) -> torch.device:
    """Where a tensor must be for a send or a receive: gloo does those in host memory only."""
    return torch.device("cpu") if is_gloo(group) else device


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the group, as a new tensor."""
    if shared := shared_memory_of(group):
        total = tensor.new_empty(tensor.shape)
        shared.all_reduce(total.view(-1), tensor.detach().reshape(-1))
        return total
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def start_all_reduce(flat: Tensor, group: ProcessGroup) -> Callable[[], object]:
    """Start summing in place. Call the result to wait for the sum, in the same order on all ranks."""
    if shared := shared_memory_of(group):
        return partial(shared.all_reduce, flat, flat)  # It has no thread of its own, so nothing is lost by waiting.
    return dist.all_reduce(flat, group=group, async_op=True).wait


def all_gather(tensor: Tensor, group: ProcessGroup, dim: int = 0) -> Tensor:
    """Every rank's tensor, end to end along `dim`."""
    stacked = tensor.new_empty(group.size(), *tensor.shape)
    gather = shared.all_gather if (shared := shared_memory_of(group)) else partial(all_gather_single, group=group)
    gather(stacked.view(-1), tensor.detach().contiguous().view(-1))
    return stacked.movedim(0, dim).flatten(dim, dim + 1)


def reduce_scatter(tensor: Tensor, group: ProcessGroup, dim: int = 0) -> Tensor:
    """This rank's equal part, along `dim`, of the sum over the group."""
    stacked = tensor.unflatten(dim, (group.size(), -1)).movedim(dim, 0).contiguous()
    part = tensor.new_empty(stacked.shape[1:])
    reduce_scatter_into(part.view(-1), stacked.view(-1), group)
    return part


def reduce_scatter_into(part: Tensor, whole: Tensor, group: ProcessGroup) -> None:
    """`reduce_scatter` for flat, contiguous tensors."""
    if shared := shared_memory_of(group):
        shared.reduce_scatter(part, whole.detach())
    elif is_gloo(group):
        # gloo's own is an all-reduce underneath, and several times slower than this.
        torch.sum(all_to_all(whole, group).view(group.size(), -1), dim=0, out=part)
    else:
        reduce_scatter_single(part, whole, group=group)


def all_to_all(
    tensor: Tensor, group: ProcessGroup, send: Sequence[int] | None = None, receive: Sequence[int] | None = None
) -> Tensor:
    """Send `send[r]` rows to rank r and get `receive[r]` rows from it; equal parts by default."""
    result = tensor.new_empty(len(tensor) if receive is None else sum(receive), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), receive and list(receive), send and list(send), group=group)
    return result


def start_exchange(
    outgoing: Mapping[int, Tensor], like: Mapping[int, Tensor], group: ProcessGroup, device: torch.device
) -> Callable[[], dict[int, Tensor]]:
    """Start sending to some ranks of the group and receiving from some. Call the result to wait for what came.

    `like` gives the shape, dtype and device of what each will send, and `device` is the one the group runs on.
    """
    wire = wire_device(group, device)
    sent = {peer: tensor.to(wire).contiguous() for peer, tensor in outgoing.items()}
    received = {peer: torch.empty(tensor.shape, dtype=tensor.dtype, device=wire) for peer, tensor in like.items()}
    operations = [dist.P2POp(dist.irecv, tensor, group=group, group_peer=peer) for peer, tensor in received.items()]
    operations += [dist.P2POp(dist.isend, tensor, group=group, group_peer=peer) for peer, tensor in sent.items()]
    requests = dist.batch_isend_irecv(operations) if operations else []

    def finish() -> dict[int, Tensor]:
        for request in requests:
            request.wait()
        operations.clear()
        return {peer: tensor.to(like[peer].device) for peer, tensor in received.items()}

    return finish
