import pytest

from launcher.cluster.launch import Launch, ranks_per_node
from launcher.config import compose
from launcher.errors import RequestError


def launch_of(text):
    config = compose(f"cluster.nodes=4 cluster.gpus_per_node=8 {text}".split())
    return Launch(config, {}, ranks_per_node(config, has_devices=False))


@pytest.mark.parametrize(
    ("request_", "nodes", "used", "degrees"),
    [
        ("parallel.mp=8 train.global_batch=12", 3, 3, "dp=3 mp=8"),
        ("parallel.mp=8 train.global_batch=16", 3, 2, "dp=2 mp=8"),
        ("parallel.mp=8 parallel.dp=4", 1, 1, "mp=8"),
        ("parallel.mp=8 parallel.sharding=4 train.global_batch=12", 3, 3, "sharding=3 mp=8"),
        ("parallel.mp=8 parallel.sharding=2 train.global_batch=12", 3, 3, "sharding=3 mp=8"),
        ("parallel.mp=8 parallel.sharding=2", 2, 2, "sharding=2 mp=8"),
        ("parallel.mp=8 parallel.cp=2 train.global_batch=12", 3, 2, "sharding=2 mp=8 cp=2"),
        ("parallel.mp=8 parallel.pp=2", 3, 2, "pp=2 mp=8"),
    ],
)
def test_fewer_nodes_change_only_dp_and_sharding(request_, nodes, used, degrees):
    full = launch_of(request_)
    assert full.usable(nodes) == used
    assert str(full.topology(used * 8).degrees) == degrees
    assert full.config_on(used * 8).train == full.config.train


def test_a_range_whose_low_end_cannot_hold_the_model_is_refused():
    (problem,) = launch_of("parallel.mp=8 parallel.pp=2 cluster.min_nodes=1").problems()
    assert problem.fix.startswith("use cluster.min_nodes=2")


def test_more_ranks_than_gpus_are_refused_before_queueing():
    with pytest.raises(RequestError, match="16 ranks on a node need as many GPUs"):
        launch_of("cluster.ranks_per_node=16")
