"""Ending a rank or a side process so that nothing of it is left running."""

from contextlib import suppress

import psutil


def kill_tree(pid: int) -> None:
    """Kill a process and whatever it started, such as compile workers."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.Error):
                process.kill()
