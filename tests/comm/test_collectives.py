import pytest
import torch

from launcher.cluster import run_ranks
from launcher.comm import collectives
from launcher.comm.groups import connect
from launcher.comm.shared_memory import shared_memory_of
from launcher.config import compose


def _values(rank, rows, dtype):
    """Not contiguous, which gloo's own all-reduce gets wrong."""
    return torch.randint(8, (6, rows), generator=torch.Generator().manual_seed(rank)).to(dtype).T


def _check_collectives(placement):
    with connect(compose(["parallel.mp=3", "cluster.device=cpu"]), placement, ["mp"]) as groups:
        for group in (groups["mp"], groups.world):
            # The largest takes several rounds of shared memory.
            for rows, dtype in ((5, torch.bfloat16), (1, torch.int64), (150_001, torch.float32)):
                everyone = [_values(rank, rows, dtype) for rank in range(3)]
                mine, total = everyone[groups.rank], sum(everyone)
                assert torch.equal(collectives.all_reduce(mine, group), total)
                assert torch.equal(collectives.all_gather(mine, group, 1), torch.cat(everyone, 1))
                assert torch.equal(collectives.reduce_scatter(mine, group, 1), total.chunk(3, 1)[groups.rank])
        return shared_memory_of(groups["mp"]) is not None, shared_memory_of(groups.world) is not None


def test_shared_memory_and_gloo_give_the_same_sums():
    assert run_ranks(_check_collectives, ranks=3, timeout=120) == [(True, False)] * 3


def _wait_alone(placement):
    with connect(compose(["parallel.mp=2", "cluster.device=cpu"]), placement, ["mp"]) as groups:
        shared_memory_of(groups["mp"]).timeout = 0.1
        if groups.rank == 0:
            with pytest.raises(RuntimeError, match=r"Timed out waiting 0\.1 s for the other ranks of mp"):
                collectives.all_reduce(torch.ones(1), groups["mp"])


def test_a_rank_that_never_comes_is_a_timeout():
    run_ranks(_wait_alone, ranks=2, timeout=120)
