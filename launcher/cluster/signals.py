"""Signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from launcher.errors import Stopped

# NCCL has left SIGUSR1 alone since 2022, unless NCCL_PROXY_DUMP_SIGNAL names it.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


@dataclass
class StopRequest:
    """A signal handler that keeps the first stop signal. A Ctrl-C after that raises `KeyboardInterrupt`."""

    number: int = 0

    def __call__(self, number: int, _frame: object) -> None:
        if self.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = self.number or number

    def raise_if_signalled(self) -> None:
        """For a wait before the ranks have started, when there is nothing to save."""
        if self.number:
            raise Stopped(self.number, saved=False)


@contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """Note stop signals instead of dying. Nested uses share one request."""
    outer = signal.getsignal(signal.SIGTERM)
    request = outer if isinstance(outer, StopRequest) else StopRequest()
    numbers = heeded_signals() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def heeded_signals() -> list[signal.Signals]:
    """`STOP_SIGNALS`, less SIGHUP under `nohup`."""
    return [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
