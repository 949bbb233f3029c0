"""DeepSpeed partitions and reduces; we finish the gradients inside its call of our optimizer.

This is the one module that uses DeepSpeed's internals (its flat partitions), tried on 0.20.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.utils import all_gather_dp_groups
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.optim.optimizer import create_state, make_optimizer, state_slots
from launcher.shards import Shard, ShardedTensor
from launcher.training.batch import Batch
from launcher.training.engine import Engine
from launcher.training.job import Job

from .settings import deepspeed_config, zero_axis


@dataclass
class _Groups:
    """What DeepSpeed calls an `mpu`."""

    data: ProcessGroup
    model: ProcessGroup

    def __post_init__(self) -> None:
        for name, group in (("data", self.data), ("model", self.model), ("tensor_model", self.model)):
            setattr(self, f"get_{name}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{name}_parallel_world_size", group.size)
            setattr(self, f"get_{name}_parallel_rank", group.rank)


class DeepSpeedEngine(Engine):
    def __init__(self, job: Job) -> None:
        self._job, groups, config = job, job.groups, job.config
        self._stage, axis = config.parallel.sharding_stage, zero_axis(groups.degrees)
        self._group = groups[axis]
        self.replica_axes = tuple(other for other in ("dp", "sep") if other != axis)
        settings = deepspeed_config(config, groups.degrees, job.dtype, on_gpu=groups.device.type == "cuda")
        if groups.rank == 0 and config.run.dir:
            Path(config.run.dir, "deepspeed.json").write_text(json.dumps(settings, indent=2) + "\n")
        if not config.engine.compile_ops:
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # DeepSpeed hooks every module's backward pass, so the head cannot run one of its own for each chunk.
        job.task.body = None
        # Nor can a forward pass be left early, since its hooks must see each module return.
        if job.task.ends_with_head:
            job.task.head = None

        mpu = _Groups(self._group, groups["mp"])
        deepspeed.init_distributed(groups.backend, dist_init_required=False)
        for module in (*job.layers, job.task):
            job.allocate([name for name in job.parameter_names([module]) if job.tensor(name).is_meta])
            if self._stage == 3:
                deepspeed.zero.Init(module, self._group, config_dict_or_path=settings, dtype=job.dtype, mpu=mpu)
        names = [name for name in job.parameter_names() if job.tensor(name).requires_grad]
        self.optimizer = make_optimizer(config.optim, [job.tensor(name) for name in names])
        # For bf16 at stage 1 it would choose an optimizer with other partitions, though ZeRO's own can sum in fp32.
        with mock.patch.object(deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check", return_value=ZERO_OPTIMIZATION):
            self._engine = deepspeed.initialize(
                model=job.task, optimizer=self.optimizer, config=settings, mpu=mpu, dist_init_required=False
            )[0]
        self._zero = self._engine.optimizer

        zero = self._zero
        self._master = (
            zero.fp32_partitioned_groups_flat if self._stage == 3 else zero.single_partition_of_fp32_groups
        )[0]
        create_state(self.optimizer, [self._master])
        owner = not any(groups.at[other] for other in self.replica_axes)
        fragments = list(self._fragments(names))
        self.trained = [shard.replicated(owner) for shard, _ in fragments]
        self._places = [place for _, place in fragments]

    def step(self, batches: list[Batch], prepare: Callable[[list[Tensor]], bool]) -> None:
        update, called = self.optimizer.step, []

        def finish_and_update(grads: Tensor) -> None:
            called.append(True)
            # DeepSpeed averages over its group, and the loss is already divided by the global batch's tokens.
            grads.mul_(self._group.size())
            for axis in self.replica_axes:
                if self._job.groups[axis].size() > 1:
                    total = grads.to(self._job.groups.device)
                    dist.all_reduce(total, group=self._job.groups[axis])
                    grads.copy_(total)
            if prepare([grads[place] for place in self._places]):
                update()

        self.optimizer.step = lambda: finish_and_update(self._master.grad)  # type: ignore[method-assign, assignment]
        try:
            for batch in batches:
                self._job.task.batch = batch
                self._engine.backward(self._engine(), scale_wrt_gas=False)
                self._engine.step()
        finally:
            del self.optimizer.step
        if not called:
            # DeepSpeed saw an overflow and skipped the update. The other ranks must learn of it too.
            finish_and_update(torch.full_like(self._master, torch.inf))

    def forward(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._job.task.batch = batch
            self._engine()

    def state(self) -> list[ShardedTensor]:
        return [
            ShardedTensor(slot, shard, tensor[place])
            for slot, tensor in state_slots(self.optimizer, self._master).items()
            for shard, place in zip(self.trained, self._places, strict=True)
        ] + [self._frozen(name) for name in self._job.parameter_names() if name in self._job.blueprint.frozen]

    def publish(self) -> None:
        zero = self._zero
        if self._stage == 3:
            zero._partition_all_parameters()
            zero._reassign_or_swap_out_partitioned_parameters(0)
            if zero.persistent_parameters:
                zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
            return
        zero.parallel_partitioned_bit16_groups[0][self._group.rank()].data.copy_(self._master.data)
        all_gather_dp_groups(
            zero.bit16_groups_flat,
            zero.parallel_partitioned_bit16_groups,
            zero.real_dp_process_group,
            zero.nccl_start_alignment_factor,
            zero.allgather_bucket_size,
        )
        zero._update_model_bit16_weights(0)

    def _frozen(self, name: str) -> ShardedTensor:
        """A weight with no master: whole on every rank, or at stage 3 a run of its elements."""
        parameter: Any = self._job.tensor(name)
        shard = self._job.shards[name].replicated(not any(self._job.groups.at[axis] for axis in self.replica_axes))
        if self._stage < 3:
            return ShardedTensor("weight", shard.replicated(self._group.rank() == 0), parameter.detach())
        start = parameter.ds_tensor.numel() * self._group.rank()
        length = max(0, min(parameter.ds_tensor.numel(), parameter.ds_numel - start))
        return ShardedTensor("weight", shard.flat(start, start + length), parameter.ds_tensor.detach()[:length])

    def _fragments(self, names: list[str]) -> Iterator[tuple[Shard, slice]]:
        """The run of each parameter's elements that this rank updates, and where it lies in the flat master."""
        for name in names:
            parameter: Any = self._job.tensor(name)
            start = at = length = 0
            if self._stage == 3:
                _, at, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
                start = size * self._group.rank()
                length = max(0, min(size, parameter.ds_numel - start))
            elif mapping := parameter._hp_mapping:
                start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                at = mapping.hp_fragment_address.start
            yield self._job.shards[name].flat(start, start + length), slice(at, at + length)
