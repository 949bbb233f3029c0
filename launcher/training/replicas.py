"""Data parallelism with whole replicas: gradients gather in flat fp32 buckets, each all-reduced when it is full."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from launcher.comm.collectives import start_all_reduce
from launcher.shards.layout import BUCKET_ELEMENTS
from launcher.training.engine import Deferred, GradientSync
from launcher.training.vocabulary_gradients import MatrixSum

if TYPE_CHECKING:
    from launcher.training.job import Job


@dataclass
class _Bucket:
    grads: Tensor
    kind: str
    names: frozenset[str]
    missing: set[str] = field(default_factory=set)


class Replicas(GradientSync):
    def __init__(self, job: Job) -> None:
        self._job = job
        names = job.parameter_names()
        job.allocate(names)
        self.held = [(job.layout.held(job.shards[name]), job.tensor(name).detach()) for name in names]
        self._grads: dict[str, Tensor] = {}
        # A step's first gradient overwrites the last step's sum, which saves clearing the buckets.
        self._written: set[str] = set()
        self._bucket_of: dict[str, _Bucket] = {}
        # What lies outside the layers may be used twice, or ahead of the backward pass, so it goes last.
        self._stages = [self._make_buckets(job.parameter_names(layers)) for layers in job.stages]
        self._stages.append(self._make_buckets([name for name in names if name not in self._grads]))
        self._unsent = [deque(buckets) for buckets in self._stages]
        self._sending: int | None = None
        self._waits: deque[Callable[[], object]] = deque()
        self.sum_of = self._sum_of

    def before_backward(self, stage: int, last: bool, deferring: bool = False) -> None:
        if self._sending is not None:
            # A parameter that this rank's samples did not use holds its bucket back. No other stage's may overtake it.
            self._send(self._sending)
        self._sending = stage if last and not deferring else None
        if self._sending is not None:
            for bucket in self._stages[stage]:
                bucket.missing = set(bucket.names)

    def run_deferred(self, stage: int, last: bool, work: Deferred) -> None:
        for compute in work.values():
            compute()
        if last:
            self._send(stage)

    def finish(self) -> dict[str, Tensor]:
        self._sending = None
        for stage in range(len(self._stages)):
            self._send(stage)
        while self._waits:
            self._waits.popleft()()
        return self._grads

    def clear(self) -> None:
        self._unsent = [deque(buckets) for buckets in self._stages]
        self._written.clear()

    def _make_buckets(self, names: list[str]) -> list[_Bucket]:
        """Buckets in the order in which the backward pass fills them."""
        job, layout = self._job, self._job.layout
        buckets = []
        filling: dict[str, list[str]] = defaultdict(list)
        for name in reversed([name for name in names if job.tensor(name).requires_grad]):
            kind = layout.degrees.group_kind(layout.data_groups(layout.plan.tensors[name]).replica_axes)
            filling[kind].append(name)
            if sum(job.tensor(name).numel() for name in filling[kind]) >= BUCKET_ELEMENTS:
                buckets.append(self._make_bucket(kind, filling.pop(kind)))
        return buckets + [self._make_bucket(kind, rest) for kind, rest in filling.items()]

    def _make_bucket(self, kind: str, names: list[str]) -> _Bucket:
        parameters = [self._job.tensor(name) for name in names]
        # Fused optimizer kernels are fastest on aligned tensors.
        sizes = [-(-parameter.numel() // 4) * 4 for parameter in parameters]
        bucket = _Bucket(torch.zeros(sum(sizes), device=self._job.groups.device), kind, frozenset(names))
        for name, parameter, grad in zip(names, parameters, bucket.grads.split(sizes), strict=True):
            self._grads[name], self._bucket_of[name] = grad[: parameter.numel()].view(parameter.shape), bucket
            parameter.register_post_accumulate_grad_hook(partial(self._take, name))
        return bucket

    def _take(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            if name in self._written:
                self._grads[name].add_(parameter.grad)
            else:
                self._grads[name].copy_(parameter.grad.to_dense())
                self._written.add(name)
            parameter.grad = None
        if self._sending is not None:
            self._bucket_of[name].missing.discard(name)
            self._send(self._sending, only_full=True)

    def _sum_of(self, name: str) -> MatrixSum:
        total = self._grads[name]
        if name not in self._written:
            total.zero_()
            self._written.add(name)
        return MatrixSum(total.view(-1), total.shape, len(total), total.numel())

    def _send(self, stage: int, only_full: bool = False) -> None:
        # Always in the same order, so that ranks agree whatever order autograd takes.
        unsent = self._unsent[stage]
        while unsent and not (only_full and unsent[0].missing):
            bucket = unsent.popleft()
            for name in bucket.names - self._written:
                self._grads[name].zero_()
            if self._job.groups.topology.size(bucket.kind) > 1:
                self._waits.append(start_all_reduce(bucket.grads, self._job.groups[bucket.kind]))
