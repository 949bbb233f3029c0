"""Ports for the servers that tests start."""

import os
import socket
from contextlib import suppress
from itertools import cycle

# A port is bound some time after it was found free. Linux hands out none below 32768 meanwhile, and each xdist
# worker has a thousand of its own.
_FIRST = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9").removeprefix("gw")) % 10)
_PORTS = cycle(range(_FIRST, _FIRST + 1000))


def free_ports(count):
    found = []
    while len(found) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as server:
            found.append(server.getsockname()[1])
    return found
