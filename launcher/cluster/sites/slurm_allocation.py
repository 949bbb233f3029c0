"""Runs in a Slurm allocation: this process holds the store, and srun starts an agent on each node.

The agents are `python -m launcher.cluster.sites.slurm_node`. None of them is special, so the run can lose any.
"""

from __future__ import annotations

import json
import logging
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from launcher.cluster.launch import Launch, Learnt
from launcher.cluster.lifecycle import open_run
from launcher.cluster.network import LOOPBACK, address_towards, serve
from launcher.cluster.rendezvous import stop_all
from launcher.cluster.signals import StopRequest
from launcher.cluster.sites.base import NodeRequest, Site
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.allocation import Allocation, current_allocation, current_step, memory_on_node
from launcher.cluster.slurm.nodes import expand, node_address
from launcher.cluster.slurm.script import step_problems
from launcher.cluster.slurm.step import start_on_nodes
from launcher.config import Config
from launcher.errors import Problem, RequestError, RunError, Stopped
from launcher.topology.nodes import fills_devices, least_nodes

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_log = logging.getLogger(__name__)
_EXIT_SECONDS = 15.0
_SRUN_TRIES = 3


class _NoAgent(RunError):
    def __init__(self, status: int) -> None:
        fix = "Its own message is above; check cluster.srun and cluster.python"
        super().__init__(f"srun ended with status {status} before any node's agent started. {fix}")
        self.status = status


class SlurmAllocation(Site):
    """`launch` inside `salloc` or a batch script of the user's. A run that needs only this node is left to it."""

    reaches_other_nodes = True
    _allocation: Allocation

    def applies(self) -> bool:
        allocation = current_allocation()
        if allocation is None or current_step():
            return False
        self._allocation = allocation
        cluster = self.asked.cluster
        return self._nodes() > 1 or not allocation.on_a_node or bool(cluster.srun or cluster.python)

    def has_devices(self) -> bool:
        """A step in a container may have another torch than this process, which then says nothing of its GPUs."""
        cluster = self.asked.cluster
        return self._allocation.on_a_node and not cluster.srun and not cluster.python

    def is_a_node(self) -> bool:
        return self._allocation.on_a_node

    def node_request(self, config: Config) -> NodeRequest:
        return NodeRequest(gpus=self._allocation.gpus_per_node() or None, memory_bytes=memory_on_node())

    def _nodes(self) -> int:
        """All of the allocation's, unless the user gave a number."""
        is_named = any(word.lstrip("+").startswith("cluster.nodes=") for word in self.argv)
        return self.asked.cluster.nodes if is_named or self.asked.cluster.nodes > 1 else self._allocation.nodes

    def learn(self) -> Learnt:
        learnt = {"cluster.nodes": self._nodes()}
        is_open = fills_devices(self.asked) and not self.asked.cluster.gpus_per_node
        if is_open and not self.has_devices() and (gpus := self._allocation.gpus_per_node()):
            learnt["cluster.gpus_per_node"] = gpus
        return learnt

    def problems(self, config: Config) -> Iterator[Problem]:
        yield from super().problems(config)
        yield from step_problems(config.cluster)
        needed = least_nodes(config.cluster)
        if needed > self._allocation.nodes:
            cause = f"the run needs {needed}, and this allocation has {self._allocation.nodes}"
            fix = "leave cluster.nodes out, or queue a new job from outside with cluster=slurm"
            yield Problem("cluster.nodes", cause, fix)

    def shortages(self, launch: Launch) -> Iterator[Problem]:
        """The first node's agent looks for them."""
        return iter(())

    def run(self, launch: Launch) -> None:
        _log.info("using Slurm allocation %s", self._allocation.job.id)
        with open_run(launch) as stop:
            run_on_allocation(launch, self._allocation, stop, counted=self.has_devices())


def run_on_allocation(launch: Launch, allocation: Allocation, stop: StopRequest, counted: bool = False) -> None:
    """`counted` says that the launch's ranks a node come from this node's devices, so the agents must find as many."""
    nodes = min(launch.config.cluster.nodes, allocation.nodes)
    if nodes < launch.config.cluster.nodes:
        _log.info("Slurm gave the job %d of %d nodes", nodes, launch.config.cluster.nodes)
    is_alone = allocation.nodes == 1 and allocation.on_a_node
    # The first node may be this one, whose own name often means loopback.
    store = serve(LOOPBACK if is_alone else address_towards(map(node_address, reversed(expand(allocation.node_list)))))
    if counted:
        store.set("ranks_per_node", json.dumps([launch.ranks_per_node, "in the allocation's shell"]))
    for tries_left in reversed(range(_SRUN_TRIES)):
        try:
            srun = start_on_nodes(launch.config.cluster, agent_arguments(launch, store, nodes), nodes)
            return follow_agents(srun, store, lambda: stop.number)
        except FileNotFoundError:
            fix = "leave the container, and name it with cluster.srun; or start this command itself with srun"
            raise RequestError(Problem("cluster", "srun is not on the PATH", fix)) from None
        except _NoAgent as error:
            # srun gives up at once on a controller that does not answer. Asking for the state waits for it.
            if error.status != 1 or not tries_left or queue.state(allocation.job).name != "RUNNING":
                raise


def agent_arguments(launch: Launch, store: TCPStore, nodes: int) -> list[str]:
    # -P, so that a file in the working folder cannot stand in for one of ours.
    module = ["-P", "-m", "launcher.cluster.sites.slurm_node"]
    return [*module, str(launch.folder), store.host, str(store.port), str(nodes)]


def follow_agents(process: subprocess.Popen[bytes], store: TCPStore, stop_signal: Callable[[], int]) -> None:
    """Wait for srun, or for this node's agent, pass a stop signal on to all, and raise how the run ended."""
    try:
        give_up = float("inf")
        while process.poll() is None and time.monotonic() < give_up:
            if number := stop_signal():
                stop_all(store, number)
            if store.check(["outcome"]):  # srun would wait for a frozen node for ever.
                give_up = min(give_up, time.monotonic() + _EXIT_SECONDS)
                if "problems" in json.loads(store.get("outcome")):  # The others still wait for the node that refused.
                    stop_all(store, signal.SIGTERM)
            time.sleep(0.2)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        process.kill()
    status = process.wait()
    _raise_outcome(store, stop_signal(), 128 - status if status < 0 else status)


def _raise_outcome(store: TCPStore, stop_signal: int, status: int) -> None:
    if store.check(["outcome"]):
        outcome = json.loads(store.get("outcome"))
        if "problems" in outcome:
            raise RequestError(*(Problem(*problem) for problem in outcome["problems"]))
        if "error" in outcome:
            raise RunError(outcome["error"])
    elif store.check(["stopped"]):
        raise Stopped(*json.loads(store.get("stopped")))
    elif stop_signal or status in (128 + signal.SIGTERM, 128 + signal.SIGKILL):
        raise Stopped(stop_signal or status - 128, saved=False)
    elif not store.check(["agent"]):
        raise _NoAgent(status)
    else:
        raise RunError(f"srun ended with status {status} before the run did: a node's agent crashed")
