"""The one forkserver of this process, from which every rank is forked."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from launcher.cluster.allocator import allocator_variables
from launcher.cluster.heap import heap_variables
from launcher.cluster.open_files import allow_open_files
from launcher.cluster.signals import STOP_SIGNALS
from launcher.compat.stdlib import forkserver_pid

_CONTEXT = multiprocessing.get_context("forkserver")
_hiding_main = threading.Lock()


def warm_up() -> None:
    """Start the forkserver unless it runs. Returns at once, while it imports torch and transformers."""
    allow_open_files()
    _CONTEXT.set_forkserver_preload(["launcher.cluster.preload"])
    variables = heap_variables()
    os.environ.update(allocator_variables())
    # Terminals and Slurm signal every process of a job. Helpers inherit this mask, and so outlive a graceful stop.
    for helper in (resource_tracker, forkserver):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        os.environ.update(variables)
        try:
            helper.ensure_running()
        finally:
            for name in variables:
                del os.environ[name]
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def fork(target: Callable[..., None], *args: Any) -> BaseProcess:
    """Run `target(*args)` in a new process, with this one's folder and `sys.path`, and `STOP_SIGNALS` blocked."""
    warm_up()
    process = _CONTEXT.Process(target=target, args=args)
    # multiprocessing would run the user's script again in each child.
    with _hiding_main:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"] = main
    return process


@atexit.register
def _kill() -> None:
    """The forkserver would otherwise finish its imports, and keep our terminal or pipes open for seconds."""
    if pid := forkserver_pid():
        with suppress(ProcessLookupError, ChildProcessError):
            if os.waitpid(pid, os.WNOHANG) == (0, 0):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
