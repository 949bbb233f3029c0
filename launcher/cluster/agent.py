"""torch's elastic agent with our ranks. The only user of its protected names.

`LocalElasticAgent` will not do: it kills the other ranks before their stacks can be read, truncates logs at
each restart, and turns a stop signal into an exception before the ranks can save.
"""

import logging
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event

from launcher.cluster.allocator import allocator_variables
from launcher.cluster.failures import judge
from launcher.cluster.network import address_towards, interface_of
from launcher.cluster.processes import Processes
from launcher.cluster.rank import Seat
from launcher.cluster.rendezvous import History, Rendezvous, Report, RoundOver
from launcher.cluster.signals import Stopped
from launcher.errors import RunError

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_SETTLE_SECONDS = 3.0  # For the rank at fault to speak up, after its peers have complained.


@dataclass(frozen=True)
class Task:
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
    speaks: bool = True
    """Whether this node tells of restarts even if it is not the first."""


class StoreLost(RunError):
    def __str__(self) -> str:
        return "lost the leading node at {}:{}".format(*self.args[0])


def run_node(task: Task, rendezvous: Rendezvous) -> dict[int, Any]:
    """Run this node's ranks to their end, through restarts, and return their results by rank."""
    if task.log_dir:
        task.log_dir.mkdir(parents=True, exist_ok=True)
    try:
        return _Agent(task, rendezvous).run().return_values
    except RoundOver:
        return {}
    except DistError as error:
        raise StoreLost((rendezvous.store.host, rendezvous.store.port)) from error
    finally:
        rendezvous.shutdown()


class _Agent(SimpleElasticAgent):
    def __init__(self, task: Task, rendezvous: Rendezvous) -> None:
        spec = WorkerSpec("rank", task.ranks, rendezvous, None, "entry", (), task.max_restarts, monitor_interval=1e-3)
        super().__init__(spec)
        self._task = task
        self._rounds = rendezvous
        self._processes = Processes()
        self._world = 0

    def _assign_worker_ranks(self, store: Any, group_rank: int, group_world_size: int, spec: Any) -> list[Worker]:
        count = self._task.ranks
        self._world = group_world_size * count
        return [Worker(local, group_rank * count + local, world_size=self._world) for local in range(count)]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        task, rendezvous = self._task, self._rounds
        if rendezvous.quorum.least < rendezvous.quorum.most:
            self._say(f"running on {len(rendezvous.members)} of {rendezvous.quorum.most} nodes")
        address, prefix = (rendezvous.store.host, rendezvous.store.port), f"ranks/{rendezvous.round}"
        shared = self._environment()
        seats = []
        for worker in worker_group.workers:
            rank, local = worker.global_rank, worker.local_rank
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(local)}
            seats.append(Seat(rank, self._world, local, task.ranks, address, prefix, task.startup_timeout, environment))
        self._processes.close()
        self._processes = Processes()
        self._processes.start(seats, cloudpickle.dumps((task.entry, task.args)), task.log_dir)
        return dict(enumerate(self._processes.pids))

    def _environment(self) -> dict[str, str]:
        members = self._rounds.members
        others = [node["ip"] for index, node in enumerate(members) if index != self._rounds.index]
        # Left alone, gloo goes by the host name, which often means loopback or an interface that peers cannot reach.
        interface = interface_of(address_towards([*others, self._rounds.store.host] if others else []))
        return {
            "GLOO_SOCKET_IFNAME": interface,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **os.environ,
            **allocator_variables(),
            "WORLD_SIZE": str(self._world),
            "LOCAL_WORLD_SIZE": str(self._task.ranks),
        }

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        reports = self._rounds.exchange(self._watch())
        if not any(report.failures or report.stopped for report in reports):
            self._rounds.set_closed()
            return RunResult(WorkerState.SUCCEEDED, self._processes.results())
        before = self._rounds.history
        staying = sum(not report.lost and not report.leaving for report in reports) + self._rounds.spares()
        try:
            history = self._go_on(reports, staying)
        except BaseException:
            self._rounds.set_closed()
            raise
        self._rounds.hand_over(replace(history, expected=staying))
        if number := self._rounds.stop_signal():
            raise Stopped(number, saved=not any(report.cut_short for report in reports))
        if history.restarts > before.restarts:
            self._remaining_restarts = self._task.max_restarts - before.restarts
            return RunResult(WorkerState.FAILED)
        self._rounds.regroup = True
        return RunResult(WorkerState.HEALTHY)

    def _watch(self) -> Report:
        """Follow this node's ranks until the round is over for them."""
        processes, rendezvous, task = self._processes, self._rounds, self._task
        report = Report()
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
        report.leaving = rendezvous.stop_signal()
        return report

    def _end_failed_round(self, report: Report) -> None:
        processes, rendezvous = self._processes, self._rounds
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

    def _go_on(self, reports: list[Report], staying: int) -> History:
        """The history for another round, or raise why there is none."""
        rendezvous, task, history = self._rounds, self._task, self._rounds.history
        elastic = rendezvous.quorum.least < rendezvous.quorum.most
        failures = [failure for report in reports for failure in report.failures]
        signals = [report.leaving for report in reports if report.leaving]
        if signals:  # Ranks that are cut off by a node that leaves are no failure of the run.
            failures = [failure for failure in failures if failure.is_cause]
        verdict = judge(failures, lambda rank: task.describe(rank, self._world)) if failures else None
        carry_on = elastic and staying >= rendezvous.quorum.least and not rendezvous.stopping_all()
        if not verdict:
            if (carry_on and signals) or (not signals and any(report.growing for report in reports)):
                self._say("a node left; going on without it" if signals else "a node joined; starting again with it")
                return history
            raise Stopped(next(iter(signals), signal.SIGTERM), not any(report.cut_short for report in reports))
        if not verdict.retry or (signals and not carry_on):
            raise verdict.error
        if elastic and any(report.lost for report in reports):
            self._say(f"{verdict.headline}; going on once there are {rendezvous.quorum.least} or more")
            return history
        if verdict.signature and verdict.signature == history.last_error:
            raise RunError(f"{verdict.error}\nNot restarted again: it failed the same way at the same step before.")
        if history.restarts >= task.max_restarts:
            spent = f"\nNot restarted again: cluster.max_restarts is {task.max_restarts}." * bool(history.restarts)
            raise RunError(f"{verdict.error}{spent}")
        self._say(f"{verdict.headline}; restarting ({history.restarts + 1} of {task.max_restarts})")
        return History(history.restarts + 1, verdict.signature)

    def _say(self, message: str) -> None:
        if self._task.speaks or self._rounds.index == 0:
            _log.info("%s", message)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._processes.close()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        self._processes.close()

    def _exit_barrier(self) -> None:
        """The exchange of reports was one already."""

    def _construct_event(self, state: str, source: Any, *args: Any, **kwargs: Any) -> Event:
        """torch's looks up the host's name for every event, which can take seconds."""
        return Event(state, source)
