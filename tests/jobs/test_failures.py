import os
import random
import re
import shlex
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from tests.jobs.runs import (
    LAUNCH,
    MOST_STEPS,
    UNHURRIED,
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

STEPS = 24


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_saves_one_step_and_the_printed_command_resumes(number, run, capfd):
    def send():
        until_step(run, 3)
        with paused(run):
            os.kill(os.getpid(), number)
            time.sleep(0.5)

    argv = overrides(STEPS, UNHURRIED, "parallel.dp=2", "checkpoint.resume=null", f"run.dir={run}")
    assert launch_while(send, argv) == 128 + number
    assert 3 <= open_checkpoint(run).step == len(metrics(run)) < STEPS
    assert (status(run)["state"], ranks_of(run)) == ("stopped", {})
    command = re.search(r"resume with: launch (.*)", capfd.readouterr().err)[1]
    assert main(shlex.split(command)) == 0
    assert_matches_one_process(run, STEPS)


def test_sigusr1_to_one_rank_saves_and_stops_them_all(run, capfd):
    def send():
        until_step(run, 2)
        ranks_of(run)[1].send_signal(signal.SIGUSR1)

    assert launch_while(send, overrides(MOST_STEPS, "parallel.dp=2", f"run.dir={run}")) == 128 + signal.SIGUSR1
    assert f"stopped by SIGUSR1, with step {open_checkpoint(run).step} saved" in capfd.readouterr().err
    assert_matches_one_process(run, len(metrics(run)))


@pytest.mark.parametrize(("grace", "signals"), [(0.5, [signal.SIGTERM]), (100, [signal.SIGINT, signal.SIGINT])])
def test_ranks_that_cannot_save_are_killed_after_the_grace_or_a_second_ctrl_c(grace, signals, run, capfd):
    def freeze_and_send():
        until_step(run, 2)
        ranks_of(run)[1].suspend()
        for number in signals:
            os.kill(os.getpid(), number)
            time.sleep(0.3)

    argv = overrides(MOST_STEPS, "parallel.dp=2", f"cluster.grace={grace}", f"run.dir={run}")
    assert launch_while(freeze_and_send, argv) == 128 + signals[0]
    assert "without saving" in capfd.readouterr().err
    assert ranks_of(run) == {}


@pytest.mark.parametrize(
    ("kills", "steps", "layout"),
    [
        (2, STEPS, ["parallel.mp=2"]),
        pytest.param(
            20, MOST_STEPS, ["parallel.mp=2", "parallel.dp=2"], marks=[pytest.mark.slow, pytest.mark.timeout(900)]
        ),
    ],
)
def test_killed_ranks_leave_no_trace_in_the_weights(kills, steps, layout, run, capfd):
    chance, world = random.Random(0), 2 ** len(layout)

    def kill_at_random():
        old = set()
        for step in sorted(chance.randrange(steps * 2 // 3) for _ in range(kills)):
            until(lambda old=old: len(set(ranks_of(run).values()) - old) == world, "new ranks")
            until_step(run, step)
            time.sleep(chance.uniform(0, 0.1))
            ranks = ranks_of(run)
            ranks[chance.randrange(world)].kill()
            old = set(ranks.values())

    saving = ["checkpoint.every=2", "checkpoint.keep=1", "checkpoint.resume=null", f"cluster.max_restarts={kills}"]
    assert launch_while(kill_at_random, overrides(steps, UNHURRIED, *layout, *saving, f"run.dir={run}")) == 0
    assert len(re.findall(r"rank \d \(.*mp=\d\) died.* with SIGKILL; restarting", capfd.readouterr().err)) == kills
    assert_matches_one_process(run, steps)


@pytest.mark.parametrize(
    "layout", ["parallel.dp=2 parallel.mp=2", pytest.param("parallel.pp=2 parallel.mp=2", marks=pytest.mark.slow)]
)
def test_a_stopped_rank_is_named_with_its_stack(layout, run, capfd):
    def freeze():
        until_step(run, 2)
        ranks_of(run)[3].suspend()

    argv = overrides(MOST_STEPS, *layout.split(), "cluster.timeout=3", "cluster.max_restarts=0", f"run.dir={run}")
    assert launch_while(freeze, argv) == 1
    err = capfd.readouterr().err
    assert re.search(r"error: the run hung in step \d+: rank 3 \((dp|pp)=1 mp=1\) did not arrive\n", err), err
    assert re.search(r"(?s)stopped by SIGSTOP, most recent call last:.*loop.py\", line \d+ in train\n", err), err
    assert ranks_of(run) == {}


def test_a_lone_rank_that_hangs_is_restarted_though_no_collective_waits_for_it(run, capfd):
    def freeze():
        until_step(run, 4)
        ranks_of(run)[0].suspend()

    argv = overrides(STEPS, UNHURRIED, "cluster.timeout=1", "checkpoint.every=2", f"run.dir={run}")
    assert launch_while(freeze, argv) == 0
    assert "rank 0 did not arrive; restarting (1 of 3)" in capfd.readouterr().err
    assert_matches_one_process(run, STEPS)


def rows_that_rank_1_is_slow_to_build(mark):
    if dist.is_initialized() and dist.get_rank() == 1:
        time.sleep(3)
        Path(mark).touch()
    return [{"input_ids": [1, 2, 3, 4]}] * 16


def test_start_up_has_its_own_limit(run, tmp_path):
    data = f"data._target_={__name__}.rows_that_rank_1_is_slow_to_build data.args.mark={tmp_path / 'slept'}"
    limits = "cluster.timeout=1 cluster.max_restarts=0 cluster.device=cpu"
    assert main(f"{data} {limits} train.steps=1 train.global_batch=2 parallel.dp=2 run.dir={run}".split()) == 0
    assert (tmp_path / "slept").exists()


@pytest.mark.slow
def test_no_rank_outlives_a_killed_launch(run, commands):
    launch = commands.start(*LAUNCH, "parallel.dp=2", "train.steps=5000", f"run.dir={run}")
    until_step(run, 1)
    launch.kill()
    launch.wait()
    until(lambda: not commands.survivors(), "the ranks to end", seconds=10)


@pytest.mark.slow
def test_ctrl_c_during_the_checks_is_quiet_and_leaves_nothing(tmp_path, commands):
    launch = commands.start(*LAUNCH, "parallel.dp=2")
    until(lambda: len(commands.survivors()) >= 3, "the forkserver")
    os.killpg(launch.pid, signal.SIGINT)
    assert (launch.wait(60), launch.said()) == (130, "")
    assert not (tmp_path / "outputs").exists()
