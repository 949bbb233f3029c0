"""The process that holds a run's folder: its uploader, its waits for the mirror, and a job's look at the folder."""

import signal
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from launcher import disks
from launcher.cluster import mirroring as module
from launcher.cluster.mirroring import fetch_what_is_lost, mirroring
from launcher.cluster.signals import StopRequest, catch_stop_signals
from launcher.cluster.sites import slurm_job
from launcher.errors import RequestError, RunError, Stopped
from launcher.run.side_process import SideProcess
from launcher.run.status import update_status
from tests.jobs.runs import until
from tests.storage.test_mirror import files_in, request, save


@pytest.fixture
def stalled(monkeypatch):
    """An uploader that never ends. The list has the seconds that it was waited for, on a clock of its own."""
    clock = []

    def wait(seconds):
        clock.append(seconds)
        assert sum(clock) < 1000, "the wait has no end"

    process = SimpleNamespace(wait=wait, ask_to_end=lambda is_done: None, kill=lambda: None)
    monkeypatch.setattr(module, "SideProcess", lambda *_, **__: process)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: sum(clock)))
    return clock


@pytest.mark.slow
@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_uploader_that_dies_is_started_again(is_stopped, tmp_path, monkeypatch):
    run, mirror, started = tmp_path / "run", tmp_path / "mirror", []

    def start(*arguments, **named):
        started.append(SideProcess(*arguments, **named))
        return started[-1]

    monkeypatch.setattr(module, "SideProcess", start)
    monkeypatch.setattr(module, "_FIRST_PAUSE", 1000 if is_stopped else 0.1)
    with pytest.raises(Stopped) if is_stopped else nullcontext(), mirroring(request(run, mirror)):
        started[0].kill()
        saved = save(run, 1)
        if is_stopped:
            raise Stopped(signal.SIGTERM, saved=True)
        until((mirror / "step_1/manifest.json").exists, "the copy", seconds=60)
    assert files_in(mirror / "step_1") == files_in(saved) and len(started) == 2
    assert "uploader" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("site", "seconds"), [("local", 50), ("slurm", 0)])
def test_a_stop_during_the_last_step_limits_the_wait_for_the_copy(site, seconds, stalled, tmp_path):
    config = request(tmp_path / "run", tmp_path / "mirror", f"cluster={site}", "cluster.grace=50")
    with catch_stop_signals(), pytest.raises(Stopped) as stopped, mirroring(config):
        signal.raise_signal(signal.SIGTERM)
    assert stopped.value.args == (signal.SIGTERM, True) and sum(stalled) == pytest.approx(seconds, abs=0.5)


def test_a_job_in_a_container_sees_its_stop_file_in_the_wait_for_the_copy(stalled, tmp_path):
    config, file = request(tmp_path / "run", tmp_path / "mirror", "cluster=slurm"), tmp_path / "job.stop"
    read = slurm_job._stop_from(file, StopRequest())

    def stop_signal():
        if sum(stalled) > 20:
            file.write_text("SIGUSR2\n")
        return read()

    with pytest.raises(Stopped) as stopped, mirroring(config, stop_signal):
        pass
    assert stopped.value.number == signal.SIGUSR2 and sum(stalled) == pytest.approx(20, abs=0.5)


def test_a_job_needs_its_mirror_only_if_it_has_no_checkpoint(tmp_path):
    config = request(tmp_path / "run", "nosuch://a")
    with pytest.raises(RequestError, match="cannot be used"):
        fetch_what_is_lost(config)
    save(tmp_path / "run", 1)
    fetch_what_is_lost(config)


@pytest.mark.parametrize(
    ("shown", "error", "said"),
    [
        ("ours", None, ""),
        ("later", RunError, "a later launch has taken"),
        (None, RequestError, "this node does not see the .*status.json"),
    ],
)
def test_a_job_waits_to_see_its_folder_and_blames_only_a_launch_that_it_sees(shown, error, said, tmp_path, monkeypatch):
    clock = []

    def sleep(seconds):
        clock.append(seconds)
        if shown and sum(clock) > 5:
            update_status(tmp_path, slurm_submission=shown)

    monkeypatch.setattr(disks, "time", SimpleNamespace(monotonic=lambda: sum(clock), sleep=sleep))
    monkeypatch.setenv(slurm_job.SUBMISSION, "ours")
    with pytest.raises(error, match=said) if error else nullcontext():
        slurm_job._check_owner(tmp_path)
