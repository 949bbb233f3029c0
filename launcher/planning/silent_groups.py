"""Process groups with no peers, which book what they are asked to send."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed import ProcessGroup

from launcher.comm.interception import METHODS, sent_bytes
from launcher.compat.torch import FakeTensor, GroupWithoutBackend, registered
from launcher.planning.cost_tracker import Cost, CostTracker
from launcher.topology import Topology


class _Work:
    def __init__(self, cost: Cost, kind: str, sent: float) -> None:
        self._cost, self._kind, self._sent, self._flops_before = cost, kind, sent, cost.matmul_flops

    def wait(self) -> None:
        if self._cost.matmul_flops > self._flops_before:
            self._cost.overlapped_bytes[self._kind] += self._sent


class _SilentGroup(GroupWithoutBackend):
    """The first rank of a group whose peers all send what it sends."""

    tracker: CostTracker
    kind: str


def _silent(method: str) -> Callable[..., _Work]:
    def call(group: _SilentGroup, *args: Any, **kwargs: Any) -> _Work:
        cost = group.tracker.costs[group.tracker.place]
        if method != "recv":
            cost.calls[group.kind] += 1
        sent = sent_bytes(method, group, args)
        cost.sent_bytes[group.kind] += sent
        if method.endswith(("_single", "_base")) and not any(isinstance(tensor, FakeTensor) for tensor in args[:2]):
            received, values = args[0].view(-1), args[1].flatten()
            values = values if len(values) else values.new_zeros(1)
            received.copy_(values[torch.arange(len(received)) % len(values)])
        return _Work(cost, group.kind, sent)

    return call


for _method in METHODS:
    setattr(_SilentGroup, _method, _silent(_method))


class SilentGroups:
    """Stands in for the `Groups` of rank 0."""

    def __init__(self, topology: Topology, backend: str, tracker: CostTracker, cleanup: ExitStack) -> None:
        self.topology, self.degrees, self.backend = topology, topology.degrees, backend
        self.rank, self.at, self.device = 0, topology.coordinates(0), torch.device("cpu")
        self.made: dict[str, _SilentGroup] = {}
        self._tracker, self._cleanup = tracker, cleanup

    def __getitem__(self, kind: str) -> ProcessGroup:
        if kind not in self.made:
            size = self.topology.size(kind)
            group = self.made[kind] = _SilentGroup(0, size)  # type: ignore[call-arg]
            group.tracker, group.kind = self._tracker, kind
            self._cleanup.enter_context(registered(group, self.backend))
        return self.made[kind]


@contextmanager
def silent_groups(topology: Topology, backend: str, tracker: CostTracker) -> Iterator[Any]:
    with ExitStack() as cleanup:
        yield SilentGroups(topology, backend, tracker, cleanup)
