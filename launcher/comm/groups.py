"""The process groups of one rank, from creation to teardown."""

import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch.distributed as dist
from torch.distributed import ProcessGroup

from launcher.comm.device import backend_name, claim_device
from launcher.config.schema import Config
from launcher.placement import Placement
from launcher.topology import GROUP_KINDS, resolve_topology


class Groups:
    """This rank's place in the topology, and its process group of each kind in use."""

    world: ProcessGroup
    """All ranks, on the backend that carries tensors."""
    control: ProcessGroup
    """All ranks on gloo, for agreeing on stops and finding hangs."""
    saving: ProcessGroup
    """All ranks on gloo, for the thread that saves checkpoints."""

    def __init__(self, config: Config, placement: Placement) -> None:
        self.topology = resolve_topology(config.parallel, placement.world)
        self.degrees = self.topology.degrees
        self.rank = placement.rank
        self.at = self.topology.coordinates(self.rank)
        self.device = claim_device(config.cluster, placement.local_rank)
        self.backend = backend_name(config.cluster)
        self._timeout = timedelta(seconds=config.cluster.timeout)
        self._by_kind: dict[str, ProcessGroup] = {}

    def __getitem__(self, kind: str) -> ProcessGroup:
        if kind not in self._by_kind:
            raise KeyError(f"no {kind} group was asked of connect(), only {list(self._by_kind)}")
        return self._by_kind[kind]

    def __contains__(self, kind: str) -> bool:
        return kind in self._by_kind

    def subgroup(self, ranks: Sequence[int], like: str) -> ProcessGroup:
        """A further group of `ranks`, this one among them, with the NCCL settings of the kind `like`.

        All ranks call this together, each with its own group: `[rank]` where it needs none. torch names a
        group by how many its members have made, so that count must stay the same on every rank.
        """
        return self._new_group(ranks, self.backend, like)

    def _open(self, store: dist.Store, kinds: set[str]) -> None:
        everyone = range(self.topology.world)
        dist.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=len(everyone), timeout=self._timeout
        )
        self.world = cast(ProcessGroup, dist.group.WORLD)
        self.control = self._new_group(everyone, "gloo", "control")
        self.saving = self._new_group(everyone, "gloo", "saving")
        for kind in sorted(kinds, key=GROUP_KINDS.index):
            self._by_kind[kind] = self.subgroup(self.topology.group_of(kind, self.rank), kind)

    def _new_group(self, ranks: Sequence[int], backend: str, name: str) -> ProcessGroup:
        return dist.new_group(list(ranks), self._timeout, backend, use_local_synchronization=True, group_desc=name)


@contextmanager
def connect(config: Config, placement: Placement, kinds: Iterable[str]) -> Iterator[Groups]:
    """Join the other ranks and make the groups of `kinds`, which all ranks must agree on."""
    groups = Groups(config, placement)
    if dist.is_initialized():
        dist.destroy_process_group()
    if placement.local_world == placement.world:
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    attempt = placement.store.add(f"connections/{placement.rank}", 1)
    groups._open(dist.PrefixStore(f"groups/{attempt}", placement.store), set(kinds))
    yield groups
    dist.barrier(groups.control)
    dist.destroy_process_group()
