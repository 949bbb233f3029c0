"""Several nodes that run the same command, with no scheduler.

The leader holds the store and the run folder's lock. It is the node at the rendezvous address, and if a run
with a range of nodes loses that one, whichever gets the lock next.
"""

import json
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch.distributed import DistError, TCPStore

from launcher.cluster.agent import StoreLost
from launcher.cluster.network import Address, address_towards, answers, reach, serve, serve_if_ours
from launcher.cluster.rendezvous import Rendezvous
from launcher.cluster.signals import Stopped, StopRequest, catch_stop_signals
from launcher.errors import Problem, RequestError, RunError, refuse
from launcher.jobs.attend import Request, attend, watch
from launcher.jobs.checks import check
from launcher.jobs.folder import folder_of, hold, is_held, read_status, write_whole
from launcher.jobs.layout import Layout, layout_here
from launcher.jobs.node import await_published, publishing_problems, quorum_of, run_agent, unshared_folder

_log = logging.getLogger(__name__)
_LEADER = ".leader"
_LINGER_SECONDS = 5.0


def run_among(request: Request, address: Address, order: int | None = None) -> None:
    """Be one of the nodes. The first leader checks the request and picks the run folder."""
    successor = _living_leader(folder_of(request.config))
    if not successor and (store := serve_if_ours(address)):
        with _lingering(store):
            with publishing_problems(store, "terms"):
                layout = check(request.config, request.problems, layout_here)
            with attend(request, layout) as stop:
                _lead(layout, store, stop, order or 0)
    else:
        refuse(request.problems)
        layout = layout_here(request.config)
        with catch_stop_signals() as stop:
            _Follower(layout, stop, 1 if order is None else order).run(successor or address)


def _lead(layout: Layout, store: TCPStore, stop: StopRequest, order: int) -> None:
    folder = folder_of(layout.config)
    token = folder / f".shared-{uuid.uuid4().hex}"
    token.touch()
    write_whole(folder / _LEADER, json.dumps([store.host, store.port]))
    try:
        settled = {"revision": layout.config.model.revision, "sharding": layout.config.parallel.sharding}
        terms = {"token": str(token), "settings": _settings(layout), **settled}
        store.set("terms", json.dumps(terms))
        _log.info("the other nodes can join at %s:%d", store.host, store.port)
        run_agent(layout, Rendezvous(store, quorum_of(layout, layout.config.cluster.nodes), stop, order, hosts=True))
    finally:
        for path in (folder / _LEADER, *folder.glob(".shared-*")):
            path.unlink(missing_ok=True)


@contextmanager
def _lingering(store: TCPStore) -> Iterator[None]:
    """Keep the store up while the others read how the run ended."""
    try:
        yield
    finally:
        give_up = time.monotonic() + _LINGER_SECONDS
        while store.add("guests", 0) and time.monotonic() < give_up:
            time.sleep(0.1)


class _Follower:
    def __init__(self, layout: Layout, stop: StopRequest, order: int) -> None:
        self._layout, self._stop, self._order = layout, stop, order
        self._cluster = layout.config.cluster
        self._own_ip: str | None = None
        """Set if this node may take the lead."""

    def run(self, address: Address | None) -> None:
        while address:
            try:
                return self._follow(address)
            except StoreLost:
                if self._own_ip is None:
                    raise
                _log.info("lost the leading node at %s:%d", *address)
                address = self._lead_or_find_leader(self._own_ip)

    def _follow(self, address: Address) -> None:
        cluster, config = self._cluster, self._layout.config
        _log.info("joining the node at %s:%d, which shows the progress", *address)
        store = reach(address, cluster.startup_timeout, cluster.node_timeout, self._stop)
        lost = False
        try:
            store.add("guests", 1)
            terms = await_published(store, "terms", self._stop)
            config.model.revision = terms["revision"]  # Only the leader asks the hub.
            if config.parallel.sharding == "auto" and config.parallel.ep > 1:  # The leader's plan settles that.
                config.parallel.sharding = terms["sharding"]
            refuse(_disagreements(self._layout, terms))
            config.run.dir = str(Path(terms["token"]).parent)
            # Where this node cannot see the leader's lock, the lock could not keep two nodes from leading.
            if self._layout.least_nodes < cluster.nodes and config.checkpoint.enabled and is_held(folder_of(config)):
                self._own_ip = address_towards([address[0]])
            run_agent(self._layout, Rendezvous(store, quorum_of(self._layout, cluster.nodes), self._stop, self._order))
        except (DistError, StoreLost) as error:
            lost = True
            raise StoreLost(address) from error
        finally:
            if not lost:
                with suppress(DistError):
                    store.add("guests", -1)

    def _lead_or_find_leader(self, own_ip: str) -> Address | None:
        """None once the run is over. While the lock is held and nobody answers, it is this node that is cut off."""
        folder = folder_of(self._layout.config)
        give_up = time.monotonic() + self._cluster.startup_timeout
        while time.monotonic() < give_up:
            if self._stop.number:
                raise Stopped(self._stop.number, saved=False)
            if leader := _living_leader(folder):
                return leader
            with ExitStack() as stack:
                try:
                    stack.enter_context(hold(folder))
                except RequestError:
                    time.sleep(1)
                    continue
                status = read_status(folder)
                if status.state == "running":
                    store = serve(own_ip)
                    with _lingering(store), watch(self._layout):
                        _lead(self._layout, store, self._stop, 0)
                elif status.state != "done":
                    raise RunError(f"the run has {status.state} while this node was cut off")
                return None
        raise RunError("this node has been cut off from the others for cluster.startup_timeout")


def _living_leader(folder: Path) -> Address | None:
    try:
        host, port = json.loads((folder / _LEADER).read_text())
    except (OSError, ValueError):
        return None
    return (host, port) if answers((host, port)) and is_held(folder) else None


def _settings(layout: Layout) -> dict[str, str]:
    """What all nodes must agree on. The folder is the leader's, and each may know it by another address."""
    cluster = replace(layout.config.cluster, rendezvous=None, ranks_per_node=layout.ranks_per_node)
    settings = {}
    for name, section in asdict(replace(layout.config, cluster=cluster)).items():
        if not isinstance(section, dict):
            settings[name] = repr(section)
        elif name != "run":
            settings |= {f"{name}.{key}": repr(value) for key, value in section.items()}
    return settings


def _disagreements(layout: Layout, terms: dict[str, Any]) -> Iterator[Problem]:
    ours, theirs = _settings(layout), terms["settings"]
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            cause = f"is {ours.get(key)} here and {theirs.get(key)} on the first node"
            yield Problem(key, cause, "run the same command on every node, and give each run its own port")
    if layout.config.checkpoint.enabled:
        yield from unshared_folder(Path(terms["token"]))
