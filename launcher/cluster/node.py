"""This process as a node's agent, and how the leader of several nodes tells the others what it found."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple
from importlib import import_module
from pathlib import Path
from typing import Any

from launcher.cluster.agent import NodeTask, run_node
from launcher.cluster.launch import Launch
from launcher.cluster.rendezvous import Quorum, Rendezvous
from launcher.cluster.signals import StopRequest
from launcher.config.changes import changed
from launcher.disks import wait_to_see
from launcher.errors import Problem, RequestError, refuse
from launcher.placement import Placement


def run_agent(launch: Launch, rendezvous: Rendezvous, logs_restarts: bool = True) -> bool:
    """Run this node's ranks. Returns False if the node was spare when the run ended."""
    config = launch.config
    task = NodeTask(
        entry=run_rank,
        args=(launch,),
        ranks=launch.ranks_per_node,
        startup_timeout=config.cluster.startup_timeout,
        log_dir=launch.folder / "logs",
        max_restarts=config.cluster.max_restarts,
        grace=config.cluster.grace,
        resumable=config.checkpoint.enabled,
        describe=lambda rank, world: launch.topology(world).describe(rank),
        logs_restarts=logs_restarts,
        rotate=config.cluster.rotate,
    )
    return bool(run_node(task, rendezvous))


def run_rank(placement: Placement, launch: Launch) -> bool:
    """The rank's program is found by name, since it needs transformers and an agent does not."""
    return import_module("launcher.start.rank").train_rank(placement, launch)


def quorum_of(launch: Launch, most: int) -> Quorum:
    cluster = launch.config.cluster
    return Quorum(launch.least_nodes, most, launch.usable, cluster.startup_timeout, cluster.node_timeout)


def terms_of(launch: Launch) -> dict[str, Any]:
    """What the leader publishes. Its folder is always among the keys, since each node composes a default of its own."""
    learnt = launch.learnt | {"run.dir": str(launch.folder)}
    return {"learnt": learnt, "model_plan": launch.model_plan, "settings": _settings(launch)}


def disagreements(launch: Launch, terms: dict[str, Any]) -> Iterator[Problem]:
    """A node may also ask outright for what the leader has learnt, as the frozen config does."""
    ours, theirs = _settings(launch), terms["settings"]
    settled = theirs | {key: repr(value) for key, value in launch.learnt.items()}
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) not in (theirs.get(key), settled.get(key)):
            cause = f"is {ours.get(key)} here and {settled.get(key)} on the first node"
            yield Problem(key, cause, "run the same command on every node, and give each run its own port")


def _settings(launch: Launch) -> dict[str, str]:
    """What all nodes must ask for alike. The folder and the commit are the leader's, whose address may vary by node."""
    keys = {"cluster.rendezvous": None, "cluster.ranks_per_node": launch.ranks_per_node, "model.revision": None}
    settings = {}
    for name, section in asdict(changed(launch.asked, keys)).items():
        if not isinstance(section, dict):
            settings[name] = repr(section)
        elif name != "run":
            settings |= {f"{name}.{key}": repr(value) for key, value in section.items()}
    return settings


@contextmanager
def publishing_problems(store: Any, key: str) -> Iterator[None]:
    """Publish a refusal under `key`, so that the nodes that wait for it end with the same problems."""
    try:
        yield
    except RequestError as error:
        store.set(key, json.dumps({"problems": [astuple(problem) for problem in error.problems]}))
        raise


def await_published(store: Any, key: str, stop: StopRequest) -> dict[str, Any]:
    """There is no limit, since the checks may be downloading a model, and a lost store raises."""
    while not store.check([key]):
        stop.raise_if_signalled()
        time.sleep(0.2)
    published: dict[str, Any] = json.loads(store.get(key))
    refuse(Problem(*problem) for problem in published.get("problems", ()))
    return published


def unshared_folder(token: Path) -> Iterator[Problem]:
    """A checkpoint whose parts lie on several nodes' own disks could never be read back."""
    if not wait_to_see(token):
        yield unseen_folder(f"the first node's {token.parent}", ", or use checkpoint.enabled=false")


def unseen_folder(what: str, other_fix: str = "") -> Problem:
    fix = f"choose a run.dir on a file system that all nodes share{other_fix}"
    return Problem("run.dir", f"this node does not see {what}", fix)
