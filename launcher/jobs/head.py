"""Runs in a Slurm allocation: this process holds the store, and srun starts an agent on each node.

The agents are `python -m launcher.jobs.task`. None of them is special, so the run can lose any.
"""

import json
import logging
import signal
import subprocess
import sys
import time
from contextlib import suppress

from torch.distributed import TCPStore

from launcher.cluster.network import address_towards, serve
from launcher.cluster.rendezvous import stop_all
from launcher.cluster.signals import Stopped, StopRequest
from launcher.cluster.slurm.allocation import Allocation, start_on_nodes
from launcher.cluster.slurm.queue import node_addresses
from launcher.errors import Problem, RequestError, RunError
from launcher.jobs.folder import folder_of
from launcher.jobs.layout import Layout

_log = logging.getLogger(__name__)
_EXIT_SECONDS = 15.0


def run_on_allocation(layout: Layout, allocation: Allocation, stop: StopRequest) -> None:
    nodes = min(layout.config.cluster.nodes, allocation.nodes)
    if nodes < layout.config.cluster.nodes:
        _log.info("Slurm gave the job %d of %d nodes", nodes, layout.config.cluster.nodes)
    store = serve(address_towards(reversed(node_addresses(allocation.node_list))))
    # -P, so that a file in the working folder cannot stand in for one of ours.
    task = [sys.executable, "-P", "-m", "launcher.jobs.task", str(folder_of(layout.config))]
    srun = start_on_nodes([*task, store.host, str(store.port), str(nodes)], nodes, layout.least_nodes < nodes)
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
