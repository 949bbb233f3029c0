from ipaddress import ip_address

import psutil
import pytest
import torch
import torch.distributed as dist

from launcher.cluster import run_ranks
from launcher.comm import groups as groups_module
from launcher.comm.groups import connect
from launcher.config import compose
from launcher.placement import Placement
from launcher.topology import GROUP_KINDS, resolve_topology


def members(group, rank):
    ranks = [torch.zeros(1, dtype=torch.int64) for _ in range(group.size())]
    dist.all_gather(ranks, torch.tensor([rank]), group)
    return [int(member) for member in ranks]


def listening():
    return {link.laddr for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN}


def gather_in_every_group(placement, config):
    def gather():
        with connect(config, placement, GROUP_KINDS) as groups:
            found = {kind: members(groups[kind], groups.rank) for kind in GROUP_KINDS}
            found |= {name: members(getattr(groups, name), groups.rank) for name in ("world", "control", "saving")}
            for name, some in (("first", [0, 3]), ("second", [0, 1, 2])):
                found[name] = members(
                    groups.subgroup(some if groups.rank in some else [groups.rank], "mp"), groups.rank
                )
            return found, groups["mp"].group_desc, {address.ip for address in listening()}

    eager = gather()
    left = listening()
    groups_module.FULL_MESH_RANKS = 1  # As in a large run, and through the same store.
    return eager, gather(), left, dist.is_initialized()


def test_real_groups_follow_the_topology_listen_on_loopback_and_close():
    order = "parallel.order=[mp,dp,pp,sharding,sep]"
    config = compose(["cluster.device=cpu", "parallel.mp=2", "parallel.cp=2", order, "nccl.mp.name=tp"])
    topology = resolve_topology(config.parallel, 4)
    for rank, (eager, lazy, left, initialized) in enumerate(
        run_ranks(gather_in_every_group, config, ranks=4, timeout=120)
    ):
        expected = {kind: topology.group_of(kind, rank) for kind in GROUP_KINDS}
        expected |= {name: [0, 1, 2, 3] for name in ("world", "control", "saving")}
        expected |= {"first": [0, 3] if rank in (0, 3) else [rank], "second": [0, 1, 2] if rank < 3 else [3]}
        for found, name, addresses in (eager, lazy):
            assert (found, name) == (expected, "tp")
            assert addresses
            assert all(ip_address(address).is_loopback for address in addresses)
        assert (left, initialized) == (set(), False)


def timeouts(placement, config):
    with connect(config, placement, ["mp", "dp"]) as groups:
        every = (groups["mp"], groups["dp"], groups.world, groups.control, groups.saving, dist.group.WORLD)
        return {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in every}


def test_every_group_has_the_timeout_of_the_run():
    config = compose(["cluster.device=cpu", "parallel.mp=2", "cluster.timeout=77"])
    assert run_ranks(timeouts, config, ranks=2, timeout=120) == [{77}, {77}]


def alone(*overrides):
    return connect(compose(["cluster.device=cpu", *overrides]), Placement(0, 1, 0, 1, dist.HashStore()), ["mp"])


@pytest.mark.parametrize(("overrides", "lines"), [([], 0), (["nccl.mp.nchannels=4", "nccl.dp.algo=Ring"], 1)])
def test_gloo_says_in_one_line_that_nccl_settings_have_no_effect(overrides, lines, caplog):
    with alone(*overrides):
        assert caplog.messages == ["nccl.* settings have no effect on the gloo backend"] * lines


def test_only_the_groups_asked_for_exist_and_a_lone_rank_cleans_up_after_an_error():
    with pytest.raises(KeyError, match="no dp group was asked"), alone() as groups:
        groups["dp"]
    assert not dist.is_initialized()
