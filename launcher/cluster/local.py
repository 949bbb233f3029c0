"""Run a function on ranks of this machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.cluster.agent import NodeTask, run_node
from launcher.cluster.forkserver import warm_up
from launcher.cluster.network import LOOPBACK, serve
from launcher.cluster.rendezvous import Quorum, Rendezvous
from launcher.cluster.signals import StopRequest
from launcher.config.limits import check_ranks_here

_WEEK = 7 * 24 * 3600.0


def run_ranks(
    entry: Callable[..., Any], *args: Any, ranks: int, timeout: float | None = None, log_dir: Path | None = None
) -> list[Any]:
    """Run `entry(placement, *args)` on `ranks` local ranks, and return their results by rank.

    Raises the error of the rank at fault as a `RunError`, or as the `RequestError` that it was. After `timeout`
    seconds it raises with the ranks' stacks. Their output goes to `log_dir/rank_N.log`, or else to ours.
    """
    check_ranks_here(ranks)
    warm_up()  # The forkserver imports torch while `serve` does the same here.
    task = NodeTask(entry, args, ranks, timeout or _WEEK, log_dir)
    return list(run_node(task, Rendezvous(serve(LOOPBACK), Quorum(), StopRequest())).values())
