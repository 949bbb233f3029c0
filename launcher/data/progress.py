"""Progress of work on the data. Work that is over in a moment shows nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 15.0


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each amount done. A bar on a terminal, and a line now and then elsewhere."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True)
    task = bar.add_task(title.replace("[", r"\["), total=total)
    done, due = 0, time.monotonic() + _QUIET_SECONDS

    def advance(amount: int) -> None:
        nonlocal done, due
        done += amount
        if (now := time.monotonic()) < due:
            return
        if console.is_terminal:
            bar.start()
            bar.update(task, completed=done)
            due = now + 0.1
        else:
            console.out(f"{title}: {done / total:.0%}" if total else f"{title}: {done:,}", highlight=False)
            due = now + _SECONDS_BETWEEN_LINES

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
