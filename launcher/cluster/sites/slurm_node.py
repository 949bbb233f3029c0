"""What srun runs on each node: `python -m launcher.cluster.sites.slurm_node RUN_DIR HOST PORT NODES`.

It runs no Slurm command, so it may be in a container. It leaves how the run ended in the store, for the head to report
once as the job's status.
"""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cluster import warm_up
from launcher.cluster.launch import Launch, read_launch
from launcher.cluster.network import Address, StoreLost, host_name, reach, store_errors
from launcher.cluster.node import publishing_problems, quorum_of, run_agent, unshared_folder
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.rendezvous import Rendezvous
from launcher.cluster.signals import StopRequest, catch_stop_signals
from launcher.cluster.slurm.shortages import node_shortages
from launcher.errors import Problem, RequestError, RunError, Stopped, refuse
from launcher.run.console import log_to_console
from launcher.run.folder import CONFIG

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_log = logging.getLogger("launcher.cluster.sites.slurm_node")  # Under `python -m`, `__name__` is `__main__`.
_HEAD_SECONDS = 60.0


def run_node_agent(folder: Path, address: Address, nodes: int, stop: StopRequest, wait: float = _HEAD_SECONDS) -> None:
    """`wait` is how long the head may take to come up."""
    warm_up()
    import_torch_quietly()
    store = reach(address, wait, _HEAD_SECONDS, StopRequest())
    with suppress(StoreLost), store_errors(store):  # A head that has gone has said why.
        store.set("agent", "1")
        try:
            with publishing_problems(store, "outcome"):
                _run(folder, store, nodes, stop)
        except RequestError:
            pass  # It has been published.
        except RunError as error:
            store.compare_set("outcome", "", json.dumps({"error": str(error)}))
        except Stopped as stopped:
            if stopped.saved or not store.check(["stopped"]):
                store.set("stopped", json.dumps(stopped.args))


def _run(folder: Path, store: TCPStore, nodes: int, stop: StopRequest) -> None:
    from launcher.comm.device import device_type

    refuse(unshared_folder(folder / CONFIG))
    launch = read_launch(folder, has_devices=True)
    refuse([*launch.problems(), *_unequal_nodes(launch, store)])
    cluster, task = launch.config.cluster, int(os.environ["SLURM_PROCID"])
    if task == 0:  # Every node has the same CPUs and memory, so one looks for all.
        refuse(node_shortages(launch))
    if cluster.gpus_per_node and cluster.device == "auto" and device_type(cluster) == "cpu":
        _log.warning("Slurm gave node %d GPUs, but torch sees none there, so it trains on CPUs", task)
    rendezvous = Rendezvous(store, quorum_of(launch, nodes), stop, (task + cluster.rotate) % nodes)
    if run_agent(launch, rendezvous, logs_restarts=False):
        store.compare_set("outcome", "", "{}")


def _unequal_nodes(launch: Launch, store: TCPStore) -> Iterator[Problem]:
    """Each node counts its own GPUs. The first count is the head's, if it has checked the run for a certain number."""
    ours, here = launch.ranks_per_node, f"on {host_name()}"
    ranks, where = json.loads(store.compare_set("ranks_per_node", "", json.dumps([ours, here])))
    if ranks != ours:
        cause = f"the GPUs that the step sees make {ours} rank(s) {here}, and there are {ranks} {where}"
        fix = f"ask Slurm for the same --gpus-per-node everywhere, or use cluster.ranks_per_node={min(ranks, ours)}"
        yield Problem("cluster.ranks_per_node", cause, fix)


if __name__ == "__main__":
    with catch_stop_signals() as _stop, log_to_console():
        run_node_agent(Path(sys.argv[1]), (sys.argv[2], int(sys.argv[3])), int(sys.argv[4]), _stop)
