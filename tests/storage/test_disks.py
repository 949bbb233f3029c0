import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher import disks
from launcher.checkpoint import folders
from launcher.cluster.node import unshared_folder
from launcher.data.cache import cached
from launcher.run.folder import hold

TRY_RECORD_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def has_record_lock(path):
    """As another process sees it. These are the locks that GPFS and NFS share between nodes."""
    return subprocess.run([sys.executable, "-S", "-c", TRY_RECORD_LOCK, path], capture_output=True).returncode != 0


def mounted_as(monkeypatch, folder, kind, options):
    mounts = [("/", "ext4", "rw"), (str(folder), kind, options)]
    listed = [SimpleNamespace(mountpoint=at, fstype=kind, opts=options) for at, kind, options in mounts]
    monkeypatch.setattr(disks.psutil, "disk_partitions", lambda all: listed)


def test_every_lock_is_a_record_lock_that_survives_another_open_of_its_file(tmp_path):
    with hold(tmp_path), folders.lock(tmp_path):
        for path in (tmp_path / ".lock", tmp_path / folders.LOCK):
            path.read_bytes()
            assert has_record_lock(path) and disks.take_lock(path) is None
    assert not has_record_lock(tmp_path / ".lock")
    _, facts = cached(tmp_path / "cache", 1, lambda at: {"held": has_record_lock(next(at.parent.glob("*.lock")))})
    assert facts == {"held": True}


def test_the_lock_of_the_first_release_is_heeded(tmp_path):
    with (tmp_path / ".lock").open("a") as old:
        fcntl.flock(old, fcntl.LOCK_EX)
        assert disks.take_lock(tmp_path / ".lock") is None


def test_locks_that_are_missing_or_bind_one_node_get_a_warning(tmp_path, monkeypatch, caplog):
    mounted_as(monkeypatch, tmp_path, "lustre", "rw,localflock")
    disks.take_lock(tmp_path / "a").close()
    assert "mounted with localflock" in caplog.text
    mounted_as(monkeypatch, tmp_path, "nfs", "rw,nolock,local_lock=all")
    disks.take_lock(tmp_path / "a").close()
    assert "mounted with local_lock=all,nolock, so" in caplog.text

    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "fcntl", no_locks)
    disks.take_lock(tmp_path / "a").close()
    assert "has no file locks" in caplog.text


def test_two_builders_that_no_lock_keeps_apart_publish_one_whole_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(disks, "_lock", lambda _: None)

    def build(folder, name):
        (folder / "first").write_text(name)
        if name == "slow":
            cached(tmp_path, 1, lambda other: build(other, "quick"))
        (folder / "second").write_text(name)
        return {"by": name}

    folder, facts = cached(tmp_path, 1, lambda at: build(at, "slow"))
    assert (folder / "first").read_text() == (folder / "second").read_text() == facts["by"] == "quick"


@pytest.mark.parametrize(
    ("kind", "options", "shows_after", "is_seen"),
    [
        ("nfs4", "rw", 60, True),
        ("nfs4", "rw,acdirmax=600", 600, True),
        ("nfs4", "rw", 80, False),
        ("ext4", "rw", 15, False),
    ],
)
def test_a_wait_for_another_nodes_file_outlasts_the_cache(tmp_path, monkeypatch, kind, options, shows_after, is_seen):
    clock, exists = [0.0], Path.exists
    mounted_as(monkeypatch, tmp_path, kind, options)
    fake = SimpleNamespace(monotonic=lambda: sum(clock), sleep=clock.append)
    monkeypatch.setattr(disks, "time", fake)
    monkeypatch.setattr(Path, "exists", lambda path: sum(clock) >= shows_after and exists(path))
    (tmp_path / "token").touch()
    assert bool(list(unshared_folder(tmp_path / "token"))) != is_seen
