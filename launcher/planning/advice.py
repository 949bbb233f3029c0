"""What would make a run fit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from launcher.config.changes import as_overrides, changed
from launcher.errors import RequestError
from launcher.planning.plan import Nodes, Plan, make_plan, ranks_on_a_node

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
    case, degrees = plan.case, plan.case.degrees
    parallel, train = case.config.parallel, case.config.train
    if not train.recompute:
        yield {"train.recompute": "selective"}
    if train.recompute is not True:
        yield {"train.recompute": True}
    if train.micro_batch > 1:
        yield {"train.micro_batch": 1}
    if degrees.mp > 1 and not parallel.sequence_parallel:
        yield {"parallel.sequence_parallel": True}
    if degrees.pp > 1 and parallel.schedule != "1f1b":
        yield {"parallel.schedule": "1f1b"}
    if degrees.dp > 1:
        yield {"parallel.dp": 1, "parallel.sharding": degrees.dp * degrees.sharding}
    if case.sync != "replicas":
        yield from ({"parallel.sharding_stage": stage} for stage in range(parallel.sharding_stage + 1, 4))
    if degrees.cp_sharding % 2 == 0:
        yield {"parallel.cp": 2 * degrees.cp}
    if case.on_gpu and not parallel.offload:
        yield _LAST_RESORT


def _growth(plan: Plan) -> Iterator[Change]:
    """Twice the nodes, given to one axis."""
    degrees, per_node = plan.case.degrees, plan.case.ranks_per_node
    if not plan.case.on_gpu and degrees.world == per_node:
        return  # More ranks on this machine would only share the same memory.
    cluster = plan.case.config.cluster
    if plan.case.on_gpu and not cluster.gpus_per_node and cluster.ranks_per_node == "auto":
        per_node = ranks_on_a_node(2 * degrees.world, plan.case.hardware)
    more = {"parallel.dp": degrees.dp, "cluster.nodes": -(-2 * degrees.world // per_node)}
    yield {"parallel.sharding": 2 * degrees.sharding} | more
    yield {"parallel.sharding": 2 * degrees.sharding, "parallel.cp": 2 * degrees.cp} | more
    yield {"parallel.pp": 2 * degrees.pp} | more
    if 2 * degrees.mp <= per_node:
        yield {"parallel.mp": 2 * degrees.mp} | more


def _attempt(plan: Plan, change: Change) -> Plan | None:
    case = plan.case
    world = case.degrees.world * (2 if "cluster.nodes" in change else 1)
    per_node = world // change["cluster.nodes"] if "cluster.nodes" in change else case.ranks_per_node
    with suppress(RequestError), quietly():
        return make_plan(changed(case.config, change), Nodes(case.hardware, world, per_node), case.model)
    return None
