"""What a launch does with a run folder that is used, damaged, unwritable or full."""

import logging
import shutil
import subprocess

import pytest

from launcher.cli.main import main
from launcher.config import compose
from launcher.run.history import REPLACED
from launcher.start.resuming import describe_start
from tests.checkpoint.helpers import contents
from tests.jobs.runs import assert_matches_one_process, launch_while, metrics, overrides, status, until_step


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    run = tmp_path_factory.mktemp("four_steps")
    assert main(overrides(4, "checkpoint.every=2", f"run.dir={run}")) == 0
    return run


@pytest.fixture
def run(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "run")


@pytest.fixture
def said(run, caplog):
    def at_start(steps, *more):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            describe_start(compose(overrides(steps, "checkpoint.every=2", f"run.dir={run}", *more)))
        return "\n".join(caplog.messages)

    return at_start


def test_a_resume_lists_each_setting_that_differs_with_the_new_rate(said):
    assert said(4, "cluster.timeout=9").split("\n  ")[1:] == ["cluster.timeout: 600.0 -> 9.0"]
    changes = ["optim.lr=0.2", "lr_schedule.warmup_steps=10", "script_args.a=1", "cluster.setup=[export SECRET]"]
    assert said(8, *changes).split("\n  ") == [
        "settings that differ from those of step_4:",
        "train.steps: 4 -> 8",
        "optim.lr: 0.05 -> 0.2",
        "lr_schedule.warmup_steps: 0 -> 10",
        "script_args.a: unset -> 1",
        "cluster.setup has changed",
        "the learning rate of step 5 is 0.1, where the run ended at 0.05",
    ]


def test_a_path_that_is_passed_over_is_named_with_the_way_to_use_it(said, run, four_steps):
    assert "is passed over" in (own := said(4, f"checkpoint.resume={run}/checkpoints/step_2"))
    assert "checkpoint.rollback=2" in own
    assert "set another run.dir" in said(4, f"checkpoint.resume={four_steps}")
    assert said(4, f"checkpoint.resume={run}") == ""


def test_a_rollback_deletes_nothing_and_is_done_once(run, capsys):
    before, history = contents(run / "checkpoints/step_4"), (run / "metrics.jsonl").read_text().splitlines(True)
    command = overrides(6, "checkpoint.every=3", "checkpoint.rollback=2", f"run.dir={run}")
    command += ["checkpoint.background=false", "cluster.grace=1e-6"]
    assert main(command) == 0
    assert "a stop may not be saved within 1e-06 s" in capsys.readouterr().err
    assert_matches_one_process(run, 6)
    assert sorted(path.name for path in run.glob("checkpoints/step_*")) == ["step_2", "step_3", "step_6"]
    aside = run / "checkpoints/rolled_back_1/step_4"
    assert {path.name: data for path, data in before.items()} == {p.name: data for p, data in contents(aside).items()}
    assert (run / REPLACED).read_text() == "".join(history[2:])
    assert "rollback" not in status(run)["resume"].replace(str(run), "")
    assert "rollback: null" in (run / "config.yaml").read_text()

    before = contents(run / "checkpoints")
    assert main(command) == 0
    assert "has rolled the run back before" in capsys.readouterr().err and contents(run / "checkpoints") == before


@pytest.mark.parametrize(
    ("more", "cause"),
    [("checkpoint.rollback=3", "such as 2, 4"), ("checkpoint.rollback=2 train.seed=1 data.shuffle=true", "changed")],
)
def test_a_rollback_that_is_refused_moves_nothing(run, capsys, more, cause):
    before = contents(run)
    assert main(overrides(6, *more.split(), f"run.dir={run}")) == 2
    assert cause in capsys.readouterr().err and contents(run) == before


@pytest.mark.slow
def test_without_its_checkpoints_a_run_says_so_and_keeps_its_history(run, capsys):
    history = (run / "metrics.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    assert main(overrides(1, f"run.dir={run}")) == 0
    assert "has logged 4 steps and has no checkpoint" in capsys.readouterr().err
    assert (run / REPLACED).read_bytes() == history and len(metrics(run)) == 1


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("checkpoints", lambda path: path.touch()),
        ("checkpoints", lambda path: path.symlink_to(path.with_name("purged"))),
        ("logs", lambda path: path.touch()),
        ("metrics.jsonl", lambda path: path.mkdir()),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_first_step(tmp_path, capsys, name, spoil):
    spoil(tmp_path / name)
    assert main(overrides(2, f"run.dir={tmp_path}")) == 2
    assert f"error: run.dir: {tmp_path / name} cannot be written to" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.fixture
def mount():
    mounted = []

    def small_disk(folder, options):
        folder.mkdir(exist_ok=True)
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], capture_output=True).returncode:
            pytest.skip("this test needs the right to mount")
        mounted.append(folder)
        return folder

    yield small_disk
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(8 << 20))


def test_checkpoints_on_a_read_only_disk_are_refused(tmp_path, mount, capsys):
    mount(tmp_path / "checkpoints", "ro")
    assert main(overrides(2, f"run.dir={tmp_path}")) == 2
    assert "checkpoints cannot be written to: Read-only file system" in capsys.readouterr().err


def test_a_disk_that_fills_between_saves_ends_the_run_in_words_and_as_failed(tmp_path, mount, capsys):
    disk = mount(tmp_path / "disk", "size=4m")
    run = disk / "run"
    command = overrides(10**6, f"run.dir={run}")
    assert launch_while(lambda: (until_step(run, 1), fill(disk)), command) == 1
    error = capsys.readouterr().err
    assert ".jsonl could not be written: No space left on device" in error, error
    assert "Traceback" not in error and "restarting" not in error
    assert status(run)["state"] == "failed" and "No space" in status(run)["error"]

    assert main(command) == 1
    error = capsys.readouterr().err
    assert "No space left on device" in error and "Traceback" not in error
    assert status(run)["state"] == "failed" and not list(run.glob("*.tmp")) and not list(run.glob(".*.json.*"))


@pytest.mark.slow
def test_a_disk_too_small_for_a_checkpoint_is_named_at_the_start(tmp_path, mount, capsys):
    mount(tmp_path / "checkpoints", "size=16k")
    assert main(overrides(2, f"run.dir={tmp_path}")) == 1
    assert "the run will fail at its first save" in capsys.readouterr().err
