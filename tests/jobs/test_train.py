import json
import os
import pty
import re
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import yaml

from launcher.cli.main import main
from launcher.config import compose, thaw
from launcher.run.folder import hold
from launcher.start.request import Request
from launcher.start.start import prepare_launch
from tests.jobs.runs import LAUNCH, assert_matches_one_process, metrics, overrides, status

QUICK = ["train.steps=2", "train.global_batch=2", "data.seq_len=16"]


def test_a_launch_trains_and_fills_its_folder(run, capfd):
    assert main(overrides(3, "parallel.mp=2", f"run.dir={run}")) == 0
    assert_matches_one_process(run, 3)
    assert sorted(log.name for log in (run / "logs").iterdir()) == ["rank_0.log", "rank_1.log"]
    frozen = yaml.safe_load((run / "config.yaml").read_text())
    assert (frozen["parallel"]["dp"], frozen["parallel"]["mp"], frozen["train"]["precision"]) == ("auto", 2, "auto")
    assert status(run)["state"] == "done"
    assert list(run.parent.iterdir()) == [run]
    shown = re.findall(r"^step (\d)/3  loss (\S+)  [\d,]+ tokens/s  \d+ MiB  \S+ left$", capfd.readouterr().out, re.M)
    assert shown == [(str(line["step"]), f"{line['loss']:.4f}") for line in metrics(run)]


def test_the_default_folder_is_new_and_a_warning_is_said_once(tmp_path, capfd):
    assert main([*QUICK, "parallel.dp=2", "nccl.dp.nchannels=4"]) == 0
    (run,) = tmp_path.glob("outputs/*/*")
    assert thaw(run / "config.yaml").run.dir == str(run)
    err = capfd.readouterr().err
    assert err.count("no effect") == 1
    assert f"checkpoint: {run}/checkpoints/step_2\n" in err


def test_all_problems_come_together_and_leave_no_folder(tmp_path, capfd):
    argv = ["parallel.tp=2", "parallel.mp=16", "parallel.dp=3", "data.path=missing.txt", "cluster.dry_run=true"]
    assert main(argv) == 2
    errors = re.findall(r"^error: (\S+):", capfd.readouterr().err, re.M)
    assert sorted(errors) == ["cluster.dry_run", "data.path", "parallel.mp", "parallel.tp", "train.global_batch"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ("model=tinny parallel.mp=16", "model: no preset is named 'tinny'"),
        ("cluster.nodes=2", "cluster.nodes: nothing here can start ranks on 2 nodes"),
        ("cluster.nodes=2 cluster.rendezvous=a:b:c", "cluster.rendezvous: 'a:b:c' is not an address"),
        ("cluster.min_nodes=2", "cluster.min_nodes: 2 is above cluster.nodes"),
        ("run.dir=file/run", "file is not a folder"),
        ("run.dir=.", "config.yaml is not from a run, and would be overwritten"),
        ("hydra.job.chdir=true", "hydra.job.chdir"),
    ],
)
def test_a_wrong_request_is_one_clear_error(argv, said, tmp_path, capfd):
    for name in ("file", "config.yaml"):
        (tmp_path / name).write_text("mine")
    assert main(argv.split()) == 2
    err = capfd.readouterr().err
    assert said in err
    assert err.count("error:") == 1
    assert sorted(path.read_text() for path in tmp_path.glob("[!.]*")) == ["mine", "mine"]


def test_a_folder_in_use_is_refused(run, capfd):
    with hold(run):
        assert main([*QUICK, f"run.dir={run}"]) == 2
    assert "another launch is running" in capfd.readouterr().err


def test_two_launches_at_once_do_not_collide(tmp_path):
    runs = [tmp_path / "a", tmp_path / "b"]
    starts = [prepare_launch(Request(compose(overrides(3, "parallel.dp=2", f"run.dir={run}")))) for run in runs]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda start: start[0].run(start[1]), starts))
    for run in runs:
        assert_matches_one_process(run, 3)


def test_a_loss_that_is_not_finite_fails_once_and_says_how_to_resume(run, capfd):
    argv = [*QUICK, "train.steps=9", "optim=sgd", "optim.lr=1e30", "train.clip_norm=0", "parallel.dp=2"]
    assert main([*argv, f"run.dir={run}"]) == 1
    err = capfd.readouterr().err
    assert err.count("error:") == 1
    assert "restarting" not in err
    assert f"resume with: {shlex.join(['launch', *argv, f'run.dir={run}'])}" in err
    assert status(run)["state"] == "failed"


def test_hydras_own_flags_and_job_settings_work(tmp_path, capfd):
    assert main(["+model=tiny", "parallel.mp=4", "--cfg", "job", "--package", "parallel"]) == 0
    assert yaml.safe_load(capfd.readouterr().out)["mp"] == 4
    assert not list(tmp_path.iterdir())
    assert main([*QUICK, "hydra.run.dir=runs/mp${parallel.mp}", "+hydra.job.env_set.OMP_NUM_THREADS=1"]) == 0
    assert json.loads((tmp_path / "runs/mp1/status.json").read_text())["state"] == "done"


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_and_ctrl_c_saves(run, commands):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LAUNCHER_TEST_MARK": str(commands.folder)}
    argv = [*LAUNCH, "parallel.dp=2", "train.steps=5000", f"run.dir={run}"]
    launch = subprocess.Popen(argv, stdout=theirs, stderr=theirs, env=env, start_new_session=True)
    os.close(theirs)
    screen = b""
    while b"tokens/s" not in screen:
        screen += os.read(ours, 4096)
    os.killpg(launch.pid, signal.SIGINT)
    with suppress(OSError):
        while more := os.read(ours, 4096):
            screen += more
    assert launch.wait(60) == 130
    assert b"\x1b[?25l" in screen and screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l"), "the cursor is back"
    assert f"with step {len(metrics(run))} saved".encode() in screen
    assert b"Traceback" not in screen
