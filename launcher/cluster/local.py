"""Run a function on ranks of this machine."""

import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def run_ranks(
    entry: Callable[..., Any], *args: Any, ranks: int, timeout: float | None = None, log_dir: Path | None = None
) -> list[Any]:
    """Run `entry(placement, *args)` on `ranks` local ranks, and return their results by rank."""
    import cloudpickle
    from torch.distributed import TCPStore

    from launcher.cluster.failures import judge
    from launcher.cluster.processes import Processes
    from launcher.cluster.rank import Seat

    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    if log_dir:
        log_dir.mkdir(parents=True, exist_ok=True)
    shared = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    seats = [
        Seat(r, ranks, r, ranks, address, "ranks", timeout or 1e6, {**shared, "RANK": str(r), "LOCAL_RANK": str(r)})
        for r in range(ranks)
    ]
    processes = Processes()
    try:
        processes.start(seats, cloudpickle.dumps((entry, args)), log_dir)
        while processes.running and not processes.failures and not processes.overdue:
            processes.listen(0.1)
        settled = time.monotonic() + 2
        while processes.running and time.monotonic() < settled and not any(f.is_cause for f in processes.failures):
            processes.listen(0.1)
        if processes.running or processes.failures:
            stacks = [] if any(f.is_cause for f in processes.failures) else processes.stacks()
            raise judge(processes.failures + stacks, "rank {}".format).error
        return list(processes.results().values())
    finally:
        processes.close()
        del store
