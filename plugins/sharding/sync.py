"""FSDP2 units, and when each is gathered and reduced.

Each layer is a unit, as are its experts under ep, and an embedding that the head does not share. The rest (the head
and the last norm) is gathered once and reduced once a step: a microbatch needs it from its loss to its end anyway.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard as ShardDim

from launcher.models.layout import FIRST, Cut, cut_by_data, data_axes, sharding_dim
from launcher.models.plan import is_inside
from launcher.training.engine import Deferred, GradientSync
from launcher.training.job import Job
from launcher.training.layers import is_plain_lookup
from launcher.training.replicas import replica_kind

from . import internals, on_gloo


class ShardedSync(GradientSync):
    def __init__(self, job: Job) -> None:
        self._job, self._level = job, job.config.parallel.sharding_stage
        cuts, groups = job.blueprint.cuts()["tensors"], job.groups
        self._meshes: dict[str, DeviceMesh] = {}
        self._units_of = {layer: list(self._shard_layer(layer)) for layers in job.stages for layer in layers}
        self._stages = [[unit for layer in layers for unit in self._units_of[layer]] for layers in job.stages]
        embedding, before = job.blueprint.parts.embedding, job.blueprint.parts.before
        for name in job.blueprint.plan.units if job.groups.at["pp"] == 0 else ():
            if name != embedding and any(is_inside(name, module) for module in before):
                self._stages[0].append(self._shard(job.model.get_submodule(name), Cut()))
        if f"{embedding}.weight" in job.shards and cuts[f"{embedding}.weight"].get("place") == [FIRST]:
            table = job.model.get_submodule(embedding)
            self._stages[0].append(unit := self._shard(table, Cut()))
            unit.set_unshard_in_backward(not is_plain_lookup(table))
        self._root = self._shard(job.task, Cut())
        self._root.set_reshard_after_forward(False, recurse=False)
        self._root.set_is_last_backward(False)
        job.task.after_chunk = partial(internals.accumulate_in_fp32, self._root)
        self._units = [self._root, *(unit for units in self._stages for unit in units)]
        self._sharded: dict[str, Any] = {name: job.tensor(name) for name in job.parameter_names()}
        self.held = [
            (cut_by_data(job.shards[name], cuts[name], groups.degrees, groups.at), parameter.detach().to_local())
            for name, parameter in self._sharded.items()
        ]
        for shard, local in self.held:
            if local.numel() != prod(shard.local_shape) or (local.numel() and local.shape != shard.local_shape):
                raise RuntimeError(f"FSDP keeps {list(local.shape)} of {shard.name}, not {list(shard.local_shape)}")

    def before_backward(self, stage: int, last: bool, deferring: bool = False) -> None:
        self._select(self._stages[stage], last and not deferring, reduce=not deferring)

    def run_deferred(self, stage: int, last: bool, work: Deferred) -> None:
        # Layer by layer, so that from stage 2 on only one layer's gradient is ever whole.
        remaining = list(self._stages[stage])
        for layer, compute in work.items():
            compute()
            self._reduce(self._units_of[layer], last)
            remaining = [unit for unit in remaining if unit not in self._units_of[layer]]
        self._reduce(remaining, last)

    def finish(self) -> dict[str, Tensor]:
        self._root.set_is_last_backward(True)
        self._reduce([self._root], last=True)
        self._root.set_is_last_backward(False)
        self.release()
        return {
            name: torch.zeros_like(local) if parameter.grad is None else parameter.grad.to_local()
            for (name, parameter), (_, local) in zip(self._sharded.items(), self.held, strict=True)
            if parameter.requires_grad
        }

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def clear(self) -> None:
        for parameter in self._sharded.values():
            parameter.grad = None

    def _select(self, units: Sequence[Any], last: bool, reduce: bool = True) -> None:
        """Set what `units` do after their next backward pass. FSDP visits the others too, which must do nothing."""
        chosen = set(units)
        for unit in self._units:
            active = unit in chosen
            reducing = active and reduce and (last or self._level >= 2)
            if reducing:
                internals.match_gradient_dtypes(unit)
            unit.set_requires_gradient_sync(reducing, recurse=False)
            unit.set_requires_all_reduce(last, recurse=False)
            unit.set_reshard_after_backward(active and (last or self._level == 3), recurse=False)

    def _reduce(self, units: Sequence[Any], last: bool) -> None:
        self._select(units, last)
        internals.end_backward(self._root)

    def _shard_layer(self, layer: nn.Module) -> Iterator[Any]:
        job = self._job
        prefix = job.blueprint.parts.layers[job.layers.index(layer)] + "."
        experts = job.blueprint.parts.experts if job.groups.degrees.ep > 1 else ()
        # Inner units come first, since a unit takes all parameters that are still free.
        for name in sorted({*experts, *job.blueprint.plan.units}, key=lambda name: (-name.count("."), name)):
            if name.startswith(prefix):
                yield self._shard(job.model.get_submodule(name), Cut(expert=name in experts))
        yield self._shard(layer, Cut())

    def _shard(self, module: nn.Module, kind: Cut) -> Any:
        job = self._job
        # A unit is whole only until it is cut, so a rank never holds more than one.
        names = [name for name in job.parameter_names([module]) if job.tensor(name).is_meta]
        job.allocate(names, torch.float32)
        axis, replicas = data_axes(kind, job.groups.degrees)
        cuts, ranks = job.blueprint.cuts()["tensors"], job.groups[axis].size()
        dims = {job.tensor(name): sharding_dim(job.tensor(name).shape, "expert" in cuts[name], ranks) for name in names}
        if axis not in self._meshes:
            self._meshes[axis] = self._mesh(axis, replica_kind(job.groups.degrees, replicas))
        unit: Any = fully_shard(
            module,
            mesh=self._meshes[axis],
            reshard_after_forward=self._level == 3,
            shard_placement_fn=lambda parameter: ShardDim(dims[parameter]),
            mp_policy=MixedPrecisionPolicy(job.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        )
        # The loss is already divided by the tokens of the global batch, so gradients are summed, not averaged.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        internals.reduce_unused_too(unit)
        on_gloo.speed_up(unit, job.groups[axis])
        return unit

    def _mesh(self, axis: str, replica: str) -> DeviceMesh:
        groups = self._job.groups
        if groups[replica].size() == 1:
            return DeviceMesh.from_group(groups[axis], groups.device.type, mesh_dim_names=(axis,))
        ranks = [groups.topology.group_of(axis, rank) for rank in groups.topology.group_of(replica, groups.rank)]
        return DeviceMesh.from_group(
            [groups[replica], groups[axis]], groups.device.type, mesh=ranks, mesh_dim_names=(replica, axis)
        )
