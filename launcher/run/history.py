"""The end of metrics.jsonl, read from the end, so that a resume costs the same after a million steps as after ten."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from launcher.run.folder import METRICS, parse_steps, writing

REPLACED = "metrics.replaced.jsonl"
_BLOCK_BYTES = 1 << 16


def lines_backwards(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line and the byte at which it starts, the last one first. That one may lack its line end."""
    start, unread = file.seek(0, os.SEEK_END), b""
    while start:
        length = min(start, max(_BLOCK_BYTES, len(unread)))
        start -= length
        file.seek(start)
        unread = file.read(length) + unread
        end = len(unread)
        while end and ((begin := unread.rfind(b"\n", 0, end - 1) + 1) or not start):
            yield start + begin, unread[begin:end]
            end = begin
        unread = unread[:end]


def last_metrics(folder: Path) -> dict[str, Any]:
    """Those of the newest step. Empty if there is none."""
    try:
        with (folder / METRICS).open("rb") as file:
            return next((step for _, line in lines_backwards(file) for step in parse_steps([line])), {})
    except FileNotFoundError:
        return {}


def set_aside_after(folder: Path, step: int) -> None:
    """Move the lines that follow `step` to another file. A bad line among the earlier ones stays where it is."""
    path = folder / METRICS
    if not path.is_file():
        return
    with writing(path), path.open("r+b") as file:
        kept, last = 0, b"\n"
        for start, line in lines_backwards(file) if step else ():
            if any(metrics["step"] <= step for metrics in parse_steps([line])):
                kept, last = start + len(line), line
                break
        if kept < file.seek(0, os.SEEK_END):
            file.seek(kept)
            _append(file, folder / REPLACED)
            file.truncate(kept)
        if not last.endswith(b"\n"):
            file.write(b"\n")


def _append(rest: IO[bytes], path: Path) -> None:
    with writing(path), path.open("a+b") as file:
        if not next((line for _, line in lines_backwards(file)), b"\n").endswith(b"\n"):
            file.write(b"\n")
        shutil.copyfileobj(rest, file)
        file.flush()
        os.fsync(file.fileno())
