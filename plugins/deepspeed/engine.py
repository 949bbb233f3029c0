"""DeepSpeed partitions and reduces; we finish the gradients inside its call of our optimizer.

Shared sums, the norm and clipping are then the same code for both engines.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher import Job, Shard
from launcher.compat import deepspeed as compat
from launcher.toolkit import ShardedTensor
from launcher.toolkit.runtime import Batch, Engine, RankOptimizer

from .settings import deepspeed_config, replica_axes, zero_axis


@dataclass
class _Mpu:
    """What DeepSpeed calls an `mpu`."""

    data: ProcessGroup
    model: ProcessGroup

    def __post_init__(self) -> None:
        for name, group in (("data", self.data), ("model", self.model), ("tensor_model", self.model)):
            setattr(self, f"get_{name}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{name}_parallel_world_size", group.size)
            setattr(self, f"get_{name}_parallel_rank", group.rank)


class _Relay(torch.optim.Optimizer):
    """The optimizer that DeepSpeed is given. It has one group, whose step is handed on.

    DeepSpeed would step several groups one by one, and free each one's gradients before it makes the next one's,
    whereas the norm needs them all. So our optimizer forms its groups from runs of the one flat partition.
    """

    on_step: Callable[[], None]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self.on_step()


class DeepSpeedEngine(Engine):
    def __init__(self, job: Job) -> None:
        self._job, groups, config = job, job.groups, job.config
        self._stage, axis = config.parallel.sharding_stage, zero_axis(groups.degrees)
        self._group = groups[axis]
        self.replica_axes = replica_axes(groups.degrees)
        settings = deepspeed_config(job.layout, on_gpu=groups.device.type == "cuda")
        if groups.rank == 0 and config.run.dir:
            Path(config.run.dir, "deepspeed.json").write_text(json.dumps(settings, indent=2) + "\n")
        if not config.engine.compile_ops:
            compat.skip_shared_memory_operator()

        mpu = _Mpu(self._group, groups["mp"])
        deepspeed.init_distributed(groups.backend, dist_init_required=False)
        for module in (*job.layers, job.task):
            job.allocate([name for name in job.parameter_names([module]) if job.tensor(name).is_meta])
            if self._stage == 3:
                deepspeed.zero.Init(module, self._group, config_dict_or_path=settings, dtype=job.dtype, mpu=mpu)
        names = [name for name in job.parameter_names() if job.tensor(name).requires_grad]
        self._relay = _Relay([job.tensor(name) for name in names], {"lr": config.optim.lr})
        self._engine = compat.initialize(
            model=job.task, optimizer=self._relay, config=settings, mpu=mpu, dist_init_required=False
        )
        self._zero = self._engine.optimizer
        (self._master,) = compat.masters(self._zero, self._stage)
        owner = not any(groups.at[other] for other in self.replica_axes)
        fragments = list(self._fragments(names))
        self.trained = [shard.replicated(owner) for shard, _ in fragments]
        self._places = [place for _, place in fragments]
        self._weights = [self._master.detach()[place] for place in self._places]
        self.optimizer = RankOptimizer(
            config, job.blueprint, groups, list(zip(self.trained, self._weights, strict=True))
        )

    def step(self, batches: list[Batch], prepare: Callable[[list[Tensor]], bool]) -> None:
        called = []

        def finish_and_update(grads: Any) -> None:
            called.append(True)
            # DeepSpeed averages over its group, and the loss is already divided by the global batch's tokens.
            grads.mul_(self._group.size())
            for axis in self.replica_axes:
                if self._job.groups[axis].size() > 1:
                    total = grads.to(self._job.groups.device)
                    dist.all_reduce(total, group=self._job.groups[axis])
                    grads.copy_(total)
            pieces = [grads[place] for place in self._places]
            if prepare(pieces):
                for weight, grad in zip(self._weights, pieces, strict=True):
                    weight.grad = grad
                self.optimizer.step()
                self.optimizer.zero_grad()

        self._relay.on_step = lambda: finish_and_update(self._master.grad)
        for batch in batches:
            self._engine.backward(self._forward(batch), scale_wrt_gas=False)
            self._engine.step()
        if not called:
            # DeepSpeed saw an overflow and skipped the update. The other ranks must learn of it too.
            finish_and_update(torch.full_like(self._master, torch.inf))

    def forward(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._forward(batch)

    def _forward(self, batch: Batch) -> Tensor:
        self._job.task.batch = batch
        with compat.comparing_within(self._group):
            return self._engine()

    def state(self) -> list[ShardedTensor]:
        weights = [ShardedTensor("weight", *held) for held in zip(self.trained, self._weights, strict=True)]
        frozen = [self._frozen(name) for name in self._job.parameter_names() if name in self._job.blueprint.frozen]
        return weights + frozen + self.optimizer.slots()

    def publish(self) -> None:
        compat.publish(self._zero, self._stage, self._group.rank())

    def _frozen(self, name: str) -> ShardedTensor:
        """A weight with no master: whole on every rank, or at stage 3 a run of its elements."""
        parameter: Any = self._job.tensor(name)
        shard = self._job.shards[name].replicated(not any(self._job.groups.at[axis] for axis in self.replica_axes))
        if self._stage < 3:
            return ShardedTensor("weight", shard.replicated(self._group.rank() == 0), parameter.detach())
        start, values = compat.partition(parameter, self._group.rank())
        return ShardedTensor("weight", shard.flat(start, start + len(values)), values)

    def _fragments(self, names: list[str]) -> Iterator[tuple[Shard, slice]]:
        """The run of each parameter's elements that this rank updates, and where it lies in the flat master."""
        for name in names:
            start, at, length = compat.fragment(self._zero, self._stage, self._job.tensor(name), self._group.rank())
            yield self._job.shards[name].flat(start, start + length), slice(at, at + length)
