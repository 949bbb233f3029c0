"""What a step asks of torch, seen from outside the product: operators, collectives and reads of the device."""

import inspect
import time
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MATMULS = ("mm", "addmm", "addmm_")


class Operator(NamedTuple):
    name: str
    inputs: list
    """The shape and the type of each tensor."""
    group: str | None


class Operators(TorchDispatchMode):
    """Every operator in order, the backward pass's too."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        group = None
        if func.namespace == "c10d":
            boxed = next(leaf for leaf in leaves if isinstance(leaf, torch.ScriptObject))
            group = ProcessGroup.unbox(boxed).group_desc
        inputs = [(tuple(leaf.shape), leaf.dtype) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.seen.append(Operator(func.overloadpacket.__name__, inputs, group))
        return func(*args, **(kwargs or {}))

    def named(self, *names):
        return [one for one in self.seen if one.name in names]

    def collectives(self):
        return [one for one in self.seen if one.group is not None]


class _HostReads(TorchFunctionMode):
    """On CPUs all tensors are on the host. So one counts as the host's only if `cpu()` or NumPy gave it."""

    READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique")

    def __init__(self):
        super().__init__()
        self.count, self._on_host = 0, torch.utils.weak.WeakIdKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        on_host = bool(tensors) and all(tensor in self._on_host for tensor in tensors)
        by_mask = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if (name in self.READS or by_mask) and not on_host:
            self.count += 1
        for tensor in tree_leaves(result) if on_host or name == "cpu" else ():
            if isinstance(tensor, torch.Tensor):
                self._on_host[tensor] = True
        return result

    def note_on_host(self, tensor):
        self._on_host[tensor] = True


@contextmanager
def host_reads():
    """Counts what would make the host wait for a GPU."""
    reads, from_numpy = _HostReads(), torch.from_numpy

    def noting_array(array):
        tensor = from_numpy(array)
        # What `to_device` makes would be on the GPU.
        if inspect.currentframe().f_back.f_globals["__name__"] != "launcher.comm.device":
            reads.note_on_host(tensor)
        return tensor

    torch.from_numpy = noting_array
    try:
        with reads:
            yield reads
    finally:
        torch.from_numpy = from_numpy


def once_settled(count):
    """`count()` of live tensors. gloo's thread lets go of a collective's a moment after the wait for it ends."""
    before, now = None, count()
    while now != before:
        time.sleep(0.05)
        before, now = now, count()
    return now
