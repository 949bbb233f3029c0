"""Units: the parameters that are gathered together, and reduced together.

Each layer is a unit, as is an embedding that the head does not share, and each module of `model.plan.units`. The rest
(the head and the last norm) is the root, which is gathered once and reduced once a step: a microbatch needs it from
its loss to its end anyway.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.models.layout import FIRST, cut_by_data, data_axes
from launcher.models.patterns import is_inside
from launcher.shards import Shard
from launcher.training.job import Job
from launcher.training.layers import is_plain_lookup
from launcher.training.replicas import replica_kind

from .buckets import Gradients, Table, Weights


@dataclass(eq=False)
class Unit:
    name: str
    module: nn.Module
    runs_once: bool = True
    """Whether the module is called once in a forward pass."""
    takes_a_tensor: bool = True
    is_lookup: bool = False
    """Whether it is an embedding whose backward pass can do without its weights."""
    backward_needs_weights: bool = True
    """False for a lookup, and ahead of all that is trained."""
    layer: nn.Module | None = None
    """The layer that it is, or is in."""
    weights: list[Weights] = field(default_factory=list)
    gradients: list[Gradients] = field(default_factory=list)
    held: dict[str, tuple[Shard, Tensor]] = field(default_factory=dict)

    def prefetch(self) -> None:
        for bucket in self.weights:
            bucket.prefetch()

    def gather(self) -> None:
        self.prefetch()
        for bucket in self.weights:
            bucket.gather()

    def release(self, frozen_too: bool = True) -> None:
        for bucket in self.weights:
            if frozen_too or bucket.is_trained:
                bucket.release()


class Edge(NamedTuple):
    """Where a forward pass starts a unit, or ends it."""

    unit: Unit
    is_start: bool


def edges_of(units: list[Unit]) -> list[Edge]:
    """Of the units that run once, in the order of a forward pass."""
    edges, running = [], list[Unit]()
    for unit in (unit for unit in units if unit.runs_once):
        while running and not is_inside(unit.name, running[-1].name):
            edges.append(Edge(running.pop(), is_start=False))
        running.append(unit)
        edges.append(Edge(unit, is_start=True))
    return edges + [Edge(unit, is_start=False) for unit in reversed(running)]


def make_units(job: Job) -> tuple[list[list[Unit]], Unit]:
    """Those of each of this rank's stages, in the order in which they start to run, and the root."""
    blueprint, parts, cuts = job.blueprint, job.blueprint.parts, job.blueprint.cuts()["tensors"]
    calls, layer_names = blueprint.trace.calls, dict(zip(job.layers, parts.layers, strict=True))
    chosen = {*blueprint.plan.units, *parts.layers}
    if cuts.get(f"{parts.embedding}.weight", {}).get("place") == [FIRST]:
        chosen.add(parts.embedding or "")
    layer_index: dict[Any, int] = {layer: index for index, layer in enumerate(job.layers)}
    first_trained = _first_trained_layer(job)
    stages: list[list[Unit]] = []
    units: dict[str, Unit] = {}
    for index, layers in enumerate(job.stages):
        homes: dict[str, nn.Module | None] = {layer_names[layer]: layer for layer in layers}
        if index == 0 and job.groups.at["pp"] == 0:
            homes |= dict.fromkeys(parts.before)
        stages.append([])
        for name in (name for name in calls if name in chosen):
            for layer in (layer for home, layer in homes.items() if is_inside(name, home)):
                module = job.model.get_submodule(name)
                is_lookup = name == parts.embedding and is_plain_lookup(module)
                needs_weights = not is_lookup and (first_trained is None or layer_index.get(layer, -1) >= first_trained)
                runs_once, takes_a_tensor = len(calls[name]) == 1, calls[name][0].input is not None
                units[name] = Unit(name, module, runs_once, takes_a_tensor, is_lookup, needs_weights, layer)
                stages[-1].append(units[name])

    # A tensor that several modules share must be there for all of them.
    tied = set(blueprint.aliases.values())
    free = dict.fromkeys(job.parameter_names())
    for name in sorted(units, key=lambda name: -name.count(".")):  # Inner units first.
        names = [one for one in job.parameter_names([units[name].module]) if one in free]
        shared = [one for one in names if one in tied and not _only_inside(job, one, name)]
        _fill(job, units[name], [one for one in names if one not in shared])
        for one in units[name].held:
            del free[one]
    root = Unit("", job.task)
    _fill(job, root, list(free))
    return stages, root


def _first_trained_layer(job: Job) -> int | None:
    """Where the backward pass ends. None if it may go further, as it does for a router's loss and in a pipeline."""
    cuts = job.blueprint.cuts()["tensors"].values()
    places = [place for cut in cuts if not cut.keys() & {"frozen", "buffer"} for place in cut.get("place", [FIRST])]
    if FIRST in places or job.blueprint.parts.routers or job.groups.degrees.pp > 1:
        return None
    return min((place for place in places if isinstance(place, int)), default=len(job.layers))


def _only_inside(job: Job, stored: str, module: str) -> bool:
    aliases = [alias for alias, name in job.blueprint.aliases.items() if name == stored]
    return all(is_inside(name, module) for name in (stored, *aliases))


def _fill(job: Job, unit: Unit, names: list[str]) -> None:
    groups, cuts = job.groups, job.blueprint.cuts()["tensors"]
    train, level = job.config.train, job.config.parallel.sharding_stage
    # With several microbatches, what a stage holds whole is all there at once anyway, so freeing it would gain nothing.
    accumulates = train.global_batch > train.micro_batch * groups.degrees.data_parallel_size
    tables: dict[Any, Table] = {}
    for name in names:
        axis, replicas = data_axes(cuts[name], groups.degrees)
        key = (axis, replica_kind(groups.degrees, replicas), job.dtype_of(name), job.tensor(name).requires_grad)
        mine = cut_by_data(job.shards[name], cuts[name], groups.degrees, groups.at)
        table = tables.setdefault(key, Table(groups[axis]))
        table.add(mine, job.tensor(name).shape, bool(cuts[name].get("expert")))
    for (_, replicas, dtype, is_trained), table in tables.items():
        job.allocate(table.shards, empty=table.ranks > 1)
        parameters = {name: job.tensor(name) for name in table.shards}
        if table.ranks == 1:
            parts = {name: parameter.detach() for name, parameter in parameters.items()}
        else:
            # The fp32 master weights are gathered as they are, unless they live on the host.
            is_master = is_trained and not job.config.parallel.offload
            stored = torch.float32 if is_master else dtype
            unit.weights.append(Weights(table, parameters, stored, stays=accumulates and level < 3))
            parts = unit.weights[-1].parts
        unit.held |= {name: (shard, parts[name]) for name, shard in table.shards.items()}
        if is_trained:
            stays = table.ranks == 1 or (accumulates and level == 1)
            unit.gradients.append(Gradients(table, groups[replicas], groups.device, stays))
