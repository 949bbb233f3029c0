import logging
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from launcher.cluster import run_ranks
from launcher.cluster.rank import tell
from launcher.errors import Problem, RequestError, RunError


def join(placement, seconds=30):
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(
        "gloo", store=placement.store, rank=placement.rank, world_size=placement.world, timeout=timeout
    )


def sum_ranks(placement, size):
    join(placement)
    values = torch.full((size,), float(placement.rank))
    dist.all_reduce(values)
    return placement.rank, values


def test_large_results_come_back_by_rank():
    results = run_ranks(sum_ranks, 5_000_000, ranks=3, timeout=60)
    assert [rank for rank, _ in results] == [0, 1, 2]
    assert all(torch.equal(values, torch.full((5_000_000,), 3.0)) for _, values in results)


def test_ranks_see_the_callers_present_surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCHER_TEST_GONE", "1")
    run_ranks(lambda placement: None, ranks=1, timeout=60)
    monkeypatch.delenv("LAUNCHER_TEST_GONE")
    monkeypatch.setenv("LAUNCHER_TEST_NEW", "2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "code")

    def look(placement):
        return os.getenv("LAUNCHER_TEST_GONE"), os.getenv("LAUNCHER_TEST_NEW"), Path.cwd(), sys.path[0]

    assert run_ranks(look, ranks=1, timeout=60) == [(None, "2", tmp_path, str(tmp_path / "code"))]


def test_cores_are_shared_out(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = len(os.sched_getaffinity(0))
    assert run_ranks(lambda _: torch.get_num_threads(), ranks=1, timeout=60) == [cores]
    assert run_ranks(lambda _: torch.get_num_threads(), ranks=2, timeout=60) == [max(1, cores // 2)] * 2


def listening_addresses(placement, agent):
    join(placement)
    sockets = psutil.Process().net_connections() + psutil.Process(agent).net_connections()
    return {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}


def test_one_node_listens_on_loopback_only():
    assert run_ranks(listening_addresses, os.getpid(), ranks=2, timeout=60) == [{"127.0.0.1"}] * 2


def break_rank_one(placement, how, pids):
    (pids / str(os.getpid())).touch()
    join(placement)
    dist.barrier()
    if placement.rank == 1:
        how()
    dist.barrier()


def hang_up_then_raise():
    dist.destroy_process_group()
    time.sleep(0.5)
    raise ValueError("the real cause")


def refuse():
    raise RequestError(Problem("data.path", "is empty", "fill it"))


def sleep_for_ever():
    time.sleep(1000)


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        (hang_up_then_raise, RunError, r"(?s)^rank 1 failed with ValueError.*ValueError: the real cause$"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RunError, r"^rank 1 died with SIGKILL"),
        (lambda: os._exit(0), RunError, r"^rank 1 died with exit status 0"),
        (refuse, RequestError, r"^data.path: is empty\n  fix: fill it$"),
    ],
)
def test_the_rank_at_fault_is_named_and_the_rest_end(how, error, message, tmp_path):
    with pytest.raises(error, match=message):
        run_ranks(break_rank_one, how, tmp_path, ranks=3, timeout=60)
    assert [psutil.pid_exists(int(pid.name)) for pid in tmp_path.iterdir()] == [False] * 3


def test_a_timeout_ends_ranks_that_never_return():
    with pytest.raises(RunError, match=r"^the run hung: rank 0 did not arrive"):
        run_ranks(lambda placement: sleep_for_ever(), ranks=1, timeout=0.5)


def test_an_overdue_run_shows_where_the_late_rank_is(tmp_path):
    def overstay():
        tell("progress", (0, 2))
        sleep_for_ever()

    with pytest.raises(RunError, match=r"(?s)step 1: rank 1 did not arrive.*in break_rank_one.*in sleep_for_ever$"):
        run_ranks(break_rank_one, overstay, tmp_path, ranks=3, timeout=60)


def test_output_goes_to_the_logs_and_rank_zero_warnings_to_the_caller(tmp_path, caplog):
    def chatter(placement):
        print("hello from", placement.rank)
        logging.getLogger("launcher.test").warning("careful, %d%%", 100)

    for _ in range(2):
        run_ranks(chatter, ranks=2, timeout=60, log_dir=tmp_path / "logs")
    assert (tmp_path / "logs/rank_1.log").read_text().count("hello from 1") == 2
    assert [r.message for r in caplog.records if r.name == "launcher.test"] == ["careful, 100%"] * 2
