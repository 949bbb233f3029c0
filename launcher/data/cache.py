"""Folders that are built once, and then shared by ranks, restarts and sweeps."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from launcher.errors import Problem, RequestError

# Raise this when the same input would give other files.
_FORMAT = 5
_MOST_HASHED_BYTES = 4 << 20
_FACTS = "facts.json"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def identify(files: Sequence[Path]) -> list[object]:
    """What changes when `files` do. Small ones are hashed, since a quick rewrite can keep its time stamp."""
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) <= _MOST_HASHED_BYTES:
        return [(file.resolve(), hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    return [(file.resolve(), stat.st_size, stat.st_mtime_ns) for file, stat in zip(files, stats, strict=True)]


def cache_root(configured: str | None) -> Path:
    if chosen := configured or os.environ.get("LAUNCHER_DATA_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "parallel-launcher" / "data"


def cached(root: Path, key: object, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder for `key`, and the facts that `build` returned when it filled it. One process builds; others wait."""
    folder = root / digest([_FORMAT, key])
    try:
        if not (folder / _FACTS).exists():
            root.mkdir(parents=True, exist_ok=True)
            _build_once(folder, build)
        return folder, json.loads((folder / _FACTS).read_text(encoding="utf-8"))
    except OSError as error:
        cause = f"cannot use the token cache in {root}: {error.strerror or error}"
        raise RequestError(Problem("data.cache_dir", cause, "name a writable folder with room")) from error


def _build_once(folder: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=5)
    except Timeout:
        print(f"Waiting for another process that is preparing the same data in {folder}", file=sys.stderr)
        lock.acquire()
    partial = folder.with_suffix(".partial")
    try:
        if (folder / _FACTS).exists():
            return
        for leftover in (partial, folder):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        (partial / _FACTS).write_text(json.dumps(build(partial)), encoding="utf-8")
        for file in partial.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
