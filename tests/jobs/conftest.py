import os
import shutil
from contextlib import suppress

import psutil
import pytest

from tests.jobs.runs import Commands, until
from tests.jobs.slurm_cluster import PROGRAMS, private_cluster, slurm_says


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Nodes that share this machine would each take all its cores.
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_")) and name != "SLURM_CONF"]:
        monkeypatch.delenv(name)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def commands(tmp_path):
    """Fails the test that leaves a process behind."""
    commands = Commands(tmp_path)
    yield commands
    try:
        until(lambda: not commands.survivors(), "every process to end", seconds=20)
    finally:
        for process in commands.survivors():
            with suppress(psutil.Error):
                process.kill()


def needs_slurm():
    if os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)):
        needs = "these tests need root and Slurm: apt-get install slurmctld slurmd slurm-client munge"
        (pytest.fail if os.environ.get("LAUNCHER_TEST_SLURM") == "required" else pytest.skip)(needs)


@pytest.fixture(scope="module")
def cluster():
    needs_slurm()
    with private_cluster() as conf:
        yield conf


@pytest.fixture
def slurm(cluster, in_scratch_folder, monkeypatch):
    """Fails the test that leaves a job behind."""
    monkeypatch.setenv("SLURM_CONF", str(cluster))
    yield
    try:
        until(lambda: not slurm_says("squeue", "--noheader"), "the queue to empty", seconds=30)
    finally:
        if jobs := slurm_says("squeue", "--noheader", "--format=%F").split():
            slurm_says("scancel", *jobs)
