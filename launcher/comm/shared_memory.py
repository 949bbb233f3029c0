"""Collectives through shared memory, for CPU ranks of one host.

gloo sends through sockets and two threads a rank. That costs as much as a small model's own work.
"""

import mmap
import os
import select
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# Small enough to stay in the processor's cache between one rank's write and another's read.
_SLOT_BYTES = 2**20
_NAMESPACE = Path("/proc/self/ns/pid")
_OPEN: dict[ProcessGroup, "SharedMemory"] = {}


class SharedMemory:
    """In a round, each rank writes its slot, waits for the others, and reads all slots. Tensors are flat."""

    def __init__(self, group: ProcessGroup, timeout: float, places: list[tuple[int, int, int]]) -> None:
        """`places` has each rank's process id, and the descriptors of its memory and its pipe."""
        self.group, self.timeout = group, timeout
        self._rank, self._size = group.rank(), group.size()
        self._others = [rank for rank in range(self._size) if rank != self._rank]
        # Reached through /proc, they have no name, so even a killed run leaves nothing behind.
        self._pipes = [Path(f"/proc/{pid}/fd/{pipe}").open("r+b", buffering=0) for pid, _, pipe in places]  # noqa: SIM115
        with Path(f"/proc/{places[0][0]}/fd/{places[0][1]}").open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        # Rounds take turns between two sets of slots: no rank can be more than one round ahead of another.
        self._slots = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, self._size, _SLOT_BYTES))
        self._arrivals = select.poll()
        self._arrivals.register(self._pipes[self._rank], select.POLLIN)

    def all_reduce(self, total: Tensor, tensor: Tensor) -> None:
        for span, slots in self._rounds(tensor[None], written=[0]):
            _add_up(slots[:, 0].unbind(), total[span])

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        rows = whole.view(self._size, -1)
        rows[self._rank].copy_(part)  # Free where `part` lies in `whole` already.
        for span, slots in self._rounds(part[None], written=[0]):
            for rank in self._others:
                rows[rank, span] = slots[rank, 0]

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        rows = whole.view(self._size, -1)
        for span, slots in self._rounds(rows, written=self._others):
            _add_up([rows[self._rank, span], *(slots[rank, self._rank] for rank in self._others)], part[span])

    def close(self) -> None:
        del _OPEN[self.group]
        for pipe in self._pipes:
            pipe.close()

    def _rounds(self, rows: Tensor, written: list[int]) -> Iterator[tuple[slice, Tensor]]:
        """Each run of columns, with every rank's values of its `written` rows as [ranks, rows, columns]."""
        step = _SLOT_BYTES // rows.element_size() // len(rows)
        for start in range(0, rows.shape[1], step):
            mine = rows[:, start : start + step]
            self._slots.reverse()
            slots = self._slots[0].view(rows.dtype)[:, : mine.numel()].unflatten(1, mine.shape)
            for row in written:
                slots[self._rank, row] = mine[row]
            self._meet()
            yield slice(start, start + step), slots

    def _meet(self) -> None:
        # A byte that is a round early does no harm: its sender has seen every rank arrive at this one.
        for rank in self._others:
            self._pipes[rank].write(b".")
        missing = self._size - 1
        while missing:
            if not self._arrivals.poll(min(1000 * self.timeout, 2**31 - 1)):
                raise RuntimeError(
                    f"Timed out waiting {self.timeout:g} s for the other ranks of {self.group.group_desc}"
                )
            missing -= len(self._pipes[self._rank].read(missing))


def share_memory(group: ProcessGroup, timeout: float) -> SharedMemory | None:
    """Let a gloo group's collectives use shared memory, if all its ranks can. All of them call this."""
    if not hasattr(os, "memfd_create") or not _NAMESPACE.exists():
        return None
    descriptors = (os.memfd_create("launcher"), *os.pipe())
    os.ftruncate(descriptors[0], 2 * group.size() * _SLOT_BYTES)
    places = _from_all((os.getpid(), *descriptors[:2]), group)
    # In containers of their own, ranks could take a stranger's process id for each other's.
    namespaces = _from_all(_NAMESPACE.stat().st_ino, group)
    shared = None
    with suppress(OSError):
        shared = SharedMemory(group, timeout, places) if len(set(namespaces)) == 1 else None
    everyone_can = all(_from_all(shared is not None, group))
    for descriptor in descriptors:
        os.close(descriptor)
    if shared is None or not everyone_can:
        return None
    _OPEN[group] = shared
    return shared


def shared_memory_of(group: ProcessGroup) -> SharedMemory | None:
    return _OPEN.get(group)


def _add_up(terms: Sequence[Tensor], total: Tensor) -> None:
    if len(terms) > 2 and total.element_size() < 4:  # `sum` rounds only once.
        torch.sum(torch.stack(list(terms)), dim=0, out=total)
        return
    torch.add(terms[0], terms[1], out=total)
    for term in terms[2:]:
        total.add_(term)


def _from_all(value: Any, group: ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
