"""Several nodes' agents, each a thread of the test with real ranks, running small functions instead of a model."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from launcher.cluster.agent import NodeTask, run_node
from launcher.cluster.network import LOOPBACK, reach, serve
from launcher.cluster.rank import stop_requested, tell
from launcher.cluster.rendezvous import Quorum, Rendezvous
from launcher.cluster.signals import StopRequest
from launcher.errors import RunError, Stopped


def run_nodes(entry, *args, nodes=2, quorum=None, stops=None, arrive=lambda index: None, **options):
    """Each node's results, or what it raised."""
    store = serve(LOOPBACK)
    task = NodeTask(entry, args, 1, 100, **options)

    def node(index):
        arrive(index)
        stop = stops[index] if stops else StopRequest()
        client = reach((store.host, store.port), 10, 30, StopRequest())
        try:
            return run_node(task, Rendezvous(client, quorum or Quorum(nodes, nodes), stop, order=index))
        except (RunError, Stopped) as error:
            return error

    with ThreadPoolExecutor(nodes) as pool:
        return list(pool.map(node, reversed(range(nodes))))[::-1]


def join(placement, seconds=60):
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(
        "gloo", store=placement.store, rank=placement.rank, world_size=placement.world, timeout=timeout
    )
    dist.barrier()


def fail_in_turn(placement, attempts, steps):
    """The last rank fails at each of `steps`, one an attempt."""
    attempt = len(list(attempts.iterdir()))
    join(placement)
    if placement.rank == placement.world - 1:
        (attempts / str(attempt)).touch()
        if attempt < len(steps):
            tell("progress", (steps[attempt] - 1, 60))
            raise ValueError(f"at address {id(placement)}, {time.time()}")
    dist.barrier()
    return attempt


def test_all_nodes_restart_together(tmp_path):
    assert run_nodes(fail_in_turn, tmp_path, [3, 5], max_restarts=2) == [{0: 2}, {1: 2}]


@pytest.mark.parametrize(
    ("steps", "attempts", "why"),
    [([3, 3, 3], 2, "same way at the same step"), ([1, 2, 3], 3, "cluster.max_restarts is 2")],
)
def test_all_nodes_give_up_together_and_name_the_same_rank(steps, attempts, why, tmp_path):
    first, second = map(str, run_nodes(fail_in_turn, tmp_path, steps, max_restarts=2))
    assert first == second
    assert first.startswith("rank 1 failed in step 3 with ValueError") and why in first
    assert len(list(tmp_path.iterdir())) == attempts


def wander_off(placement):
    join(placement)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    if placement.rank == 1:
        time.sleep(1000)
    dist.barrier()


def test_a_hang_on_one_node_is_named_on_the_other():
    error = str(run_nodes(wander_off)[0])
    assert error.startswith("the run hung: rank 1 did not arrive") and error.endswith("in wander_off")


def test_nodes_that_the_layout_cannot_use_stay_spare():
    quorum = Quorum(least=2, most=3, usable=lambda nodes: min(nodes, 2))
    assert run_nodes(lambda placement: placement.world, nodes=3, quorum=quorum) == [{0: 2}, {1: 2}, {}]


def test_too_few_nodes_is_an_error():
    (error,) = run_nodes(lambda placement: None, nodes=1, quorum=Quorum(2, 2, wait=0.5))
    assert str(error) == "only 1 of 2 nodes came within cluster.startup_timeout"


def work_until_told(placement, started):
    join(placement)
    tell("progress", (0, 60))
    (started / str(placement.rank)).touch()
    stop = torch.zeros(1)
    while placement.world > 1 and not stop:
        time.sleep(0.05)
        stop += stop_requested()
        dist.all_reduce(stop)
    if stop:
        tell("stopping")
    return placement.world


@pytest.mark.parametrize("least", [1, 2])
def test_a_node_that_is_told_to_go_stops_the_rest_only_if_they_need_it(least, tmp_path):
    stops = [StopRequest(), StopRequest()]

    def warn():
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        time.sleep(0.3)
        stops[1].number = signal.SIGTERM

    with ThreadPoolExecutor(1) as pool:
        pool.submit(warn)
        options = {"quorum": Quorum(least, 2), "stops": stops, "grace": 60, "resumable": True}
        stayer, leaver = run_nodes(work_until_told, tmp_path, **options)
    assert leaver.args == (signal.SIGTERM, True)
    assert stayer == {0: 1} if least == 1 else stayer.args == leaver.args


def work_until_two(placement, started):
    tell("progress", (0, 60))
    (started / "alone").touch()
    while placement.world == 1 and not stop_requested():
        time.sleep(0.05)
    if placement.world == 1:
        (started / "saved").touch()
        tell("stopping")
    return placement.world


def test_a_node_that_comes_late_is_let_in_after_the_ranks_have_saved(tmp_path):
    def arrive(index):
        while index and not (tmp_path / "alone").exists():
            time.sleep(0.05)

    options = {"quorum": Quorum(1, 2, silence=2), "arrive": arrive, "resumable": True}
    assert run_nodes(work_until_two, tmp_path, **options) == [{0: 2}, {1: 2}]
    assert (tmp_path / "saved").exists()
