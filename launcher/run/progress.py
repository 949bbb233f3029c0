"""Show a run's progress by following its metrics.jsonl, from whichever process the user is watching."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from launcher.run.folder import METRICS, parse_steps, tokens_per_second
from launcher.run.history import lines_backwards
from launcher.tables import format_size

_POLL_SECONDS = 0.2
_PLAIN_LINES = 20
_PLAIN_SECONDS = 30.0
_REMEMBERED_LINES = 10_000


@contextmanager
def show_progress(folder: Path, steps: int | None) -> Iterator[None]:
    """A live bar on a terminal, and otherwise plain lines. `steps` is None where only the ranks can count them."""
    console = Console()
    display = _Bar(steps, console) if sys.stdout.isatty() and not console.is_dumb_terminal else _Lines(steps)
    tail, pace, done = _Tail(folder / METRICS), _Pace(steps), threading.Event()

    def follow() -> None:
        with suppress(OSError):  # The run goes on if its terminal or pipe has gone.
            last = False
            while not last:
                last = done.wait(_POLL_SECONDS)
                for metrics in tail.read():
                    display.show(int(metrics["step"]), pace.describe(metrics))

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            display.close()


class _Tail:
    """New lines of a file that a resumed run cuts back, in place or by replacing it. Only its end is ever read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: dict[int, int] = {}
        """The hashes of the latest lines, by the bytes at which they start, in that order."""
        with suppress(OSError):
            self._take_new(_REMEMBERED_LINES)

    def read(self) -> list[dict[str, Any]]:
        return parse_steps(self._take_new(None))

    def _take_new(self, most: int | None) -> list[bytes]:
        new, oldest = [], next(iter(self._seen), 0)
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for start, line in islice(lines_backwards(file), most):
                if self._seen.get(start) == hash(line):
                    break
                if line.endswith(b"\n"):
                    new.append((start, line))
                    if start < oldest:  # Cut back further than is remembered, so the last line has to do.
                        break
        while new and self._seen and next(reversed(self._seen)) >= new[-1][0]:
            self._seen.popitem()
        self._seen.update((start, hash(line)) for start, line in reversed(new))
        if len(self._seen) > 2 * _REMEMBERED_LINES:
            self._seen = dict(list(self._seen.items())[-_REMEMBERED_LINES:])
        return [line for _, line in reversed(new)]


class _Pace:
    """Speed over the latest steps. The first is left out once there are others, since it warms up."""

    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        self._count = 0
        self._validation = ""
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)

    def describe(self, metrics: dict[str, Any]) -> str:
        self._count += 1
        if self._count == 2:
            self._recent.clear()
        self._recent.append(metrics)
        loss = float("nan") if metrics["loss"] is None else metrics["loss"]
        if metrics.get("initial_val_loss") is not None:
            self._validation = f"val {metrics['initial_val_loss']:.4f} (step 0)  "
        if metrics.get("val_loss") is not None:
            self._validation = f"val {metrics['val_loss']:.4f} (step {metrics['step']})  "
        memory = format_size(metrics["peak_memory_bytes"])
        text = f"loss {loss:.4f}  {self._validation}{tokens_per_second(self._recent):,.0f} tokens/s  {memory}"
        if self._steps is None:
            return text
        seconds = sum(step["step_seconds"] for step in self._recent) / len(self._recent)
        return f"{text}  {timedelta(seconds=round((self._steps - metrics['step']) * seconds))} left"


class _Lines:
    def __init__(self, steps: int | None) -> None:
        self._steps = str(steps or "?")
        self._every = max(1, (steps or 0) // _PLAIN_LINES)
        self._due = 0.0
        self._unsaid: str | None = None

    def show(self, step: int, text: str) -> None:
        self._unsaid = f"step {step:>{len(self._steps)}}/{self._steps}  {text}"
        if step % self._every == 0 or time.monotonic() > self._due:
            self._due = time.monotonic() + _PLAIN_SECONDS
            self.close()

    def close(self) -> None:
        if self._unsaid:
            print(f"{self._unsaid}\n", end="", flush=True)
        self._unsaid = None


class _Bar:
    def __init__(self, steps: int | None, console: Console) -> None:
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn(f"step {{task.completed}}/{steps or '?'}", table_column=Column(no_wrap=True)),
            BarColumn(bar_width=None, table_column=Column(ratio=1, max_width=40)),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=4,
            expand=True,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._progress.add_task("starting", total=steps)
        self._progress.start()

    def show(self, step: int, text: str) -> None:
        self._progress.update(self._task, completed=step, description=text)

    def close(self) -> None:
        self._progress.stop()
