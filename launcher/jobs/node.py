"""This process as a node's agent, and what the ways of running on several nodes share."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

from launcher.cluster.agent import Task, run_node
from launcher.cluster.network import LOOPBACK, serve
from launcher.cluster.rendezvous import Quorum, Rendezvous
from launcher.cluster.signals import Stopped, StopRequest
from launcher.errors import Problem, RequestError, refuse
from launcher.jobs.attend import Request, attend
from launcher.jobs.folder import folder_of
from launcher.jobs.layout import Layout
from launcher.placement import Placement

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


def unshared_folder(token: Path) -> Iterator[Problem]:
    """A checkpoint whose parts lie on several nodes' own disks could never be read back."""
    give_up = time.monotonic() + _SHARED_FILE_SECONDS
    while not token.exists():
        if time.monotonic() > give_up:
            fix = "choose a run.dir on a file system that all nodes share, or use checkpoint.enabled=false"
            yield Problem("run.dir", f"this node does not see the first node's {token.parent}", fix)
            return
        time.sleep(0.5)
