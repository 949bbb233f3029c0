"""A node's agent: it starts the node's ranks, watches them, and starts them again after a failure.

torch's `LocalElasticAgent` will not do: it kills the other ranks before their stacks can be read, truncates logs at
each restart, and turns a stop signal into an exception before the ranks can save.
"""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from launcher.cluster.allocator import allocator_variables
from launcher.cluster.failures import diagnose
from launcher.cluster.network import address_towards, interface_of, store_errors
from launcher.cluster.processes import Processes
from launcher.cluster.rank import RankSpec
from launcher.cluster.rendezvous import History, Rendezvous, RoundOver, RoundReport
from launcher.errors import RunError, Stopped

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
# Ranks that lose a peer often fail first. This is how long the rank at fault then has to report its own error.
_SETTLE_SECONDS = 3.0


@dataclass(frozen=True)
class NodeTask:
    """What a node's ranks run, and how they are looked after."""

    entry: Callable[..., Any]
    args: tuple[Any, ...]
    ranks: int
    startup_timeout: float
    log_dir: Path | None = None
    max_restarts: int = 0
    grace: float = 0.0
    resumable: bool = False
    """Whether ranks that are stopped save their work."""
    describe: Callable[[int, int], str] = lambda rank, world: f"rank {rank}"
    logs_restarts: bool = True
    """Whether this node logs restarts even if it is not the first."""
    rotate: int = 0
    """How many devices along each rank is moved."""


def run_node(task: NodeTask, rendezvous: Rendezvous) -> dict[int, Any]:
    """Run this node's ranks to their end, through restarts, and return their results by rank."""
    if task.log_dir:
        task.log_dir.mkdir(parents=True, exist_ok=True)
    try:
        with closing(rendezvous), store_errors(rendezvous.store):
            while True:
                rendezvous.join_round()
                with closing(Processes()) as processes:
                    if _Round(task, rendezvous, processes).run():
                        return processes.results()
    except RoundOver:
        return {}


