"""Runs in which this process is a node's agent: alone, or as one of several that meet at an address."""

import json
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from torch.distributed import DistError, TCPStore

from launcher.cluster.agent import Task, run_node
from launcher.cluster.network import LOOPBACK, Address, reach, serve, serve_if_ours
from launcher.cluster.rendezvous import Quorum, Rendezvous
from launcher.cluster.signals import Stopped, StopRequest, catch_stop_signals
from launcher.errors import Problem, RequestError, RunError, refuse
from launcher.jobs.attend import Request, attend
from launcher.jobs.checks import check
from launcher.jobs.folder import folder_of
from launcher.jobs.layout import Layout, layout_here
from launcher.placement import Placement

_log = logging.getLogger(__name__)
_LINGER_SECONDS = 5.0
_SHARED_FILE_SECONDS = 10.0


def run_alone(request: Request, layout: Layout) -> None:
    with attend(request, layout) as stop:
        run_agent(layout, Rendezvous(serve(LOOPBACK), quorum_of(layout, 1), stop))


def run_agent(layout: Layout, rendezvous: Rendezvous, speaks: bool = True) -> bool:
    """Run this node's ranks. Returns False if it was only ever spare at the end."""
    config = layout.config
    task = Task(
        _train,
        (layout,),
        layout.ranks_per_node,
        config.cluster.startup_timeout,
        folder_of(config) / "logs",
        config.cluster.max_restarts,
        config.cluster.grace,
        config.checkpoint.enabled,
        layout.describe,
        speaks,
    )
    return bool(run_node(task, rendezvous))


def _train(placement: Placement, layout: Layout) -> bool:
    from launcher.jobs.rank import train_rank  # An agent has no need of transformers.

    return train_rank(placement, layout)


def quorum_of(layout: Layout, most: int) -> Quorum:
    cluster = layout.config.cluster
    return Quorum(layout.least_nodes, most, layout.usable, cluster.startup_timeout, cluster.node_timeout)


def run_among(request: Request, address: Address, order: int | None = None) -> None:
    """Be one of the nodes that run the same command. The one at `address` checks it and picks the run folder."""
    if store := serve_if_ours(address):
        try:
            _lead(request, store, order or 0)
        finally:
            give_up = time.monotonic() + _LINGER_SECONDS
            while store.add("guests", 0) and time.monotonic() < give_up:  # They still read how the run ended.
                time.sleep(0.1)
    else:
        refuse(request.problems)
        _follow(request, address, 1 if order is None else order)


def _lead(request: Request, store: TCPStore, order: int) -> None:
    with publishing_problems(store, "terms"):
        layout = check(request.config, request.problems, layout_here)
    folder = folder_of(layout.config)
    with attend(request, layout) as stop:
        token = folder / f".shared-{uuid.uuid4().hex}"
        token.touch()
        try:
            store.set("terms", json.dumps({"token": str(token), "settings": _settings(layout)}))
            _log.info("waiting for the other nodes at %s:%d", store.host, store.port)
            run_agent(layout, Rendezvous(store, quorum_of(layout, layout.config.cluster.nodes), stop, order, True))
        finally:
            token.unlink(missing_ok=True)


def _follow(request: Request, address: Address, order: int) -> None:
    cluster = request.config.cluster
    layout = layout_here(request.config)
    _log.info("joining the node at %s:%d, which shows the progress", *address)
    with catch_stop_signals() as stop:
        store = reach(address, cluster.startup_timeout, cluster.node_timeout, stop)
        try:
            store.add("guests", 1)
            terms = await_published(store, "terms", stop)
            refuse(_disagreements(layout, terms))
            request.config.run.dir = str(Path(terms["token"]).parent)
            run_agent(layout, Rendezvous(store, quorum_of(layout, cluster.nodes), stop, order))
        except DistError as error:
            raise RunError(f"the node at {address[0]}:{address[1]} left before the run began") from error
        finally:
            with suppress(DistError):
                store.add("guests", -1)


@contextmanager
def publishing_problems(store: Any, key: str) -> Iterator[None]:
    """Let those who wait for `key` hear of a wrong request too."""
    try:
        yield
    except RequestError as error:
        store.set(key, json.dumps({"problems": [astuple(problem) for problem in error.problems]}))
        raise


def await_published(store: Any, key: str, stop: StopRequest) -> dict[str, Any]:
    """There is no limit, since the checks may be downloading a model, and a lost store raises."""
    while not store.check([key]):
        if stop.number:
            raise Stopped(stop.number, saved=False)
        time.sleep(0.2)
    published: dict[str, Any] = json.loads(store.get(key))
    refuse(Problem(*problem) for problem in published.get("problems", ()))
    return published


def _settings(layout: Layout) -> dict[str, str]:
    """What all nodes must agree on. The folder is the first node's, and each may know it by another address."""
    cluster = replace(layout.config.cluster, rendezvous=None, ranks_per_node=layout.ranks_per_node)
    tree = asdict(replace(layout.config, cluster=cluster))
    script = {"script": repr(tree.pop("script"))}
    return script | {
        f"{name}.{key}": repr(value) for name in tree if name != "run" for key, value in tree[name].items()
    }


def _disagreements(layout: Layout, terms: dict[str, Any]) -> Iterator[Problem]:
    ours, theirs = _settings(layout), terms["settings"]
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            cause = f"is {ours.get(key)} here and {theirs.get(key)} on the first node"
            yield Problem(key, cause, "run the same command on every node, and give each run its own port")
    if layout.config.checkpoint.enabled:
        yield from unshared_folder(Path(terms["token"]))


def unshared_folder(token: Path) -> Iterator[Problem]:
    """A checkpoint whose parts lie on several nodes' own disks could never be read back."""
    give_up = time.monotonic() + _SHARED_FILE_SECONDS
    while not token.exists():
        if time.monotonic() > give_up:
            fix = "choose a run.dir on a file system that all nodes share, or use checkpoint.enabled=false"
            yield Problem("run.dir", f"this node does not see the first node's {token.parent}", fix)
            return
        time.sleep(0.5)
