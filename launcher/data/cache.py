"""Folders that are built once, and then shared by ranks, restarts and sweeps."""

import hashlib
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from secrets import token_hex
from typing import Any

from launcher.disks import look_again, take_lock
from launcher.errors import Problem, RequestError

# Raise this when the same input would give other files.
_FORMAT = 6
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
    lock = take_lock(folder.with_suffix(".lock"), patience=5)
    if lock is None:
        print(f"Waiting for another process that is preparing the same data in {folder}", file=sys.stderr)
        lock = take_lock(folder.with_suffix(".lock"), patience=math.inf)
    assert lock is not None
    # A name of its own, so that two builders never mix their files where locks do not reach across nodes.
    partial = folder.with_suffix(f".partial-{token_hex(4)}")
    try:
        if _is_built(folder):
            return
        for leftover in (*folder.parent.glob(f"{folder.name}.partial*"), folder):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        (partial / _FACTS).write_text(json.dumps(build(partial)), encoding="utf-8")
        for file in partial.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        partial.rename(folder)
    except OSError:
        if not _is_built(folder):
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.close()


def _is_built(folder: Path) -> bool:
    look_again(folder / _FACTS)
    return (folder / _FACTS).exists()