class _Round:
    """One start of this node's ranks."""

    def __init__(self, task: NodeTask, rendezvous: Rendezvous, processes: Processes) -> None:
        self._task = task
        self._rendezvous = rendezvous
        self._processes = processes
        self._world = len(rendezvous.members) * task.ranks

    def run(self) -> bool:
        """True if the ranks of every node finished, and False if another round follows."""
        rendezvous = self._rendezvous
        self._start_ranks()
        reports = rendezvous.exchange(self._watch())
        if not any(report.failures or report.stopped for report in reports):
            rendezvous.end_run()
            return True
        staying = sum(not report.lost and not report.leaving for report in reports) + rendezvous.spares()
        try:
            history = self._next_history(reports, staying)
        except BaseException:
            rendezvous.end_run()
            raise
        rendezvous.hand_over(replace(history, expected=staying))
        if number := rendezvous.stop_signal():
            raise Stopped(number, saved=not any(report.cut_short for report in reports))
        return False

    def _start_ranks(self) -> None:
        task, rendezvous = self._task, self._rendezvous
        if rendezvous.quorum.least < rendezvous.quorum.most:
            self._say(f"running on {len(rendezvous.members)} of {rendezvous.quorum.most} nodes")
        address, prefix = (rendezvous.store.host, rendezvous.store.port), f"ranks/{rendezvous.round}"
        shared = self._environment()
        specs = []
        for local in range(task.ranks):
            rank = rendezvous.index * task.ranks + local
            seat = (local + task.rotate) % task.ranks
            env = {**shared, "RANK": str(rank), "LOCAL_RANK": str(seat)}
            specs.append(RankSpec(rank, self._world, seat, task.ranks, address, prefix, task.startup_timeout, env))
        self._processes.start(specs, cloudpickle.dumps((task.entry, task.args)), task.log_dir)

    def _environment(self) -> dict[str, str]:
        members = self._rendezvous.members
        others = [node["ip"] for index, node in enumerate(members) if index != self._rendezvous.index]
        # By default gloo goes by the host name, which often means loopback or an interface that peers cannot reach.
        interface = interface_of(address_towards([*others, self._rendezvous.store.host] if others else []))
        return {
            "GLOO_SOCKET_IFNAME": interface,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **os.environ,
            **allocator_variables(),
            "WORLD_SIZE": str(self._world),
            "LOCAL_WORLD_SIZE": str(self._task.ranks),
        }

    def _watch(self) -> RoundReport:
        """Follow this node's ranks until the round is over for them."""
        processes, rendezvous, task = self._processes, self._rendezvous, self._task
        report = RoundReport()
        kill_at = float("inf")
        while processes.running and not processes.failures and not processes.overdue and not rendezvous.alarm()[0]:
            if not report.leaving and (number := rendezvous.stop_signal()):
                report.leaving = number
                saves = task.resumable and not processes.starting
                kill_at = time.monotonic() + (task.grace if saves else 0)
                if saves:
                    self._say(f"{signal.Signals(number).name}: saving this step, within {task.grace:g} s")
                    processes.ask_to_stop()
            if time.monotonic() >= kill_at:
                rendezvous.raise_alarm(cause_known=True)
                break
            if task.resumable and not report.growing and rendezvous.could_grow():
                report.growing = True
                processes.ask_to_stop()
            rendezvous.watch_neighbour()
            processes.listen(_POLL_SECONDS)
        if processes.running or processes.failures:
            self._end_failed_round(report)
        report.stopped |= processes.stopped_early
        report.leaving, report.signalled = rendezvous.stop_signal(), processes.signalled
        return report

    def _end_failed_round(self, report: RoundReport) -> None:
        processes, rendezvous = self._processes, self._rendezvous
        settled = time.monotonic() + (0 if processes.overdue else _SETTLE_SECONDS)
        while True:
            rendezvous.raise_alarm(cause_known=any(failure.is_cause for failure in processes.failures))
            cause_known = rendezvous.alarm()[1]
            if cause_known or not processes.running or time.monotonic() > settled:
                break
            processes.listen(_POLL_SECONDS)
        report.failures = processes.failures + ([] if cause_known else processes.stacks())
        report.stopped = not report.failures
        report.cut_short = True
        processes.kill()

    def _next_history(self, reports: list[RoundReport], staying: int) -> History:
        """The history for another round, or raise why there is none."""
        rendezvous, task, history = self._rendezvous, self._task, self._rendezvous.history
        elastic = rendezvous.quorum.least < rendezvous.quorum.most
        failures = [failure for report in reports for failure in report.failures]
        signals = [report.leaving for report in reports if report.leaving]
        if signals:  # Ranks that are cut off by a node that leaves are no failure of the run.
            failures = [failure for failure in failures if failure.is_cause]
        diagnosis = diagnose(failures, lambda rank: task.describe(rank, self._world)) if failures else None
        carry_on = elastic and staying >= rendezvous.quorum.least and not rendezvous.stopping_all()
        if not diagnosis:
            if (carry_on and signals) or (not signals and any(report.growing for report in reports)):
                self._say("a node left; going on without it" if signals else "a node joined; starting again with it")
                return history
            signals += [report.signalled for report in reports if report.signalled]
            raise Stopped(next(iter(signals), signal.SIGTERM), not any(report.cut_short for report in reports))
        if not diagnosis.retry or (signals and not carry_on):
            raise diagnosis.error
        if elastic and any(report.lost for report in reports):
            self._say(f"{diagnosis.headline}; going on once there are {rendezvous.quorum.least} or more")
            return history
        if diagnosis.signature and diagnosis.signature == history.last_error:
            raise RunError(f"{diagnosis.error}\nNot restarted again: it failed the same way at the same step before.")
        if history.restarts >= task.max_restarts:
            spent = f"\nNot restarted again: cluster.max_restarts is {task.max_restarts}." if history.restarts else ""
            raise RunError(f"{diagnosis.error}{spent}")
        self._say(f"{diagnosis.headline}; restarting ({history.restarts + 1} of {task.max_restarts})")
        return History(history.restarts + 1, diagnosis.signature)

    def _say(self, message: str) -> None:
        if self._task.logs_restarts or self._rendezvous.index == 0:
            _log.info("%s", message)
