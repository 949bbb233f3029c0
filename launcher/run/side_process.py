"""Work beside a run, such as an upload, in a process of its own.

There it can stall, crash or be killed without the run, and it never holds the interpreter's lock of a rank. It ends
with the process that started it.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from launcher.run.process_tree import kill_tree

_log = logging.getLogger(__name__)
# The last place that is searched, for a checkout that was not installed.
_START = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); from {__name__} import serve; serve()"


class RunEnd(threading.Event):
    """Set once the run is over."""

    is_done = False
    """Whether it got to its last step or to a stop, and did not fail."""


class SideProcess:
    def __init__(self, title: str, work: Callable[..., int], linger: float, **arguments: Any) -> None:
        """Runs `work(ending, **arguments)`. If this process dies, that one has `linger` seconds left."""
        self.title = title
        self._is_expected_to_end = False
        request = {"module": work.__module__, "name": work.__name__, "linger": linger, "arguments": arguments}
        command = [sys.executable, "-P", "-c", _START]
        # In a session of its own, so that a Ctrl-C which tells the run to save does not end it.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._is_told = threading.Event()
        self._relay = threading.Thread(target=self._talk, args=(request,), name=title, daemon=True)
        self._relay.start()

    def ask_to_end(self, is_done: bool) -> None:
        if not self._is_expected_to_end:
            self._is_expected_to_end = True
            threading.Thread(target=self._send_last, args=(is_done,), daemon=True).start()

    def wait(self, seconds: float) -> int | None:
        """What the work returned, or None if it still runs."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            self._relay.join(1)
        return self._process.returncode

    def kill(self) -> None:
        self._is_expected_to_end = True
        if self._process.poll() is None:
            kill_tree(self._process.pid)
        self.wait(1)

    def _send(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(json.dumps(message, default=str).encode() + b"\n")
            self._process.stdin.flush()

    def _send_last(self, is_done: bool) -> None:
        self._is_told.wait()
        self._send(is_done)

    def _talk(self, request: dict[str, Any]) -> None:
        """In a thread, since a write to a pipe can wait."""
        assert self._process.stdin and self._process.stdout
        self._send(request)
        self._is_told.set()
        with self._process.stdout as messages:
            for line in messages:
                with suppress(ValueError):
                    level, message = json.loads(line)
                    _log.log(level, "%s", message)
        if (status := self._process.wait()) < 0 and not self._is_expected_to_end:
            _log.warning("%s was ended by signal %d, and the run goes on", self.title, -status)
        with suppress(OSError):
            self._process.stdin.close()


class _ToParent(logging.Handler):
    def __init__(self, pipe: IO[str]) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            print(json.dumps([record.levelno, record.getMessage()]), file=self._pipe, flush=True)


def serve() -> None:
    """The side process itself."""
    # A scheduler signals every process of a job. The run then saves, and says when to end.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    # Libraries print, and ask for passwords. They get neither of our pipes.
    orders, messages = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    logger = logging.getLogger("launcher")
    logger.addHandler(_ToParent(messages))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if not (first := orders.readline()).endswith("\n"):
        return
    request, ending = json.loads(first), RunEnd()

    def listen() -> None:
        for line in orders:
            ending.is_done = json.loads(line)
            ending.set()
        ending.set()
        time.sleep(request["linger"])
        kill_tree(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    status = getattr(import_module(request["module"]), request["name"])(ending, **request["arguments"])
    os._exit(status)  # A library's own threads could hold up an ordinary exit.
