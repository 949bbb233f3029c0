"""Signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


class Stopped(BaseException):
    """The run was asked to stop before its last step. `saved` is whether the ranks ended in good order."""

    def __init__(self, number: int, saved: bool) -> None:
        super().__init__(number, saved)
        self.number = number
        self.saved = saved


@dataclass
class StopRequest:
    """A signal handler that keeps the first stop signal. A Ctrl-C after that raises `KeyboardInterrupt`."""

    number: int = 0

    def __call__(self, number: int, _frame: object) -> None:
        if self.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = self.number or number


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
