"""The run folder: who holds it, and how its run stands."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from launcher.cluster.signals import Stopped
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.allocation import current_allocation
from launcher.config import Config
from launcher.errors import Problem, RequestError, RunError

CONFIG = "config.yaml"
STATUS = "status.json"
METRICS = "metrics.jsonl"
_LOCK = ".lock"


@dataclass
class Status:
    """RUN_DIR/status.json. `state` is new, queued, running, done, stopped or failed."""

    state: str = "new"
    error: str | None = None
    resume: str | None = None
    """The command that continues the run."""
    slurm_job: str | None = None
    idle_requeues: int = 0
    """Requeues in a row that gained no step."""
    revision: str | None = None
    """`model.revision` as it was asked for. The frozen config has the commit."""


def folder_of(config: Config) -> Path:
    assert config.run.dir is not None
    return Path(config.run.dir)


def read_status(folder: Path) -> Status:
    try:
        found = json.loads((folder / STATUS).read_text())
    except (OSError, ValueError):
        return Status()
    return Status(**{field.name: found[field.name] for field in fields(Status) if field.name in found})


def update_status(folder: Path, **changes: Any) -> None:
    write_whole(folder / STATUS, json.dumps(asdict(read_status(folder)) | changes, indent=2) + "\n")


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def queued_job(folder: Path) -> str | None:
    """Another Slurm job that will write to this folder, or does."""
    status, ours = read_status(folder), current_allocation()
    job = status.slurm_job if status.state in ("queued", "running") else None
    return job if job and job != (ours and ours.job) and queue.is_active(job) else None


def folder_problems(folder: Path) -> Iterator[Problem]:
    """Why a run could not start in `folder`. Creates nothing."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        why = "cannot be written to" if nearest.is_dir() else "is not a folder"
        yield Problem("run.dir", f"{nearest} {why}", "choose another run.dir")
    elif job := queued_job(folder):
        yield Problem("run.dir", f"Slurm job {job} uses {folder}", f"wait for it, or end it with `scancel {job}`")
    elif (folder / _LOCK).exists():
        if is_held(folder):
            yield _in_use(folder)
    elif (folder / CONFIG).exists() and not any((folder / name).exists() for name in (STATUS, METRICS)):
        cause = f"{folder / CONFIG} is not from a run, and would be overwritten"
        yield Problem("run.dir", cause, "choose a folder of its own for the run")


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Keep other launches out, since two would write over each other's checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RequestError(_in_use(folder)) from None
        yield


def is_held(folder: Path) -> bool:
    with suppress(RequestError), hold(folder):
        return False
    return True


def _in_use(folder: Path) -> Problem:
    return Problem("run.dir", f"another launch is running in {folder}", "wait for it to end, or choose another run.dir")


@contextmanager
def record(folder: Path) -> Iterator[None]:
    """Keep the status true to what happens inside."""
    update_status(folder, state="running", error=None)
    try:
        yield
    except (Stopped, KeyboardInterrupt):
        update_status(folder, state="stopped")
        raise
    except Exception as error:
        said = str(error) if isinstance(error, RunError | RequestError) else repr(error)
        with suppress(OSError):  # A full disk may be the very cause.
            update_status(folder, state="failed", error=said)
        raise
    update_status(folder, state="done")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    try:
        return parse_metrics((folder / METRICS).read_bytes().splitlines())
    except FileNotFoundError:
        return []


def parse_metrics(lines: list[bytes]) -> list[dict[str, Any]]:
    """The whole lines. A killed writer may have left half of one."""
    steps = []
    for line in lines:
        with suppress(ValueError):
            if isinstance(step := json.loads(line), dict) and "step" in step:
                steps.append(step)
    return steps
