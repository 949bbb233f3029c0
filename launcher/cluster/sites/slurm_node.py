"""What srun runs on each node: `python -m launcher.cluster.sites.slurm_node RUN_DIR HOST PORT NODES`.

It leaves how the run ended in the store, for the process that called srun to report once as the job's status.
"""

import json
import logging
import os
import sys
from pathlib import Path

from launcher.cluster import warm_up
from launcher.cluster.launch import read_launch
from launcher.cluster.network import reach
from launcher.cluster.node import publishing_problems, quorum_of, run_agent, unshared_folder
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.rendezvous import Rendezvous
from launcher.cluster.signals import StopRequest, catch_stop_signals
from launcher.errors import RequestError, RunError, Stopped, refuse
from launcher.run.console import log_to_console
from launcher.run.folder import CONFIG

_log = logging.getLogger("launcher.cluster.sites.slurm_node")
_HEAD_SECONDS = 60.0


def _run(folder: Path, address: tuple[str, int], nodes: int, stop: StopRequest) -> None:
    from launcher.comm.device import device_type

    store = reach(address, _HEAD_SECONDS, _HEAD_SECONDS, StopRequest())
    try:
        with publishing_problems(store, "outcome"):
            refuse(unshared_folder(folder / CONFIG))
            launch = read_launch(folder, has_devices=True)
            refuse(launch.problems())
            cluster, order = launch.config.cluster, int(os.environ["SLURM_PROCID"])
            if cluster.gpus_per_node and cluster.device == "auto" and device_type(cluster) == "cpu":
                _log.warning("Slurm gave node %d GPUs, but torch sees none there, so it trains on CPUs", order)
            if run_agent(launch, Rendezvous(store, quorum_of(launch, nodes), stop, order), logs_restarts=False):
                store.compare_set("outcome", "", "{}")
    except RequestError:
        pass  # It has been published.
    except RunError as error:
        store.compare_set("outcome", "", json.dumps({"error": str(error)}))
    except Stopped as stopped:
        if stopped.saved or not store.check(["stopped"]):
            store.set("stopped", json.dumps(stopped.args))


if __name__ == "__main__":
    with catch_stop_signals() as _stop, log_to_console():
        warm_up()
        import_torch_quietly()
        _run(Path(sys.argv[1]), (sys.argv[2], int(sys.argv[3])), int(sys.argv[4]), _stop)
