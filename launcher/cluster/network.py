"""Addresses, and the store through which nodes and ranks meet.

torch is imported late here, so that a launch can start the forkserver first and both import it at once.
"""

from __future__ import annotations

import errno
import ipaddress
import math
import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from launcher.cluster.open_files import allow_open_files
from launcher.cluster.signals import StopRequest
from launcher.errors import Problem, RequestError, RunError

if TYPE_CHECKING:
    from torch.distributed import TCPStore

Address = tuple[str, int]
LOOPBACK = "127.0.0.1"


class StoreLost(RunError):
    """The node that serves the store no longer answers."""


@contextmanager
def store_errors(store: TCPStore) -> Iterator[None]:
    """Turn a failed call of the store into `StoreLost`."""
    from torch.distributed import DistError

    try:
        yield
    except DistError as error:
        raise StoreLost(f"lost the leading node at {store.host}:{store.port}") from error


def serve(host: str, port: int = 0) -> TCPStore:
    """A store that listens on `host` alone. Given no socket, torch would listen on every interface."""
    from torch.distributed import TCPStore

    allow_open_files()
    family, bound = _resolve(host)
    if is_loopback(bound) and host not in ("localhost", bound):
        bound = ""  # Debian maps a machine's own name to loopback, where other nodes cannot reach it.
    listener = socket.create_server((bound, port), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def serve_if_ours(address: Address) -> TCPStore | None:
    """The store at `address`, if that is on this machine and no other process serves it yet."""
    try:
        return serve(*address)
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            return None
        cause = f"cannot listen on {address[0]}:{address[1]}: {error.strerror}"
        raise RequestError(Problem("cluster.rendezvous", cause, "choose a port above 1023")) from None


def reach(address: Address, wait: float, timeout: float, stop: StopRequest) -> TCPStore:
    """A client whose calls may take `timeout` seconds, once the store is up, which may take `wait`."""
    from torch.distributed import TCPStore

    give_up = time.monotonic() + wait
    while not answers(address):  # torch retries too, but cannot be interrupted.
        stop.raise_if_signalled()
        if time.monotonic() > give_up:
            raise RunError(f"nothing answered at {address[0]}:{address[1]} for {wait:g} s")
        time.sleep(0.5)
    store = TCPStore(*address, timeout=timedelta(seconds=timeout))
    _limit_replies(address[1], timeout)
    return store


def answers(address: Address) -> bool:
    with suppress(OSError), socket.create_connection(address, timeout=2):
        return True
    return False


def _limit_replies(port: int, seconds: float) -> None:
    """torch's timeout covers only waiting for a key. Any other call to a host that fell silent would never return."""
    limit = struct.pack("ll", math.ceil(seconds), 0)
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port == port:
            with suppress(OSError), socket.fromfd(connection.fd, connection.family, connection.type) as link:
                link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)


def host_name() -> str:
    """This node's name, as a scheduler's list of nodes to avoid would take it."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def address_towards(hosts: Iterable[str]) -> str:
    """This machine's address on the way to the first of `hosts` that is not loopback. No packet is sent."""
    for family, ip in map(_resolve, hosts):
        if not is_loopback(ip):
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((ip, 9))
                return str(probe.getsockname()[0])
    return LOOPBACK


def interface_of(ip: str) -> str:
    return next(name for name, found in psutil.net_if_addrs().items() if any(a.address == ip for a in found))


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        cause = f"cannot find the address of {host!r}: {error}"
        raise RequestError(Problem("cluster.rendezvous", cause, "give the first node's IP address")) from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])
