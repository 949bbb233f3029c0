"""What holds a rank's weights and gradients, and runs the optimizer on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from launcher.optim.optimizer import RankOptimizer
from launcher.shards import Shard, ShardedTensor
from launcher.topology.axes import REPLICA_AXES
from launcher.training.vocabulary_gradients import MatrixSum, VocabularyGradients

if TYPE_CHECKING:
    from launcher.training.batch import Batch
    from launcher.training.job import Job

Deferred = dict[nn.Module, Callable[[], None]]
"""For each layer, what adds its remaining weight gradients."""


class Engine(ABC):
    optimizer: RankOptimizer
    trained: list[Shard]
    """The shards that have gradients."""
    replica_axes: tuple[str, ...] = REPLICA_AXES
    """Axes along which ranks hold the same shards, with gradients that the engine has summed already."""

    @abstractmethod
    def step(self, batches: list[Batch], prepare: Callable[[list[Tensor]], bool]) -> None:
        """Run the microbatches, and update the weights if `prepare` agrees.

        `prepare` is called once, with the fp32 gradients of `trained` summed over the data axes, and may change them.
        A gradient may be a coalesced sparse tensor, if the rank owns all of its shard.
        """

    @abstractmethod
    def forward(self, batches: list[Batch]) -> None:
        """Run only the forward passes of the microbatches."""

    def release(self) -> None:  # noqa: B027
        """Free what `job.run_forward` has gathered."""

    def figures(self) -> dict[str, Tensor]:
        """Counts on the device that are summed over all ranks and logged. Every rank gives the same names."""
        return {}

    @abstractmethod
    def state(self) -> list[ShardedTensor]:
        """Live views of the fp32 master weights and the optimizer's state."""

    @abstractmethod
    def publish(self) -> None:
        """Hand the master weights to the model."""


class GradientSync(ABC):
    """Allocates the parameters, and sums their gradients over the ranks that read different tokens."""

    held: list[tuple[Shard, Tensor]]
    """What this rank keeps of each parameter between steps."""
    sum_of: Callable[[str], MatrixSum] | None = None
    """Gives a matrix's gradient so far, for a backward pass to add to. It is asked only for the embedding and head."""

    @abstractmethod
    def before_backward(self, stage: int, last: bool, deferring: bool = False) -> None:
        """A stage's backward pass is next. If `deferring`, `run_deferred` will follow with more gradients."""

    def after_backward(self, stage: int) -> None:  # noqa: B027
        """The stage's backward pass has ended."""

    @abstractmethod
    def run_deferred(self, stage: int, last: bool, work: Deferred) -> None:
        """Compute the weight gradients that a stage's backward pass left for later."""

    @abstractmethod
    def finish(self) -> dict[str, Tensor]:
        """The step's fp32 gradients."""

    @abstractmethod
    def clear(self) -> None:
        """Forget the gradients."""

    def release(self) -> None:  # noqa: B027
        """Free what forward passes have gathered, when no backward pass follows."""

    def reload(self) -> None:  # noqa: B027
        """The tensors of `held` have new values, the frozen ones too."""


class TorchEngine(Engine):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._sync = job.make_sync(job)
        self._vocabulary = VocabularyGradients(job, self._sync.sum_of) if self._sync.sum_of else None
        offload = job.config.parallel.offload
        self._masters = {
            shard.name: tensor if shard.name in job.blueprint.frozen else _master(tensor, offload)
            for shard, tensor in self._sync.held
        }
        self.trained = [shard for shard, _ in self._sync.held if job.tensor(shard.name).requires_grad]
        trained = [(shard, self._masters[shard.name]) for shard in self.trained]
        self.optimizer = RankOptimizer(job.config, job.blueprint, job.groups, trained)
        self._host_grads = {
            shard.name: torch.empty(weight.shape, pin_memory=True)
            for shard, weight in trained
            if weight.device != job.groups.device
        }

    def step(self, batches: list[Batch], prepare: Callable[[list[Tensor]], bool]) -> None:
        with self._vocabulary.in_step() if self._vocabulary else nullcontext():
            self._job.run_microbatches(batches, self._sync)
        grads = self._sync.finish()
        if prepare([grads[shard.name] for shard in self.trained]):
            for name, grad in grads.items():
                host = self._host_grads.get(name)
                self._masters[name].grad = grad if host is None else host.copy_(grad, non_blocking=True)
            if self._host_grads:
                torch.accelerator.synchronize()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._copy_masters()
        self._sync.clear()

    def forward(self, batches: list[Batch]) -> None:
        self._job.run_forward(batches)
        self.release()

    def release(self) -> None:
        self._sync.release()

    def state(self) -> list[ShardedTensor]:
        weights = [ShardedTensor("weight", shard, self._masters[shard.name].detach()) for shard, _ in self._sync.held]
        return weights + self.optimizer.slots()

    def publish(self) -> None:
        self._copy_masters()
        self._sync.reload()

    def _copy_masters(self) -> None:
        for shard, tensor in self._sync.held:
            if (master := self._masters[shard.name]) is not tensor:
                tensor.copy_(master, non_blocking=True)


def _master(held: Tensor, offload: bool) -> Tensor:
    if offload:
        return torch.zeros(held.shape, pin_memory=held.is_cuda)
    return held.float()
