"""The processes of this node's ranks during one attempt: start, listen to, question and kill them."""

import logging
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from launcher.cluster.failures import Failure, from_exit
from launcher.cluster.forkserver import fork
from launcher.cluster.rank import STACK_SIGNAL, RankSpec, main
from launcher.run.process_tree import kill_tree

_EXIT_SECONDS = 10.0
_STACK_SECONDS = 2.0
_LOG_TAIL_BYTES = 32_768


@dataclass
class _Rank:
    number: int
    process: BaseProcess
    pipe: Connection
    log: Path | None
    log_start: int
    step: int | None = None
    deadline: float | None = None
    done: bool = False
    failure: Failure | None = None

    @property
    def running(self) -> bool:
        return not self.done and self.failure is None

    def log_tail(self) -> str:
        if self.log is None or not self.log.exists():
            return ""
        with self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")


@dataclass
class Processes:
    stopped_early: bool = False
    """Whether the ranks have agreed to stop before their last step."""
    signalled: int = 0
    """The signal that made one of them ask the others to stop."""
    _ranks: list[_Rank] = field(default_factory=list)
    _scratch: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)

    def start(self, specs: Sequence[RankSpec], call: bytes, log_dir: Path | None) -> None:
        for spec in specs:
            log = log_dir / f"rank_{spec.rank}.log" if log_dir else None
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            out, err = (Connection(os.open(log, flags, 0o666) if log else os.dup(own)) for own in (1, 2))
            log_start = log.stat().st_size if log else 0
            ours, theirs = Pipe()
            with out, err, theirs:
                process = fork(main, spec, call, theirs, (out, err), Path(self._scratch.name))
            deadline = time.monotonic() + spec.startup_timeout
            self._ranks.append(_Rank(spec.rank, process, ours, log, log_start, deadline=deadline))

    @property
    def running(self) -> bool:
        return any(rank.running for rank in self._ranks)

    @property
    def starting(self) -> bool:
        return any(rank.step is None for rank in self._ranks)

    @property
    def overdue(self) -> bool:
        now = time.monotonic()
        return any(rank.running and rank.deadline is not None and now > rank.deadline for rank in self._ranks)

    @property
    def failures(self) -> list[Failure]:
        return [rank.failure for rank in self._ranks if rank.failure]

    def listen(self, seconds: float) -> None:
        """Wait up to `seconds` for news from the ranks, and take it in."""
        running = [rank for rank in self._ranks if rank.running]
        if not running:
            time.sleep(seconds)
            return
        wait([rank.pipe for rank in running] + [rank.process.sentinel for rank in running], seconds)
        for rank in running:
            status = rank.process.exitcode
            try:
                while rank.running and rank.pipe.poll():
                    self._receive(rank, *rank.pipe.recv())
            except (EOFError, OSError):
                rank.process.join(_EXIT_SECONDS)
                status = rank.process.exitcode
            if rank.running and status is not None:
                self._receive(rank, "failed", from_exit(rank.number, status, rank.log_tail()))

    def _receive(self, rank: _Rank, topic: str, content: Any) -> None:
        if topic == "progress":
            rank.step, seconds = content
            rank.deadline = time.monotonic() + seconds
        elif topic == "log":
            name, level, message = content
            logging.getLogger(name).log(level, "%s", message)
        elif topic == "stopping":
            self.stopped_early = True
            self.signalled = self.signalled or content or 0
        elif topic == "failed":
            rank.failure = content
            content.step = rank.step
        else:
            rank.done = True

    def ask_to_stop(self) -> None:
        self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        for rank in self._ranks:
            if rank.running and rank.process.pid and rank.process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(rank.process.pid, number)

    def stacks(self) -> list[Failure]:
        """Where each rank that still runs is. Ends a SIGSTOP, since a stopped process cannot answer."""
        files = {rank.number: self._file(rank, "stack") for rank in self._ranks if rank.running}
        states = {rank.number: _state(rank.process.pid) for rank in self._ranks if rank.running}
        self._signal(STACK_SIGNAL)
        self._signal(signal.SIGCONT)
        give_up = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < give_up and not all(f.exists() and f.stat().st_size for f in files.values()):
            time.sleep(0.05)
        time.sleep(0.1 if files else 0)  # A stack is written a line at a time.
        return [
            Failure("running", rank.number, states[rank.number], _main_stack(files[rank.number]), rank.step)
            for rank in self._ranks
            if rank.running
        ]

    def results(self) -> dict[int, Any]:
        results = {}
        for rank in self._ranks:
            with self._file(rank, "result").open("rb") as file:
                results[rank.number] = pickle.load(file)
        return results

    def kill(self) -> None:
        for rank in self._ranks:
            if not rank.done and rank.process.pid and rank.process.is_alive():
                kill_tree(rank.process.pid)

    def close(self) -> None:
        """Leave no process and no file behind. Ranks that are done get time to exit by themselves."""
        self.kill()
        for rank in self._ranks:
            rank.pipe.close()
        give_up = time.monotonic() + _EXIT_SECONDS
        for rank in self._ranks:
            rank.process.join(max(0.0, give_up - time.monotonic()))
            if rank.process.pid and rank.process.is_alive():
                kill_tree(rank.process.pid)
                rank.process.join(1.0)
        self._ranks.clear()
        self._scratch.cleanup()

    def _file(self, rank: _Rank, suffix: str) -> Path:
        return Path(self._scratch.name, f"{rank.number}.{suffix}")


def _state(pid: int | None) -> str:
    unusual = {psutil.STATUS_STOPPED: "stopped by SIGSTOP", psutil.STATUS_DISK_SLEEP: "stuck in the kernel"}
    try:
        return unusual.get(psutil.Process(pid).status(), "")
    except psutil.Error:
        return ""


def _main_stack(dump: Path) -> str:
    """The frames below our own. faulthandler writes the main thread last, and its innermost frame first."""
    if not dump.exists():
        return ""
    main_thread = dump.read_text(errors="replace").strip().split("\n\n")[-1]
    frames = main_thread.splitlines()[1:]
    for index, frame in enumerate(frames):
        if frame.endswith(" in _bootstrap"):
            frames = frames[: index - 2]  # The two frames that it calls are `Process.run` and the rank's `main`.
            break
    return "\n".join(reversed(frames))
