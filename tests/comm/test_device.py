import pytest
import torch
import torch.distributed as dist

from launcher.comm.device import backend_name, claim_device, count_ranks
from launcher.config import compose
from launcher.errors import RequestError


@pytest.fixture
def node(monkeypatch):
    """Pretend that this node has so many GPUs."""

    def with_gpus(count):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("this would break CUDA after a fork"))

    return with_gpus


@pytest.mark.parametrize(
    ("gpus", "overrides", "ranks", "backend"),
    [
        (0, "parallel.mp=4", None, "gloo"),
        (0, "cluster.ranks_per_node=3 cluster.nodes=2", 6, "gloo"),
        (8, "parallel.mp=4", 8, "nccl"),
        (8, "parallel.mp=16 cluster.nodes=4", 32, "nccl"),
        (8, "parallel.mp=2 parallel.dp=2", None, "nccl"),
        (8, "cluster.ranks_per_node=2", 2, "nccl"),
        (1, "parallel.mp=4 cluster.backend=gloo", None, "gloo"),
        (1, "parallel.mp=4 cluster.device=cpu", None, "gloo"),
    ],
)
def test_the_devices_decide_ranks_and_backend(node, gpus, overrides, ranks, backend):
    node(gpus)
    config = compose(overrides.split())
    assert (count_ranks(config), backend_name(config.cluster)) == (ranks, backend)


@pytest.mark.parametrize(
    ("gpus", "override"),
    [(2, "parallel.mp=4"), (2, "cluster.ranks_per_node=3"), (0, "cluster.device=cuda"), (0, "cluster.backend=nccl")],
)
def test_too_few_gpus_are_refused_with_both_ways_out(node, gpus, override):
    node(gpus)
    with pytest.raises(RequestError, match=r"cluster\.device=cpu.*cluster\.backend=gloo"):
        count_ranks(compose([override]))


@pytest.mark.parametrize(("visible", "index"), [(8, 3), (1, 0)])
def test_local_rank_3_takes_a_gpu_that_it_can_see(node, monkeypatch, visible, index):
    node(visible)
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [claim_device(compose([]).cluster, 3)] == current == [torch.device("cuda", index)]
