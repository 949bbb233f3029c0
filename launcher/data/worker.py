"""A forked process in which the user's dataset gives its rows, as it would in a `DataLoader`.

A row is drawn with the global generators seeded for it. The training step draws its dropout from those too, and may
run in another thread meanwhile. In a process of its own, neither can disturb the other.
"""

import gc
import os
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from launcher.errors import RequestError, RunError

_WATCH_SECONDS = 1.0


class Worker:
    """Calls `function` in a copy of this process as it is now. The copy ends with this object, or with the process."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name, parent = name, os.getpid()
        self._connection, theirs = Pipe()
        if not (child := os.fork()):
            self._connection.close()
            _serve(function, theirs, parent)
        theirs.close()
        weakref.finalize(self, _end, child, parent)

    def __call__(self, *args: object) -> Any:
        try:
            self._connection.send(args)
            result = self._connection.recv()
        except (EOFError, OSError):
            raise RunError(f"the process that reads {self._name} has died, perhaps for lack of memory") from None
        if isinstance(result, Exception):
            raise result
        return result


def _serve(function: Callable[..., Any], connection: Connection, parent: int) -> NoReturn:
    try:
        import torch

        # What the parent left behind, such as its process groups, is the parent's to clean up.
        gc.freeze()
        # The threads of torch's pool were not copied, and waiting for them would hang.
        torch.set_num_threads(1)
        # A signal to stop goes to the whole group, and the parent still needs rows until it has saved.
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_end_with, args=[parent], daemon=True).start()
        while True:
            connection.send(_outcome(function, connection.recv()))
    finally:
        os._exit(0)


def _outcome(function: Callable[..., Any], args: tuple[object, ...]) -> Any:
    try:
        return function(*args)
    except (RequestError, RunError) as error:
        return error
    except Exception:
        return RunError(traceback.format_exc())


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(0)


def _end(child: int, parent: int) -> None:
    if os.getpid() != parent:
        return
    try:
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    except ChildProcessError:  # It has ended, and someone else has collected it.
        return
