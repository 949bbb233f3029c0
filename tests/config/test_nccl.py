import pytest
from omegaconf import OmegaConf

from launcher.config import from_hydra
from launcher.config.nccl import given, settings_for
from launcher.config.nccl_choices import algo_variable
from launcher.config.schema.nccl import NCCL_GROUPS
from launcher.errors import RequestError
from launcher.topology import GROUP_KINDS


def nccl(**groups):
    return from_hydra(OmegaConf.create({"nccl": groups, "cluster": {"backend": "gloo"}})).nccl


def test_every_group_kind_has_settings():
    assert set(NCCL_GROUPS) == {"default", "world", *GROUP_KINDS}


def test_a_group_lies_over_the_default_and_buffers_round_up():
    default = {"max_ctas": 8, "high_priority": True, "simple_buffsize": 1000, "buffsize_align": 512}
    settings = nccl(default=default, mp={"nchannels": 4, "high_priority": False, "ll_buffsize": 512})
    mp = {"max_ctas": 4, "high_priority": False, "simple_buffsize": 1024, "ll_buffsize": 512}
    assert given(settings_for(settings, "mp")) == mp
    assert given(settings_for(settings, "dp")) == {"max_ctas": 8, "high_priority": True, "simple_buffsize": 1024}


def test_paddle_spellings_mean_the_same():
    paddle = {"commName": "tp", "algoStr": "ring", "protoStr": "", "nchannels": -1}
    assert nccl(mp=paddle) == nccl(mp={"name": "tp", "algo": "ring"})


@pytest.mark.parametrize(
    ("algo", "variable"),
    [
        ("tree", "allreduce:Tree"),
        ("PAT", "allgather:PAT;reducescatter:PAT"),
        ("Tree, PAT; AllGather:ring", "allreduce:Tree;allgather:Ring;reducescatter:PAT"),
        ("allreduce:^Ring,NVLS,NVLSTree,CollNetChain", "allreduce:Tree,CollNetDirect"),
        ("Ring", "allreduce:Ring;allgather:Ring;reducescatter:Ring;broadcast:Ring;reduce:Ring"),
    ],
)
def test_no_collective_is_left_without_an_algorithm(algo, variable):
    assert algo_variable(algo) == variable


@pytest.mark.parametrize(
    ("groups", "key", "said"),
    [
        ({"mp": {"nchanels": 4}}, "nccl.mp.nchanels", "did you mean nccl.mp.nchannels?"),
        ({"tp": {"nchannels": 4}}, "nccl.tp.nchannels", "did you mean nccl.mp.nchannels?"),
        ({"nchannels": 4}, "nccl.nchannels", "did you mean nccl.default.nchannels?"),
        ({"mp": {"nchannels": 0}}, "nccl.mp.nchannels", "at least 1"),
        ({"mp": {"nchannels": 4, "max_ctas": 8}}, "nccl.mp.nchannels", "only one"),
        ({"default": {"min_ctas": 8}, "mp": {"nchannels": 4}}, "nccl.default.min_ctas", "nccl.mp.nchannels=4"),
        ({"mp": {"ll_buffsize": 2**31 - 1, "buffsize_align": 8}}, "nccl.mp.ll_buffsize", "rounds up"),
        ({"default": {"algo": "Rign"}, "mp": {"name": "x"}}, "nccl.default.algo", "did you mean Ring?"),
        ({"mp": {"proto": "LL256"}}, "nccl.mp.proto", "LL, LL128, Simple"),
        ({"mp": {"proto": "^LL,LL128,Simple"}}, "nccl.mp.proto", "rules out every choice"),
        ({"mp": {"algo": "allgather:Tree"}}, "nccl.mp.algo", "Tree cannot run allgather"),
        ({"mp": {"algo": "alltoall:Ring"}}, "nccl.mp.algo", "not a collective"),
        ({"mp": {"algo": "allreduce:Tree;Ring"}}, "nccl.mp.algo", "names no collective"),
        ({"mp": {"algo": "NVLS"}, "default": {"proto": "LL"}}, "nccl.mp.algo", "only the Simple protocol"),
        ({"sharding": {"algo": "Tree"}}, "nccl.sharding.algo", "allreduce:Tree"),
        ({"dp": {"algo": "PAT"}}, "nccl.dp.algo", "runs allreduce"),
    ],
)
def test_bad_settings_are_refused_on_gloo_too(groups, key, said):
    with pytest.raises(RequestError) as caught:
        nccl(**groups)
    (problem,) = caught.value.problems
    assert problem.key == key
    assert said in str(problem)
