"""Units: the parameters that are gathered together, and reduced together.

The model's plan names them. The rest (the head and the last norm) is the root, which is gathered once and reduced once
a step: a microbatch needs it from its loss to its end anyway.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher import Job, Shard
from launcher.toolkit import FIRST, is_inside
from launcher.toolkit.runtime import is_plain_lookup

from .buckets import Gradients, Table, Weights
from .cuts import gradients_stay_whole, weights_stay_whole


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
    plan, parts, calls = job.blueprint.plan, job.blueprint.parts, job.blueprint.trace.calls
    layer_names = dict(zip(job.layers, parts.layers, strict=True))
    layer_index: dict[Any, int] = {layer: index for index, layer in enumerate(job.layers)}
    first_trained = _first_trained_layer(job)
    stages: list[list[Unit]] = []
    units: dict[str, Unit] = {}
    for stage, layers in zip(job.layout.stages, job.stages, strict=True):
        homes: dict[str, nn.Module | None] = {layer_names[layer]: layer for layer in layers}
        if stage == 0:
            homes |= dict.fromkeys(parts.before)
        stages.append([])
        for name in plan.units:
            for layer in (layer for home, layer in homes.items() if is_inside(name, home)):
                module = job.model.get_submodule(name)
                is_lookup = name == parts.embedding and is_plain_lookup(module)
                needs_weights = not is_lookup and (first_trained is None or layer_index.get(layer, -1) >= first_trained)
                runs_once, takes_a_tensor = len(calls[name]) == 1, calls[name][0].input is not None
                units[name] = Unit(name, module, runs_once, takes_a_tensor, is_lookup, needs_weights, layer)
                stages[-1].append(units[name])

    root = Unit("", job.task)
    names: dict[Unit, list[str]] = {unit: [] for unit in (*units.values(), root)}
    for name in job.parameter_names():
        names[units.get(plan.unit_of.get(name, ""), root)].append(name)
    for unit, its_names in names.items():
        _fill(job, unit, its_names)
    return stages, root


def _first_trained_layer(job: Job) -> int | None:
    """Where the backward pass ends. None if it may go further, as it does for a router's loss and in a pipeline."""
    cuts = job.blueprint.plan.tensors.values()
    places = [place for cut in cuts if not cut.keys() & {"frozen", "buffer"} for place in cut.get("place", [FIRST])]
    if FIRST in places or job.blueprint.parts.routers or job.groups.degrees.pp > 1:
        return None
    return min((place for place in places if isinstance(place, int)), default=len(job.layers))


def _fill(job: Job, unit: Unit, names: list[str]) -> None:
    groups, layout, cuts = job.groups, job.layout, job.blueprint.plan.tensors
    tables: dict[Any, Table] = {}
    for name in names:
        axis, replicas = layout.data_groups(cuts[name])
        key = (axis, groups.degrees.group_kind(replicas), job.dtype_of(name), job.tensor(name).requires_grad)
        mine = layout.held(job.shards[name])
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
            unit.weights.append(Weights(table, parameters, stored, stays=weights_stay_whole(layout)))
            parts = unit.weights[-1].parts
        unit.held |= {name: (shard, parts[name]) for name, shard in table.shards.items()}
        if is_trained:
            stays = table.ranks == 1 or gradients_stay_whole(layout)
            unit.gradients.append(Gradients(table, groups[replicas], groups.device, stays))
