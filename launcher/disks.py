"""Shared file systems: locks that hold across nodes, waits that outlast a client's caches, and disks that are full."""

import errno
import fcntl
import logging
import os
import re
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

_log = logging.getLogger(__name__)

_LOCAL_KINDS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}
# With these options of NFS and Lustre a lock succeeds, and binds only the node that took it.
_LOCKS_OF_ONE_NODE = {"nolock", "local_lock=all", "local_lock=posix", "localflock"}
# An NFS client trusts what it knows of a folder, such as that a name is not in it, for `acdirmax` seconds: nfs(5).
_NFS_CACHE_SECONDS = 60
_SLACK_SECONDS = 10
_POLL_SECONDS = 0.1
_LOOK_SECONDS = 0.5


def take_lock(path: Path, patience: float = 0) -> IO[str] | None:
    """Hold the lock until the returned file is closed or this process dies. None if another keeps it that long."""
    give_up = time.monotonic() + patience
    while True:
        file = path.open("a+")
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            file.close()
            if time.monotonic() >= give_up:
                return None
            time.sleep(_POLL_SECONDS)
            continue
        except OSError as error:
            _log.warning("%s has no file locks (%s), so nothing keeps a second run out", path.parent, error.strerror)
            return file
        # Its last holder may have deleted the file. Others would then create a new one and lock that.
        if not _is_removed(file):
            if options := _LOCKS_OF_ONE_NODE.intersection(_mount_of(path)[1]):
                named = ",".join(sorted(options))
                _log.warning("%s is mounted with %s, so its locks do not keep other nodes out", path.parent, named)
            return file
        file.close()


def _lock(file: IO[str]) -> None:
    """A record lock, since GPFS keeps an `flock` to one node. Unlike `lockf`'s, this kind belongs to the open file."""
    if not hasattr(fcntl, "F_OFD_SETLK"):  # Only Linux has it.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return
    # A run of the first release holds an `flock`, which a record lock would not notice.
    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    fcntl.flock(file, fcntl.LOCK_UN)
    whole_file = struct.pack("hhqqi0q", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, whole_file)


def _is_removed(file: IO[str]) -> bool:
    try:
        return not os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return True
        raise


def wait_to_see(path: Path, is_seen: Callable[[], bool] | None = None) -> bool:
    """Wait for what another node has done to `path`, by default for it to exist. False if it does not show in time."""
    is_seen = is_seen or path.exists
    if is_seen():
        return True
    give_up = time.monotonic() + cache_seconds(path) + _SLACK_SECONDS
    while True:
        look_again(path)
        if is_seen():
            return True
        if time.monotonic() > give_up:
            return False
        time.sleep(_LOOK_SECONDS)


def look_again(path: Path) -> None:
    """Open the folders above `path`. That makes an NFS client ask its server whether they have changed."""
    for folder in reversed(path.absolute().parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def cache_seconds(path: Path) -> int:
    """How long this node may take to see what another has done there."""
    kind, options = _mount_of(path)
    if kind in _LOCAL_KINDS:
        return 0
    chosen = [int(found[1]) for option in options if (found := re.fullmatch(r"acdirmax=(\d+)", option))]
    return max([_NFS_CACHE_SECONDS, *chosen])


def _mount_of(path: Path) -> tuple[str, list[str]]:
    """The kind of the file system, and its options. Empty where the system does not say."""
    real = Path(os.path.realpath(path))
    try:
        mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    except OSError:
        mounts = []
    # Of two mounts on one folder, the later one shows.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (mount.fstype, mount.opts.split(",")) if mount else ("", [])


def disk_fault(error: BaseException) -> str | None:
    """The words for a write that failed for lack of room, or None for any other error."""
    if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
        return None
    fix = "Make it writable" if error.errno == errno.EROFS else "Free some room"
    return f"{error.filename or 'a file'} could not be written: {error.strerror}. {fix}, and run the command again."
