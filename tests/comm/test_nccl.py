"""What `connect` hands to torch on the NCCL path. torch's side is a recorder, so these need no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from launcher.comm.groups import connect
from launcher.config import compose
from launcher.placement import Placement


class NcclConfig:
    __slots__ = ("blocking", "cga_cluster_size", "max_ctas", "min_ctas", "net_name")  # An old one: no traffic_class.


class Options:
    __slots__ = ("config", "is_high_priority_stream")

    def __init__(self):
        self.config = NcclConfig()


@pytest.fixture
def record(monkeypatch):
    """Connect rank 5 of a pretended GPU cluster, and return each `new_group` call by the group's name."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "NCCL" not in name})
    calls = {}

    def new_group(
        ranks, timeout, backend, group_desc, pg_options=None, device_id=None, use_local_synchronization=False
    ):
        assert use_local_synchronization
        variables = {name: value for name, value in os.environ.items() if name.startswith(("NCCL", "TORCH_GLOO"))}
        calls[group_desc] = SimpleNamespace(
            ranks=ranks, backend=backend, options=pg_options, device=device_id, variables=variables
        )
        return SimpleNamespace(size=lambda: len(ranks))

    def init_process_group(backend, *, store, rank, world_size, timeout):  # With no device_id, or torch would split.
        assert backend == "nccl"

    for owner, name, value in [
        (torch.cuda, "device_count", lambda: 8),
        (torch.cuda, "set_device", lambda device: None),
        (dist, "is_nccl_available", lambda: True),
        (dist, "ProcessGroupNCCL", SimpleNamespace(Options=Options)),
        (dist, "init_process_group", init_process_group),
        (dist, "new_group", new_group),
        (dist, "barrier", lambda group: None),
        (dist, "destroy_process_group", lambda: None),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)

    def connected(*overrides, rank=5, world=16, version=(2, 29, 7)):
        monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
        placement = Placement(rank, world, rank % 8, 8, dist.HashStore())
        with connect(compose(["parallel.mp=4", "parallel.pp=2", *overrides]), placement, ["mp", "dp", "pp", "sep"]):
            return calls

    return connected


def test_each_communicator_is_made_at_once_with_its_own_settings(record):
    os.environ["NCCL_PROTO"] = "^LL128"
    mp_settings = ["commName=tp", "nchannels=4", "algoStr=Tree", "proto=LL", "simple_buffsize=1000", "net_name=IB"]
    others = ["nccl.default.buffsize_align=512", "nccl.dp.high_priority=true", "nccl.dp.min_ctas=2"]
    calls = record(*(f"nccl.mp.{setting}" for setting in mp_settings), *others)
    mp, dp = calls["tp"], calls["dp"]
    assert (mp.ranks, mp.backend, mp.device) == ([4, 5, 6, 7], "nccl", torch.device("cuda", 5))
    assert (mp.options.config.max_ctas, mp.options.config.net_name, mp.options.config.blocking) == (4, "IB", 1)
    assert (mp.options.is_high_priority_stream, dp.options.is_high_priority_stream) == (False, True)
    assert (dp.options.config.min_ctas, dp.options.config.max_ctas) == (2, 64)

    shared = {"NCCL_PROTO": "^LL128", "NCCL_NO_CACHE": "NCCL_BUFFSIZE,NCCL_LL_BUFFSIZE,NCCL_LL128_BUFFSIZE"}
    assert mp.variables == shared | {"NCCL_ALGO": "allreduce:Tree", "NCCL_PROTO": "LL", "NCCL_BUFFSIZE": "1024"}
    assert calls["world"].variables == dp.variables == shared
    assert {name: os.environ.get(name) for name in mp.variables} == dict.fromkeys(mp.variables) | shared


def test_control_is_on_gloo_and_a_group_of_one_gets_no_communicator(record):
    calls = record()
    assert [(calls[name].backend, calls[name].device) for name in ("control", "saving")] == [("gloo", None)] * 2
    assert (calls["sep"].ranks, calls["sep"].device) == ([5], None)


def test_one_node_listens_on_loopback(record):
    os.environ["NCCL_SOCKET_IFNAME"] = "eth0"
    assert record(world=8)["mp"].variables["NCCL_SOCKET_IFNAME"].startswith("=lo")
    assert record(world=16)["mp"].variables["NCCL_SOCKET_IFNAME"] == "eth0"


def test_a_rank_of_sixteen_thousand_makes_only_its_own_groups(record):
    calls = record(world=16384)
    assert list(calls) == ["control", "saving", "world", "dp", "pp", "sep", "mp"]
    assert calls["dp"].ranks == list(range(5, 16384, 8))
    assert calls["control"].variables["TORCH_GLOO_LAZY_INIT"] == "1"


@pytest.mark.parametrize(
    ("override", "version", "said"),
    [
        ("nccl.mp.traffic_class=3", (2, 29, 7), "nccl.mp.traffic_class is not applied"),
        ("nccl.default.nchannels=3", (2, 29, 7), "nccl.default.nchannels is overridden by NCCL_MAX_NCHANNELS=2"),
        ("nccl.mp.ll_buffsize=4096", (2, 28, 9), "nccl.mp.ll_buffsize is not applied: NCCL 2.28.9 has one size"),
        ("nccl.mp.algo=Ring", (2, 23, 4), "nccl.mp.algo is not applied"),
        ("nccl.mp.algo=Tree", (2, 29, 7), "cannot run the mp group's allgather and reducescatter"),
        ("nccl.pp.proto=LL", (2, 29, 7), "does not govern sends"),
        ("nccl.sep.min_ctas=2", (2, 29, 7), "nccl.sep has no effect"),
    ],
)
def test_a_setting_that_falls_short_is_reported_once(record, caplog, override, version, said):
    os.environ["NCCL_MAX_NCHANNELS"] = "2"
    record(override, rank=0, version=version)
    (line,) = caplog.messages
    assert said in line


def test_an_old_nccl_gets_the_default_buffers_in_every_group(record, caplog):
    calls = record("nccl.default.ll_buffsize=4096", "nccl.world.ll_buffsize=8192", rank=0, version=(2, 28, 9))
    assert {calls[name].variables["NCCL_LL_BUFFSIZE"] for name in ("world", "mp")} == {"4096"}
    assert [line.split()[0] for line in caplog.messages] == ["nccl.world.ll_buffsize"]
