"""The process groups of one rank, from creation to teardown.

A rank takes part in making only the groups that it is in, so the cost does not grow with the number of groups.
For that the default group stays unbound to a device: once it is bound, torch splits each new NCCL communicator
from it, which needs all ranks for every group. It carries no traffic of ours, so NCCL never connects it.
"""

import logging
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from launcher.comm.device import backend_name, claim_device
from launcher.comm.nccl import NcclTuning, environment
from launcher.comm.shared_memory import share_memory
from launcher.compat.torch import set_group_timeout
from launcher.config.nccl import given
from launcher.config.schema import Config
from launcher.placement import Placement
from launcher.topology import GROUP_KINDS, resolve_topology
from launcher.topology.axes import COLLECTIVE_KINDS
from launcher.topology.traffic import shares_memory

log = logging.getLogger(__name__)

# gloo connects every pair of ranks up front. Past this many, it connects a pair when the pair first talks.
FULL_MESH_RANKS = 64


class Groups:
    """This rank's place in the topology, and its process group of each kind in use. `connect` makes it."""

    def __init__(self, config: Config, placement: Placement, kinds: Iterable[str]) -> None:
        self.topology = resolve_topology(config.parallel, placement.world)
        self.degrees = self.topology.degrees
        self.rank = placement.rank
        self.at = self.topology.coordinates(self.rank)
        self.device = claim_device(config.cluster, placement.local_rank)
        self.backend = backend_name(config.cluster)
        self._timeout = timedelta(seconds=config.cluster.timeout)
        self._made: list[ProcessGroup] = []
        self._kinds: list[tuple[ProcessGroup, str]] = []
        self._nccl = config.nccl
        self._tuning = NcclTuning(config.nccl) if self.backend == "nccl" else None

        _join(self.backend, placement, self._timeout)
        everyone = range(placement.world)
        self.control = self._new_group(everyone, "gloo", "control")
        """All ranks on gloo, for what is agreed outside the steps."""
        self.saving = self._new_group(everyone, "gloo", "saving")
        """All ranks on gloo, for the thread that saves checkpoints."""
        self.world = self.subgroup(everyone, "world")
        """All ranks, on the backend that carries tensors."""
        self._by_kind = {
            kind: self.subgroup(self.topology.group_of(kind, self.rank), kind)
            for kind in sorted(set(kinds), key=GROUP_KINDS.index)
        }
        shares = self.device.type == "cpu" and shares_memory(config, placement.world, placement.local_world)
        sharing = COLLECTIVE_KINDS if shares else ()
        wanted = [self[kind] for kind in sharing if kind in self and self[kind].size() > 1]
        self._shared = [shared for group in wanted if (shared := share_memory(group, config.cluster.timeout))]

    def __getitem__(self, kind: str) -> ProcessGroup:
        if kind not in self._by_kind:
            raise KeyError(f"no {kind} group was asked of connect(), only {list(self._by_kind)}")
        return self._by_kind[kind]

    def __contains__(self, kind: str) -> bool:
        return kind in self._by_kind

    @property
    def kinds(self) -> dict[ProcessGroup, str]:
        """The kind of each group that carries tensors."""
        return dict(self._kinds)

    def subgroup(self, ranks: Sequence[int], like: str) -> ProcessGroup:
        """A further group of `ranks`, this one among them, with the NCCL settings of the kind `like`.

        All ranks call this together, each with its own group: `[rank]` where it needs none. torch names a
        group by how many its members have made, so that count must stay the same on every rank.
        """
        if self.rank not in ranks:
            raise ValueError(f"rank {self.rank} is not in {list(ranks)}; a rank that needs no group passes [rank]")
        name = self._name(like)
        if self._tuning is None or len(ranks) == 1:
            group = self._new_group(ranks, self.backend, name)
        else:
            with self._tuning.applied(like) as options:
                # Given a device, torch makes the communicator now, while the environment is this group's.
                group = self._new_group(ranks, "nccl", name, pg_options=options, device_id=self.device)
        self._kinds.append((group, like))
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        """Change how long collectives wait from now on. Saves keep theirs, since ranks write at different speeds."""
        self._timeout = timeout
        for shared in self._shared:
            shared.timeout = timeout.total_seconds()
        for group in self._made:
            if group is not self.saving:
                set_group_timeout(group, timeout)

    def close_shared_memory(self) -> None:
        for shared in self._shared:
            shared.close()

    def _name(self, kind: str) -> str:
        own, shared = (given(self._nccl.get(layer)).get("name") for layer in (kind, "default"))
        return own or (f"{shared}_{kind}" if shared else kind)

    def _new_group(self, ranks: Sequence[int], backend: str, name: str, **options: Any) -> ProcessGroup:
        group = dist.new_group(
            list(ranks), self._timeout, backend, use_local_synchronization=True, group_desc=name, **options
        )
        self._made.append(group)
        return group

    def shortfalls(self) -> list[str]:
        """What the user should know of NCCL settings that do less than they say."""
        if self._tuning is None:
            return ["nccl.* settings have no effect on the gloo backend"] if self._nccl else []
        used = [kind for kind, group in ({"world": self.world} | self._by_kind).items() if group.size() > 1]
        idle = [kind for kind in self._nccl if kind not in (*used, "default")]
        lines = [f"nccl.{kind} has no effect: this layout uses no {kind} group of several ranks" for kind in idle]
        return list(dict.fromkeys(lines + [line for kind in used for line in self._tuning.shortfalls(kind)]))


@contextmanager
def connect(config: Config, placement: Placement, kinds: Iterable[str]) -> Iterator[Groups]:
    """Join the other ranks and make the groups of `kinds`, which all ranks must agree on.

    A rank that leaves by an exception keeps its connections until it exits or connects again. Closing them
    first would fail its peers before it has reported the cause, and under NCCL could wait for them for ever.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    with environment(_socket_variables(placement)):
        groups = Groups(config, placement, kinds)
        if groups.rank == 0:
            for line in groups.shortfalls():
                log.warning(line)
        try:
            yield groups
        except BaseException:
            if placement.world == 1:
                dist.destroy_process_group()
            raise
        groups.close_shared_memory()
        dist.barrier(groups.control)  # No rank closes a socket that another is still reading.
        dist.destroy_process_group()


def _join(backend: str, placement: Placement, timeout: timedelta) -> None:
    # Keys of an earlier connection through the same store hold addresses that are closed by now.
    attempt = placement.store.add(f"connections/{placement.rank}", 1)
    store = dist.PrefixStore(f"groups/{attempt}", placement.store)
    dist.init_process_group(backend, store=store, rank=placement.rank, world_size=placement.world, timeout=timeout)


def _socket_variables(placement: Placement) -> dict[str, str]:
    variables = {}
    if placement.local_world == placement.world:
        loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
        variables = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}"}
    if placement.world > FULL_MESH_RANKS:
        variables["TORCH_GLOO_LAZY_INIT"] = os.environ.get("TORCH_GLOO_LAZY_INIT", "1")
    return variables
