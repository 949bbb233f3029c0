"""Collectives on plain tensors. Every collective of a step goes through here.

Those that return a tensor take any strides: gloo gives wrong values for those it does not expect. Those named `start_`
return what to call to wait for them. On NCCL that makes the stream wait, not the host. Tensors that are passed in to be
filled must be flat and contiguous.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.comm.meter import metered
from launcher.comm.scratch import borrow, give_back
from launcher.comm.shared_memory import shared_memory_of
from launcher.topology.traffic import bus_factor

Wait = Callable[[], None]

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def is_gloo(group: ProcessGroup) -> bool:
    return dist.get_backend(group) == "gloo"


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the group, as a new tensor."""
    with _metered("all_reduce", tensor, group):
        if shared := shared_memory_of(group):
            total = tensor.new_empty(tensor.shape)
            shared.all_reduce(total.view(-1), tensor.detach().reshape(-1))
        else:
            total = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=group)
    return total


def start_all_reduce(flat: Tensor, group: ProcessGroup) -> Wait:
    """Start summing in place. All ranks must wait for their sums in the same order."""
    with _metered("all_reduce", flat, group):
        if shared := shared_memory_of(group):
            # It has no thread of its own, so nothing is lost by putting it off.
            return _waiting(group, partial(shared.all_reduce, flat, flat))
        return _waiting(group, dist.all_reduce(flat, group=group, async_op=True).wait)


def all_gather(tensor: Tensor, group: ProcessGroup, dim: int = 0) -> Tensor:
    """Every rank's tensor, end to end along `dim`."""
    return start_all_gather_along(tensor, group, dim)()


def start_all_gather_along(tensor: Tensor, group: ProcessGroup, dim: int) -> Callable[[], Tensor]:
    stacked = tensor.new_empty(group.size(), *tensor.shape)
    wait = start_all_gather(stacked.view(-1), tensor.detach().contiguous().view(-1), group)

    def finish() -> Tensor:
        wait()
        return stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous().detach()

    return finish


def start_all_gather(whole: Tensor, part: Tensor, group: ProcessGroup) -> Wait:
    with _metered("all_gather", whole, group):
        if shared := shared_memory_of(group):
            shared.all_gather(whole, part)
            return _done
        return _waiting(group, all_gather_single(whole, part, group=group, async_op=True).wait)


def reduce_scatter(tensor: Tensor, group: ProcessGroup, dim: int = 0) -> Tensor:
    """This rank's equal part, along `dim`, of the sum over the group."""
    return start_reduce_scatter_along(tensor, group, dim)()


def start_reduce_scatter_along(tensor: Tensor, group: ProcessGroup, dim: int) -> Callable[[], Tensor]:
    stacked = tensor.detach().unflatten(dim, (group.size(), -1)).movedim(dim, 0).contiguous()
    part = tensor.new_empty(stacked.shape[1:])
    wait = start_reduce_scatter(part.view(-1), stacked.view(-1), group)

    def finish() -> Tensor:
        wait()
        return part

    return finish


def start_reduce_scatter(part: Tensor, whole: Tensor, group: ProcessGroup) -> Wait:
    """`part` may be this rank's own part of `whole`."""
    with _metered("reduce_scatter", whole, group):
        if shared := shared_memory_of(group):
            shared.reduce_scatter(part, whole)
            return _done
        if not is_gloo(group):
            return _waiting(group, reduce_scatter_single(part, whole, group=group, async_op=True).wait)
        # gloo's own is an all-reduce underneath, and several times slower than this.
        terms = borrow(len(whole), whole.dtype, whole.device)
        work = dist.all_to_all_single(terms, whole, group=group, async_op=True)

    def add_up() -> None:
        work.wait()
        torch.sum(terms.view(group.size(), -1), dim=0, out=part)
        give_back(terms)

    return _waiting(group, add_up)


def all_to_all(
    tensor: Tensor, group: ProcessGroup, send: Sequence[int] | None = None, receive: Sequence[int] | None = None
) -> Tensor:
    """Send `send[r]` rows to rank r and get `receive[r]` rows from it; equal parts by default."""
    result = tensor.new_empty(len(tensor) if receive is None else sum(receive), *tensor.shape[1:])
    staying = send[group.rank()] / max(1, sum(send)) if send else 1 / group.size()
    with metered(group, tensor.nbytes * (1 - staying)):
        dist.all_to_all_single(result, tensor.contiguous(), receive and list(receive), send and list(send), group=group)
    return result


def broadcast(flat: Tensor, group: ProcessGroup) -> None:
    """The first rank's values, in place."""
    with _metered("broadcast", flat, group):
        dist.broadcast(flat, group=group, group_src=0)


def largest(values: Tensor, group: ProcessGroup, device: torch.device) -> Tensor:
    """Each element's maximum over the group, from the host and to the host. It waits for the device."""
    values = values.to(device, copy=True)
    with _metered("all_reduce", values, group):
        dist.all_reduce(values, dist.ReduceOp.MAX, group=group)
    return values.cpu()


def start_exchange(
    outgoing: Mapping[int, Tensor], like: Mapping[int, Tensor], group: ProcessGroup, device: torch.device
) -> Callable[[], dict[int, Tensor]]:
    """Start sending to some ranks of the group and receiving from some. Call the result to wait for what came.

    `like` gives the shape and dtype of what each will send, and `device` is the one the group runs on.
    """
    finish, sources = _start_point_to_point(list(outgoing.items()), list(like.items()), group, device), list(like)
    return lambda: dict(zip(sources, finish(), strict=True))


def start_pair_exchange(
    outgoing: Sequence[Tensor], like: Sequence[Tensor], group: ProcessGroup, device: torch.device
) -> Callable[[], list[Tensor]]:
    """`start_exchange` in a group of two, with any number of tensors."""
    peer = 1 - group.rank()
    return _start_point_to_point([(peer, one) for one in outgoing], [(peer, one) for one in like], group, device)


def _start_point_to_point(
    outgoing: list[tuple[int, Tensor]], like: list[tuple[int, Tensor]], group: ProcessGroup, device: torch.device
) -> Callable[[], list[Tensor]]:
    # gloo sends and receives in host memory only.
    wire = torch.device("cpu") if is_gloo(group) else device
    sent = [(peer, tensor.detach().to(wire).contiguous()) for peer, tensor in outgoing]
    received = [(peer, torch.empty(tensor.shape, dtype=tensor.dtype, device=wire)) for peer, tensor in like]
    homes = [device if tensor.is_meta else tensor.device for _, tensor in like]
    operations = [dist.P2POp(dist.irecv, tensor, group=group, group_peer=peer) for peer, tensor in received]
    operations += [dist.P2POp(dist.isend, tensor, group=group, group_peer=peer) for peer, tensor in sent]
    with metered(group, sum(tensor.nbytes for _, tensor in sent)):
        requests = dist.batch_isend_irecv(operations) if operations else []

    def finish() -> list[Tensor]:
        with metered(group):
            for request in requests:
                request.wait()
        operations.clear()
        return [tensor.to(home) for (_, tensor), home in zip(received, homes, strict=True)]

    return finish


def _metered(operation: str, whole: Tensor, group: ProcessGroup) -> Any:
    return metered(group, whole.nbytes * bus_factor(operation, group.size()))


def _waiting(group: ProcessGroup, wait: Callable[[], object]) -> Wait:
    def metered_wait() -> None:
        with metered(group):
            wait()

    return metered_wait


def _done() -> None:
    pass
