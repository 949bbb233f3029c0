"""Runs in a Slurm allocation: this process holds the store, and srun starts an agent on each node.

The agents are `python -m launcher.cluster.sites.slurm_node`. None of them is special, so the run can lose any.
"""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from launcher.cluster.launch import Launch, Learnt
from launcher.cluster.lifecycle import open_run
from launcher.cluster.network import address_towards, serve
from launcher.cluster.rendezvous import stop_all
from launcher.cluster.signals import StopRequest
from launcher.cluster.sites.base import Site
from launcher.cluster.slurm.allocation import Allocation, current_allocation, current_step, start_on_nodes
from launcher.cluster.slurm.queue import node_addresses
from launcher.config import Config
from launcher.errors import Problem, RequestError, RunError, Stopped
from launcher.topology.nodes import fills_devices

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_log = logging.getLogger(__name__)
_EXIT_SECONDS = 15.0


class SlurmAllocation(Site):
    """`launch` inside `salloc` or a batch script of the user's. A run that needs only this node is left to it."""

    _allocation: Allocation

    def applies(self) -> bool:
        allocation = current_allocation()
        if allocation is None or current_step():
            return False
        self._allocation = allocation
        return self._nodes() > 1 or not allocation.on_a_node

    def has_devices(self) -> bool:
        return self._allocation.on_a_node

    def _nodes(self) -> int:
        """All of the allocation's, unless the user gave a number."""
        is_named = any(word.lstrip("+").startswith("cluster.nodes=") for word in self.argv)
        return self.asked.cluster.nodes if is_named or self.asked.cluster.nodes > 1 else self._allocation.nodes

    def learn(self) -> Learnt:
        learnt = {"cluster.nodes": self._nodes()}
        gpus = os.environ.get("SLURM_GPUS_PER_NODE", "").rpartition(":")[2]
        if gpus.isdigit() and not self.has_devices() and fills_devices(self.asked) and not self.asked.parallel.auto:
            learnt["cluster.gpus_per_node"] = int(gpus)
        return learnt

    def problems(self, config: Config) -> Iterator[Problem]:
        yield from super().problems(config)
        needed = config.cluster.min_nodes or config.cluster.nodes
        if needed > self._allocation.nodes:
            cause = f"the run needs {needed}, and this allocation has {self._allocation.nodes}"
            fix = "leave cluster.nodes out, or queue a new job from outside with cluster=slurm"
            yield Problem("cluster.nodes", cause, fix)

    def run(self, launch: Launch) -> None:
        _log.info("using Slurm allocation %s", self._allocation.job)
        with open_run(launch) as stop:
            run_on_allocation(launch, self._allocation, stop)


def run_on_allocation(launch: Launch, allocation: Allocation, stop: StopRequest) -> None:
    nodes = min(launch.config.cluster.nodes, allocation.nodes)
    if nodes < launch.config.cluster.nodes:
        _log.info("Slurm gave the job %d of %d nodes", nodes, launch.config.cluster.nodes)
    store = serve(address_towards(reversed(node_addresses(allocation.node_list))))
    # -P, so that a file in the working folder cannot stand in for one of ours.
    task = [sys.executable, "-P", "-m", "launcher.cluster.sites.slurm_node", str(launch.folder)]
    srun = start_on_nodes([*task, store.host, str(store.port), str(nodes)], nodes, launch.least_nodes < nodes)
    try:
        give_up = float("inf")
        while srun.poll() is None and time.monotonic() < give_up:
            if stop.number:
                stop_all(store, stop.number)
            if store.check(["outcome"]):  # srun would wait for a frozen node for ever.
                give_up = min(give_up, time.monotonic() + _EXIT_SECONDS)
            time.sleep(0.2)
    finally:
        srun.terminate()
        with suppress(subprocess.TimeoutExpired):
            srun.wait(_EXIT_SECONDS)
        srun.kill()
    _raise_outcome(store, stop, srun.returncode)


def _raise_outcome(store: TCPStore, stop: StopRequest, status: int) -> None:
    if store.check(["outcome"]):
        outcome = json.loads(store.get("outcome"))
        if "problems" in outcome:
            raise RequestError(*(Problem(*problem) for problem in outcome["problems"]))
        if "error" in outcome:
            raise RunError(outcome["error"])
    elif store.check(["stopped"]):
        raise Stopped(*json.loads(store.get("stopped")))
    elif stop.number or status in (128 + signal.SIGTERM, 128 + signal.SIGKILL):
        raise Stopped(stop.number or status - 128, saved=False)
    else:
        raise RunError(f"srun ended with status {status} before the run did: a node's agent crashed")
