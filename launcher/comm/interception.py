"""Metering the collectives that others make, such as DeepSpeed or a plugin, by replacing methods of torch's groups."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, Work

from launcher.comm.meter import Meter
from launcher.compat.torch import PRIVATE_GROUP_METHODS
from launcher.topology.traffic import bus_factor

# Each method's operation, and the argument that holds the whole message.
_METHODS = {
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", 0),
    "allgather": ("all_gather", 0),
    "all_gather_single": ("all_gather", 0),
    "all_gather_single_coalesced": ("all_gather", 0),
    "reduce_scatter": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1),
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1),
    "alltoall": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
    "broadcast": ("broadcast", 0),
    "reduce": ("broadcast", 0),
    "send": ("send", 0),
    "recv": ("wait", None),
    "barrier": ("wait", None),
    # Their names before torch 2.13.
    "allgather_into_tensor_coalesced": ("all_gather", 0),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", 1),
    "alltoall_base": ("all_to_all", 1),
    **PRIVATE_GROUP_METHODS,
}
METHODS = {method: use for method, use in _METHODS.items() if hasattr(ProcessGroup, method)}


def sent_bytes(method: str, group: ProcessGroup, args: tuple[Any, ...]) -> float:
    """What this rank sends in one call of a group's method."""
    operation, position = METHODS[method]
    if position is None:
        return 0
    size = _bytes(args[position])
    if method in ("all_to_all_single", "alltoall_base") and (splits := args[3]):
        return size * (1 - splits[group.rank()] / max(1, sum(splits)))
    return size * bus_factor(operation, group.size())


def _bytes(tensors: Any) -> int:
    return tensors.numel() * tensors.element_size() if isinstance(tensors, Tensor) else sum(map(_bytes, tensors))


@contextmanager
def intercepting(meter: Meter) -> Iterator[None]:
    """Show `meter` every collective of this process."""
    # By id, since holding a finished work would keep its tensors alive.
    group_of_work: dict[int, ProcessGroup] = {}

    def counted(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            with meter.span(group, sent_bytes(method, group, args)):
                work = original(group, *args, **kwargs)
            group_of_work[id(work)] = group
            return work

        return call

    def timed(original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(work: Work, *args: Any, **kwargs: Any) -> Any:
            if (group := group_of_work.pop(id(work), None)) is None:
                return original(work, *args, **kwargs)
            with meter.span(group, 0):
                return original(work, *args, **kwargs)

        return wait

    with ExitStack() as stack:
        replacements: list[tuple[type, str, Any]] = [(Work, "wait", timed(Work.wait))]
        replacements += [(ProcessGroup, name, counted(name, getattr(ProcessGroup, name))) for name in METHODS]
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, replacement)
        yield
