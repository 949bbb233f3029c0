"""A rank's process: how it is set up, and the messages that it sends its agent."""

import faulthandler
import logging
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TextIO

import cloudpickle

from launcher.cluster.failures import from_exception
from launcher.cluster.open_files import allow_open_files
from launcher.cluster.signals import STOP_SIGNALS, heeded_signals
from launcher.placement import Placement
from launcher.run.process_tree import kill_tree

# A process with no handler ignores SIGURG. The usual choices, SIGUSR1 and SIGUSR2, ask for a stop.
STACK_SIGNAL = signal.SIGURG
LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

_agent: Connection | None = None
_telling = threading.RLock()
_stack_log: TextIO | None = None
_stop_signal = 0


@dataclass(frozen=True)
class RankSpec:
    """All that a rank needs to find the others."""

    rank: int
    world: int
    local_rank: int
    local_world: int
    store_address: tuple[str, int]
    store_prefix: str
    startup_timeout: float
    environment: dict[str, str]


def tell(topic: str, content: Any = None) -> None:
    """Send a message to this rank's agent, if it has one of ours."""
    if _agent is not None:
        with _telling, suppress(OSError):
            _agent.send((topic, content))
    elif topic == "progress" and _stack_log:
        _step, seconds = content
        faulthandler.cancel_dump_traceback_later()
        if math.isfinite(seconds):
            faulthandler.dump_traceback_later(seconds, file=_stack_log)


@contextmanager
def stacks_when_late(log: Path) -> Iterator[None]:
    """For a rank with no agent of ours to ask for them: write its stacks to `log` when a step is overdue."""
    global _stack_log
    with log.open("a") as _stack_log:
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            _stack_log = None


def stop_requested() -> bool:
    return bool(_stop_signal)


def stop_signal() -> int:
    """The first stop signal that this rank got, or 0."""
    return _stop_signal


def listen_for_stop() -> None:
    def note(number: int, _frame: object) -> None:
        global _stop_signal
        _stop_signal = _stop_signal or number

    for number in heeded_signals():
        signal.signal(number, note)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def share_cores(local_world: int) -> None:
    """Give this rank its share of the node's cores, unless the user chose a number of threads."""
    import torch

    from launcher.hardware import count_cores

    chosen = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(chosen) if chosen.isdigit() else count_cores() // local_world
    torch.set_num_threads(max(1, threads))


def main(spec: RankSpec, call: bytes, agent: Connection, output: tuple[Connection, Connection], scratch: Path) -> None:
    """Run the pickled `call`, and leave its result in `scratch`."""
    from torch.distributed import PrefixStore, TCPStore

    global _agent
    _agent = agent
    os.environ.clear()
    os.environ.update(spec.environment)
    for descriptor, target in enumerate(output, start=1):
        os.dup2(target.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, os.open(scratch / f"{spec.rank}.stack", os.O_WRONLY | os.O_CREAT))
    threading.Thread(target=_die_with_agent, daemon=True).start()
    listen_for_stop()
    allow_open_files()
    _set_up_logging(spec.rank)
    share_cores(spec.local_world)
    try:
        entry, args = pickle.loads(call)
        store = TCPStore(*spec.store_address, timeout=timedelta(seconds=spec.startup_timeout))
        placement = Placement(
            spec.rank, spec.world, spec.local_rank, spec.local_world, PrefixStore(spec.store_prefix, store)
        )
        result = entry(placement, *args)
        with (scratch / f"{spec.rank}.result").open("wb") as file:
            cloudpickle.dump(result, file)
    except BaseException as error:
        failure = from_exception(spec.rank, error)
        with suppress(OSError):
            traceback.print_exc()
            sys.stdout.flush()
        tell("failed", failure)
        os._exit(1)
    with suppress(OSError):  # A log on a full disk does not undo a finished run.
        sys.stdout.flush()
    tell("done")
    # Exiting closes sockets that slower ranks may still be reading from.
    with suppress(EOFError, OSError):
        agent.recv()


def _die_with_agent() -> None:
    agent = multiprocessing.parent_process()
    assert agent is not None
    agent.join()
    kill_tree(os.getpid())


class _ToAgent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell("log", (record.name, record.levelno, record.getMessage()))


def _set_up_logging(rank: int) -> None:
    logging.basicConfig(format=LOG_FORMAT, force=True)
    logging.getLogger("launcher").setLevel(logging.INFO)
    if rank == 0:
        logging.getLogger().addHandler(_ToAgent(logging.WARNING))
