"""A run's checkpoints folder. A checkpoint is written under a hidden name, and renamed once it is whole and synced."""

import logging
import os
import re
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import IO

from launcher.checkpoint.best import link_best
from launcher.checkpoint.blobs import DamageError
from launcher.checkpoint.manifest import MANIFEST, Checkpoint, read_manifest
from launcher.disks import take_lock
from launcher.errors import Problem, RequestError

CHECKPOINTS = "checkpoints"
UNFINISHED = ".unfinished-"
LOCK = ".writer.lock"
Warn = Callable[[str], None]

_log = logging.getLogger(__name__)


def published(folder: Path) -> list[Path]:
    """The `step_N` folders, newest first, whether they are whole or not."""
    steps = [path for path in folder.glob("step_*") if re.fullmatch("step_[0-9]+", path.name) and path.is_dir()]
    return sorted(steps, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def candidates(path: Path) -> list[Path]:
    """What a checkpoint folder, a run folder or its checkpoints folder stands for, newest first."""
    if (path / MANIFEST).exists() or any(path.glob("rank_*.safetensors")):
        return [path]
    if found := published(path / CHECKPOINTS) or published(path):
        return found
    cause = f"it has neither a {MANIFEST} nor {CHECKPOINTS}/step_N" if path.exists() else "there is no such folder"
    fix = "name a checkpoint or a run folder; `launch import` converts other systems' checkpoints"
    raise RequestError(Problem(str(path), cause, fix))


def open_checkpoint(path: Path, warn: Warn = lambda _: None) -> Checkpoint:
    """The checkpoint at `path`, or a run folder's newest one that has a sound manifest and all its bytes."""
    return first_whole(candidates(path), open_whole, warn)


def newest_checkpoint(run_dir: Path) -> Checkpoint | None:
    """A run's newest whole checkpoint, with its `.step` and `.path`, or None. Checksums are not read."""
    try:
        return open_checkpoint(run_dir / CHECKPOINTS)
    except RequestError:
        return None


def first_whole(paths: list[Path], attempt: Callable[[Path], Checkpoint], warn: Warn) -> Checkpoint:
    """Try each checkpoint in turn until one is not damaged."""
    skipped: dict[Path, DamageError] = {}
    for path in paths:
        try:
            checkpoint = attempt(path)
        except DamageError as error:
            skipped[path] = error
            continue
        for newer, damage in skipped.items():
            first = damage.problems[0]
            warn(f"{newer} is damaged ({first.key}: {first.cause}). It is kept; falling back to {path.name}.")
        return checkpoint
    raise DamageError(*(problem for damage in skipped.values() for problem in damage.problems))


def open_whole(path: Path) -> Checkpoint:
    checkpoint = read_manifest(path)
    checkpoint.check_files()
    return checkpoint


def lock(run_dir: Path, patience: float = 0) -> IO[str]:
    """Be the only writer of a run's checkpoints, until the returned file is closed or this process dies."""
    if held := take_lock(run_dir / LOCK, patience):
        return held
    fix = "stop that run, or set another run.dir"
    raise RequestError(Problem("run.dir", f"another run is writing to {run_dir}", fix))


def clear_unfinished(folder: Path) -> None:
    """Remove what killed saves left. The caller holds the lock."""
    for path in folder.glob(f"{UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def publish(unfinished: Path, step: int, keep: int | None, damaged: set[Path], best: int | None = None) -> None:
    """Make a finished save visible, and only then prune. Those in `damaged` are set aside as the run passes them."""
    folder = unfinished.parent
    sync(unfinished / MANIFEST)
    sync(unfinished)
    for path in published(folder):
        if step_of(path) == step or (path in damaged and step_of(path) < step):
            names = (path.with_name(f"{path.name}.damaged{index or ''}") for index in count())
            path.rename(next(name for name in names if not name.exists()))
            damaged.discard(path)
    unfinished.rename(folder / f"step_{step}")
    if best == step:
        link_best(folder, step)
    sync(folder)
    sync(folder.parent)
    if not keep:
        return
    up_to_now = [path for path in published(folder) if step_of(path) <= step]
    for path in up_to_now[keep:]:
        if step_of(path) == best:
            continue
        try:
            _remove(path)
        except OSError as error:
            _log.warning("step %d is saved, but %s could not be removed: %s", step, path, error.strerror)


def _remove(checkpoint: Path) -> None:
    hidden = checkpoint.rename(checkpoint.with_name(UNFINISHED + checkpoint.name))
    if hidden.is_symlink():
        hidden.unlink()
    else:
        # A reader on NFS can keep a file alive. The next start clears what is left.
        shutil.rmtree(hidden, ignore_errors=True)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
