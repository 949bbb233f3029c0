"""The run folder: the names of its files, and the lock that keeps a second launch out."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.config import Config
from launcher.disks import take_lock
from launcher.errors import Problem, RequestError

CONFIG = "config.yaml"
STATUS = "status.json"
METRICS = "metrics.jsonl"
RANKS = "ranks.jsonl"
STARTS = "starts.jsonl"
DATA = "data.json"
MODEL_PLAN = "model_plan.json"
BENCH_FILE = "bench.json"
_LOCK = ".lock"


def folder_of(config: Config) -> Path:
    assert config.run.dir is not None
    return Path(config.run.dir)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in an error of the block. That of a failed `write` names none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with writing(path):
            draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def write_json(path: Path, content: dict[str, Any] | None) -> None:
    """None removes the file, so that an earlier start's is not taken for this one's."""
    if content is None:
        path.unlink(missing_ok=True)
    else:
        write_whole(path, json.dumps(content, indent=2) + "\n")


def folder_problems(folder: Path) -> Iterator[Problem]:
    """Why a run could not start in `folder`. Creates nothing."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        why = "cannot be written to" if nearest.is_dir() else "is not a folder"
        yield Problem("run.dir", f"{nearest} {why}", "choose another run.dir")
    elif (folder / _LOCK).exists():
        if is_held(folder):
            yield _in_use(folder)
    elif (folder / CONFIG).exists() and not any((folder / name).exists() for name in (STATUS, METRICS)):
        cause = f"{folder / CONFIG} is not from a run, and would be overwritten"
        yield Problem("run.dir", cause, "choose a folder of its own for the run")


def unwritable_problems(folder: Path, saves: bool) -> Iterator[Problem]:
    """What an earlier run or a user has left in `folder` that this run could not write to. Each is tried."""
    for name in ("logs", METRICS, *(["checkpoints"] if saves else [])):
        path = folder / name
        if not os.path.lexists(path):
            continue
        try:
            with path.open("r+b") if name == METRICS else tempfile.TemporaryFile(dir=path):
                pass
        except OSError as error:
            why = error.strerror if path.exists() else f"it links to {path.readlink()}, which is not there"
            yield Problem(
                "run.dir", f"{path} cannot be written to: {why}", "mend or move it, or choose another run.dir"
            )


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Keep other launches out, since two would write over each other's checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    if (lock := take_lock(folder / _LOCK)) is None:
        raise RequestError(_in_use(folder))
    with lock:
        yield


def is_held(folder: Path) -> bool:
    with suppress(RequestError), hold(folder):
        return False
    return True


def _in_use(folder: Path) -> Problem:
    return Problem("run.dir", f"another launch is running in {folder}", "wait for it to end, or choose another run.dir")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    try:
        return parse_steps((folder / METRICS).read_bytes().splitlines())
    except FileNotFoundError:
        return []


def tokens_per_second(steps: Sequence[dict[str, Any]]) -> float:
    """Over several steps, of the tokens read without padding. A step's `tokens` are only those that it predicts."""
    read = sum(step["tokens_per_second"] * step["step_seconds"] for step in steps)
    return read / (sum(step["step_seconds"] for step in steps) or 1e-9)


def parse_steps(lines: list[bytes]) -> list[dict[str, Any]]:
    """The sound lines of metrics.jsonl."""
    return [step for step in parse_metrics(lines) if "loss" in step]


def parse_metrics(lines: list[bytes]) -> list[dict[str, Any]]:
    """The lines that name a step. A killed writer may have left half of one, and an editor anything."""
    steps = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(step := json.loads(line), dict) and type(step.get("step")) is int:
                steps.append(step)
    return steps
