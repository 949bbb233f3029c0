"""What went wrong on each rank, and which rank is to blame."""

import re
import signal
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal

from launcher.disks import disk_fault
from launcher.errors import Problem, RequestError, RunError

Kind = Literal["request", "run", "error", "death", "lost", "timeout", "cut_off", "running"]

_CAUSES = ("request", "run", "error", "death", "lost")
_TIMED_OUT = re.compile(r"Timed out waiting|wait timeout|collective operation timeout|monitoredBarrier in \d+ ms")
_CUT_OFF = re.compile(r"gloo/transport|Connection (closed|reset) by peer|Application timeout caused pair closure")
_WAITING_FILES = (
    r"torch/distributed/(distributed_c10d|_functional_collectives)",
    r"launcher/comm/(collectives|interception|shared_memory)",
)
_IN_COLLECTIVE = re.compile(rf'File "[^"]*/({"|".join(_WAITING_FILES)})\.py"[^\n]*\Z')
_STACKS_SHOWN = 4


@dataclass
class Failure:
    """How one rank's attempt ended.

    `timeout` and `cut_off` are a rank's complaints about its peers. `running` is a rank that had to be killed.
    """

    kind: Kind
    rank: int
    summary: str
    detail: str = ""
    step: int | None = None
    """Steps done, or None during start-up."""
    problems: list[tuple[str, str, str]] = field(default_factory=list)
    at: float = field(default_factory=time.time)

    @property
    def is_cause(self) -> bool:
        return self.kind in _CAUSES


def from_exception(rank: int, error: BaseException) -> Failure:
    if isinstance(error, RequestError):
        return Failure("request", rank, str(error), problems=[astuple(problem) for problem in error.problems])
    if isinstance(error, RunError):
        return Failure("run", rank, str(error))
    if fault := disk_fault(error):  # A restart would find no more room.
        return Failure("run", rank, fault)
    kind: Kind = "error"
    original = error
    while original.__cause__:
        original = original.__cause__
    if isinstance(original, RuntimeError):
        if _TIMED_OUT.search(str(original)):
            kind = "timeout"
        elif _CUT_OFF.search(str(original)) or type(original).__name__ == "DistNetworkError":
            kind = "cut_off"
    return Failure(kind, rank, type(error).__name__, "".join(traceback.format_exception(error)).rstrip())


def from_exit(rank: int, status: int, log_tail: str) -> Failure:
    """A rank that exited without a report. NCCL's watchdog ends a rank that way when a collective times out."""
    if status == -signal.SIGABRT and _TIMED_OUT.search(log_tail):
        return Failure("timeout", rank, "a collective timed out")
    if status == -signal.SIGKILL:
        return Failure("death", rank, "SIGKILL", "It was killed from outside, often for lack of host memory.")
    how = signal.Signals(-status).name if -status in list(signal.Signals) else f"exit status {status}"
    return Failure("death", rank, how, "\n".join(log_tail.splitlines()[-30:]))


@dataclass(frozen=True)
class FailureCause:
    """Why an attempt failed."""

    headline: str
    error: Exception
    retry: bool = True
    signature: str | None = None
    """Equal for the same error at the same step. None where chance alone can repeat it."""


def diagnose(failures: Sequence[Failure], name: Callable[[int], str]) -> FailureCause:
    """Find the cause among all ranks' failures. `name` turns a rank into the words for it."""
    causes = [failure for failure in failures if failure.is_cause]
    running = [failure for failure in failures if failure.kind == "running"]
    complaints = [failure for failure in failures if not failure.is_cause and failure.kind != "running"]
    if not causes and running and (not complaints or any(failure.kind == "timeout" for failure in complaints)):
        return _hang(running, name)
    first = min(causes or complaints, key=lambda failure: (failure.kind == "lost", failure.at))
    if first.kind == "request":
        refusal = RequestError(*(Problem(*problem) for problem in first.problems))
        return FailureCause(first.summary, refusal, retry=False)
    if first.kind == "run":
        return FailureCause(first.summary, RunError(f"{name(first.rank)}: {first.summary}"), retry=False)
    if first.kind == "lost":
        return FailureCause(first.summary, RunError(first.summary))
    verb = "died" if first.kind == "death" else "failed"
    headline = f"{name(first.rank)} {verb}{_when(first.step)} with {first.summary}"
    # Messages hold sizes and addresses that vary, and any rank may be first, so compare only where it was raised.
    place = re.findall(r'File "[^"]*", line \d+', first.detail)[-1:]
    signature = None if first.summary == "SIGKILL" else f"{first.summary} {place} {first.step}"
    return FailureCause(headline, RunError(f"{headline}\n{first.detail}".rstrip()), signature=signature)


def _hang(running: Sequence[Failure], name: Callable[[int], str]) -> FailureCause:
    absent = [f for f in running if f.summary or not _IN_COLLECTIVE.search(f.detail)] or running
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for failure in sorted(absent, key=lambda failure: failure.rank):
        alike[failure.summary, failure.detail].append(failure.rank)

    def names(ranks: list[int]) -> str:
        return ", ".join(map(name, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")

    # On GPUs the waiting ranks all stand at the same synchronisation, so the rarest stack is the telling one.
    stacks = sorted(alike.items(), key=lambda item: len(item[1]))
    headline = f"the run hung{_when(absent[0].step)}: {names([r for _, ranks in stacks for r in ranks])} did not arrive"
    limit = "cluster.timeout" if absent[0].step else "cluster.startup_timeout"
    lines = [headline, f"If it was only slow, raise {limit}."]
    for (state, stack), ranks in stacks[:_STACKS_SHOWN]:
        lines += [f"{names(ranks)}, {state or 'running'}, most recent call last:", stack or "  (it gave no stack)"]
    return FailureCause(headline, RunError("\n".join(lines)), signature=f"hang {absent[0].step}")


def _when(steps_done: int | None) -> str:
    return "" if steps_done is None else f" in step {steps_done + 1}"
