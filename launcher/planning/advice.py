"""What would make a run fit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from launcher.config.changes import as_overrides, changed
from launcher.errors import RequestError
from launcher.planning.plan import Nodes, Plan, make_plan, ranks_on_a_node
from launcher.plugin import all_plugins
from launcher.topology.axes import FILL_AXIS

_SHOWN = 3
_ROUNDS = 24
_WORTHWHILE = 0.97
_LAST_RESORT = {"parallel.offload": True}
Change = dict[str, Any]


@dataclass(frozen=True)
class Remedy:
    overrides: list[str]
    plan: Plan


def remedies(plan: Plan) -> list[Remedy]:
    """Takes the change that saves most until one more is enough. More nodes come only when nothing else helps."""
    taken: Change = {}
    for _ in range(_ROUNDS):
        taken |= plan.fallback  # What an `auto` has become is part of every layout that is tried from here.
        tried: list[tuple[Change, Plan]] = []
        for changes in (_savings(plan), _growth(plan)):
            if not any(new.fits or _helps(change, new, plan) for change, new in tried):
                tried += [(change, new) for change in changes if (new := _attempt(plan, change))]
        if fitting := sorted((pair for pair in tried if pair[1].fits), key=lambda pair: pair[1].seconds.total):
            return [Remedy(as_overrides(taken | change), new) for change, new in fitting[:_SHOWN]]
        useful = [(change, new) for change, new in tried if _helps(change, new, plan)]
        if not useful:
            break
        change, plan = min(useful, key=lambda pair: pair[1].peak_bytes)
        taken |= change
    return []


@contextmanager
def quietly() -> Iterator[None]:
    """Checks warn of layouts that are only being tried."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _helps(change: Change, new: Plan, old: Plan) -> bool:
    smaller = new.peak_bytes * old.capacity_bytes < _WORTHWHILE * old.peak_bytes * new.capacity_bytes
    return smaller and change != _LAST_RESORT


def _savings(plan: Plan) -> Iterator[Change]:
    """Changes that keep the ranks."""
    case, train = plan.case, plan.case.config.train
    if not train.recompute:
        yield {"train.recompute": "selective"}
    if train.recompute is not True:
        yield {"train.recompute": True}
    if train.micro_batch > 1:
        yield {"train.micro_batch": 1}
    for plugin in all_plugins(case.config, case.degrees):
        yield from plugin.remedies()
    if case.on_gpu and not case.config.parallel.offload:
        yield _LAST_RESORT


def _growth(plan: Plan) -> Iterator[Change]:
    """Twice the nodes, given to one axis."""
    degrees, per_node = plan.case.degrees, plan.case.ranks_per_node
    if not plan.case.on_gpu and degrees.world == per_node:
        return  # More ranks on this machine would only share the same memory.
    cluster = plan.case.config.cluster
    if plan.case.on_gpu and not cluster.gpus_per_node and cluster.ranks_per_node == "auto":
        per_node = ranks_on_a_node(2 * degrees.world, plan.case.hardware)
    more = {f"parallel.{FILL_AXIS}": degrees.size(FILL_AXIS), "cluster.nodes": -(-2 * degrees.world // per_node)}
    for plugin in reversed(all_plugins(plan.case.config, degrees)):
        yield from (change | more for change in plugin.growth(per_node))


def _attempt(plan: Plan, change: Change) -> Plan | None:
    case = plan.case
    world = case.degrees.world * (2 if "cluster.nodes" in change else 1)
    per_node = world // change["cluster.nodes"] if "cluster.nodes" in change else case.ranks_per_node
    with suppress(RequestError), quietly():
        return make_plan(changed(case.config, change), Nodes(case.hardware, world, per_node), case.model)
    return None
