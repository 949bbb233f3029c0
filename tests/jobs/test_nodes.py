"""Several nodes without a scheduler, and ranks that torchrun starts."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from launcher.cli.main import main
from tests.jobs.runs import (
    LAUNCH,
    assert_matches_one_process,
    launch_while,
    metrics,
    overrides,
    paused,
    ranks_of,
    status,
    until,
    until_step,
)
from tests.ports import free_ports

STEPS = 60
ELASTIC = ["cluster.nodes=2", "cluster.min_nodes=1", "cluster.node_timeout=3", "checkpoint.every=2"]


def both_nodes(run):
    return len(ranks_of(run)) == 2


def lose(node):
    """As a power cut would: nothing on it gets to say goodbye."""
    for process in (psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)):
        process.kill()
    node.wait()


@pytest.mark.slow
def test_a_lost_node_is_done_without_and_used_again_when_it_returns(run, commands, capfd):
    argv = overrides(STEPS, *ELASTIC, f"cluster.rendezvous=127.0.0.1:{free_ports(1)[0]}")
    nodes = []

    def grow():
        """The first node is alone, and would finish before the second has imported torch."""
        until_step(run, len(metrics(run)) + 3)
        with paused(run):
            nodes.append(commands.start(*LAUNCH, *argv))
            until(lambda: "spare" in nodes[-1].said(), "the second node")
            time.sleep(0.5)
        until(lambda: both_nodes(run), "both nodes' ranks")
        until_step(run, len(metrics(run)) + 3)

    def come_go_and_return():
        grow()
        lose(nodes[0])
        until(lambda: not ranks_of(run), "the round to end")
        until(lambda: ranks_of(run), "the first node's rank")
        grow()

    assert launch_while(come_go_and_return, [*argv, f"run.dir={run}"]) == 0
    assert nodes[1].wait(60) == 0, nodes[1].said()
    err = capfd.readouterr().err
    assert re.findall(r"running on (\d) of 2 nodes", err) == ["1", "2", "1", "2"]
    assert "was lost" in err
    assert_matches_one_process(run, STEPS)
    assert not (run.parent / "outputs").exists()


@pytest.mark.slow
def test_a_node_with_another_command_is_refused(run, commands):
    argv = overrides(2, "cluster.nodes=2", f"cluster.rendezvous=127.0.0.1:{free_ports(1)[0]}", f"run.dir={run}")

    def join_wrongly_then_rightly():
        until(run.exists, "the first node")
        wrong = commands.start(*LAUNCH, *argv, "train.seed=1")
        assert wrong.wait(100) == 2
        assert "train.seed: is 1 here and 0 on the first node" in wrong.said()
        assert commands.start(*LAUNCH, *argv).wait(100) == 0

    assert launch_while(join_wrongly_then_rightly, argv) == 0
    assert_matches_one_process(run, 2)


@pytest.mark.slow
def test_without_a_range_losing_the_first_node_ends_the_others_with_the_reason(run, commands):
    address = f"cluster.rendezvous=127.0.0.1:{free_ports(1)[0]}"
    argv = ["train.steps=5000", "cluster.nodes=2", address, f"run.dir={run}"]
    first = commands.start(*LAUNCH, *argv)
    until(run.exists, "the first node")
    second = commands.start(*LAUNCH, *argv)
    until_step(run, 1)
    lose(first)
    assert second.wait(60) == 1
    assert "error: lost the leading node at 127.0.0.1" in second.said()
    assert "resume with: launch" in second.said()


@pytest.mark.slow
def test_another_node_takes_the_lead_from_a_lost_first_node_which_then_returns(run, commands):
    argv = overrides(STEPS, *ELASTIC, f"cluster.rendezvous=127.0.0.1:{free_ports(1)[0]}", f"run.dir={run}")
    first, second = commands.start(*LAUNCH, *argv), commands.start(*LAUNCH, *argv)
    until(lambda: both_nodes(run), "both nodes' ranks")
    until_step(run, len(metrics(run)) + 3)
    first, second = (first, second) if "training" in first.said() else (second, first)
    lose(first)
    until(lambda: "running on 1 of 2" in second.said().partition("lost the leading node")[2], "the second to lead")
    until(lambda: ranks_of(run), "its rank")
    until_step(run, len(metrics(run)) + 3)
    with paused(run):
        returned = commands.start(*LAUNCH, *argv)
        until(lambda: "spare" in returned.said(), "the first node")
        time.sleep(0.5)
    assert (second.wait(200), returned.wait(60)) == (0, 0), second.said() + returned.said()
    assert "running on 2 of 2" in returned.said()
    assert_matches_one_process(run, STEPS)


@pytest.fixture
def hosts():
    """Two network namespaces with one cable between them, as `ip netns exec` prefixes."""
    names = [f"launcher-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs root and iproute2 to make network namespaces")

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    try:
        ip(f"netns add {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_a_node_whose_cable_is_pulled_is_done_without(hosts, run, commands):
    """No connection is reset, so only the missing heartbeat tells."""
    argv = overrides(24, *ELASTIC, "cluster.rendezvous=10.77.0.1", "parallel.sharding=2", f"run.dir={run}")
    second = commands.start(*hosts[1], *LAUNCH, *argv)
    first = commands.start(*hosts[0], *LAUNCH, *argv)
    until(lambda: both_nodes(run) or first.poll() is not None, "both nodes' ranks")
    until_step(run, len(metrics(run)) + 5)
    subprocess.run([*hosts[1], "ip", "link", "set", "cable", "down"], check=True)
    assert first.wait(200) == 0, first.said()
    assert re.findall(r"running on (\d) of 2 nodes", first.said())[-2:] == ["2", "1"]
    assert second.wait(100) == 0, second.said()
    assert "lost the leading node" in second.said() and "frame #" not in second.said()
    assert "training" not in second.said(), "the node that was cut off must not start a rival run"
    assert_matches_one_process(run, 24)


def torchrun(*words):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *words]


def test_ranks_that_an_operator_starts_share_one_folder(tmp_path, commands):
    argv = overrides(3, "parallel.mp=2")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
    ranks = [
        commands.start("env", *(f"{k}={v}" for k, v in {**shared, "RANK": rank}.items()), *LAUNCH, *argv)
        for rank in range(2)
    ]
    assert [rank.wait(200) for rank in ranks] == [0, 0], ranks[0].said()
    (run,) = tmp_path.glob("outputs/*/*")
    assert_matches_one_process(run, 3)
    assert ("step 3/3" in ranks[0].said(), ranks[1].said()) == (True, "")


def test_a_rank_that_an_operator_starts_with_another_recipe_is_refused(commands):
    shared = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_ports(1)[0]}"]
    command = [*LAUNCH, *overrides(3, "parallel.dp=2")]
    first = commands.start(*shared, "RANK=0", *command)
    other = commands.start(*shared, "RANK=1", *command, "train.seed=7", "data.cache_dir=own")
    assert other.wait(200) == 2
    lose(first)  # As the operator would, once a rank has failed.
    assert "train.seed: is 7 here and" in other.said() and "cache_dir" not in other.said()


@pytest.mark.slow
def test_torchruns_restart_resumes_in_the_same_folder_and_its_sigterm_saves(tmp_path, commands):
    launch = commands.start(*torchrun("--max-restarts=1", "-m", "launcher"), *overrides(STEPS, "checkpoint.every=2"))
    run = until(lambda: next(tmp_path.glob("outputs/*/*"), None), "the run folder")
    until_step(run, 5)
    psutil.Process(launch.pid).children()[-1].kill()
    until(lambda: (run / "logs/rank_0.log").read_text().count("Resumed"), "the restart")
    until_step(run, len(metrics(run)) + 3)
    launch.send_signal(signal.SIGTERM)
    launch.wait(100)
    assert list(tmp_path.glob("outputs/*/*")) == [run]
    assert status(run)["state"] == "stopped", launch.said()
    assert main(overrides(STEPS, f"run.dir={run}")) == 0
    assert_matches_one_process(run, STEPS)
