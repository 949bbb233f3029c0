"""What srun runs on each node: `python -m launcher.jobs.task RUN_DIR HOST PORT NODES`.

It leaves how the run ended in the store, for the head to report once and to turn into the job's status.
"""

import json
import logging
import os
import sys
from pathlib import Path

from launcher.cluster import warm_up
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.signals import Stopped, StopRequest, catch_stop_signals
from launcher.config import thaw
from launcher.errors import RequestError, RunError, refuse
from launcher.jobs.console import log_to_console
from launcher.jobs.folder import CONFIG
from launcher.jobs.layout import layout_here, layout_problems

_log = logging.getLogger("launcher.jobs.task")
_HEAD_SECONDS = 60.0


def _run(folder: Path, address: tuple[str, int], nodes: int, stop: StopRequest) -> None:
    from launcher.cluster.network import reach
    from launcher.cluster.rendezvous import Rendezvous
    from launcher.comm.device import device_type
    from launcher.jobs.node import publishing_problems, quorum_of, run_agent, unshared_folder

    store = reach(address, _HEAD_SECONDS, _HEAD_SECONDS, StopRequest())
    try:
        with publishing_problems(store, "outcome"):
            refuse(unshared_folder(folder / CONFIG))
            config = thaw(folder / CONFIG)
            config.run.dir = str(folder)
            layout = layout_here(config)
            refuse(layout_problems(layout))
            order = int(os.environ["SLURM_PROCID"])
            if (
                config.cluster.gpus_per_node
                and config.cluster.device == "auto"
                and device_type(config.cluster) == "cpu"
            ):
                _log.warning("Slurm gave node %d GPUs, but torch sees none there, so it trains on CPUs", order)
            if run_agent(layout, Rendezvous(store, quorum_of(layout, nodes), stop, order), speaks=False):
                store.compare_set("outcome", "", "{}")
    except RequestError:
        pass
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
