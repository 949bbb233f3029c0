"""The embedding's and the head's gradients, added straight to the step's fp32 sums.

Autograd would make a tensor of the vocabulary's size for each lookup and for each chunk of logits, and one more to add
up the two gradients of a tied weight. Megatron calls the cure gradient accumulation fusion.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import gcd
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.compat.torch import has_gradient_hooks
from launcher.training.linear import Linear

if TYPE_CHECKING:
    from launcher.training.job import Job


class MatrixSum(NamedTuple):
    """The fp32 sum of a matrix's gradients, which lies in a flat buffer as equally spaced runs of rows."""

    flat: Tensor
    """From the first row on."""
    shape: torch.Size
    rows_in_run: int
    stride: int
    """The elements from the start of one run to that of the next."""

    def add_rows(self, ids: Tensor, values: Tensor) -> None:
        """[n], [n, width]. An id may come several times."""
        # Cut into such pieces, the buffer is one contiguous tensor, which a GPU adds to without a copy.
        width, piece = self.shape[1], gcd(self.shape[1], self.stride)
        pieces = self.flat[: len(self.flat) // piece * piece].view(-1, piece)
        starts = (ids // self.rows_in_run * self.stride + ids % self.rows_in_run * width) // piece
        places = (starts[:, None] + torch.arange(width // piece, device=ids.device)).flatten()
        values = values.float().reshape(-1, piece)
        # A resume must round alike. Only index_add_ adds in a fixed order on a CPU, and only index_put_ on a GPU.
        if pieces.is_cpu:
            pieces.index_add_(0, places, values)
        else:
            pieces.index_put_((places,), values, accumulate=True)

    def add_product(self, left: Tensor, right: Tensor) -> None:
        """[rows, n] @ [n, width]"""
        if left.dtype == torch.float32:
            for run, rows in zip(self.runs(), left.split(self.rows_in_run), strict=True):
                run.addmm_(rows, right)
        else:
            for run, rows in zip(self.runs(), (left @ right).split(self.rows_in_run), strict=True):
                run.add_(rows)

    def runs(self) -> list[Tensor]:
        rows, width = self.shape
        counts = (min(self.rows_in_run, rows - first) for first in range(0, rows, self.rows_in_run))
        return [self.flat[n * self.stride :][: count * width].view(count, width) for n, count in enumerate(counts)]


class VocabularyGradients:
    """For a language model's plain embedding and head. One that a plugin has taken over is left to it."""

    def __init__(self, job: Job, sum_of: Callable[[str], MatrixSum]) -> None:
        self._head: tuple[Linear, _AtOnce] | None = None
        embedding = _own_module(job, job.blueprint.parts.embedding)
        head = _own_module(job, job.task.head)
        if embedding and _adds_rows_plainly(embedding.module):
            embedding.module.forward = partial(_look_up, embedding.module, partial(sum_of, embedding.weight_name))
        if head and type(head.module) is nn.Linear and (linear := Linear.of(head.module)):
            self._head = linear, _AtOnce(partial(sum_of, head.weight_name))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        # A hook that the user has put on a weight must be shown its whole gradient.
        if self._head is None or has_gradient_hooks(self._head[0].module.weight):
            yield
            return
        linear, at_once = self._head
        linear.pending = at_once
        try:
            yield
        finally:
            linear.pending = None


class _OwnModule(NamedTuple):
    module: Any
    weight_name: str
    """The name that its weight is stored under, which for a tied head is the embedding's."""


def _own_module(job: Job, name: str | None) -> _OwnModule | None:
    """None unless this rank trains the module's weight."""
    if not name or job.task.body is None:
        return None
    stored = job.blueprint.aliases.get(f"{name}.weight", f"{name}.weight")
    module = dict(job.model.named_modules()).get(name)
    if stored not in job.shards or module is None or "forward" in vars(module):
        return None
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return _OwnModule(module, stored) if weight is not None and weight.requires_grad else None


def _adds_rows_plainly(embedding: Any) -> bool:
    """Whether a lookup leaves the weight as it is, and its gradient is the sum of the rows' gradients."""
    if type(embedding).forward is not nn.Embedding.forward:
        return False
    return embedding.max_norm is None and not embedding.scale_grad_by_freq


def _look_up(module: nn.Embedding, total: Callable[[], MatrixSum], input: Tensor) -> Tensor:
    if has_gradient_hooks(module.weight):
        return nn.Embedding.forward(module, input)
    return _Lookup.apply(module.weight, input, module.padding_idx, total)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None, total: Callable[[], MatrixSum]) -> Any:
        ctx.save_for_backward(ids)
        ctx.padding_id, ctx.total = padding_id, total
        # A model may change the result in place, which autograd forbids for a view that a function returns.
        return nn.functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ids, grad = ctx.saved_tensors[0].flatten(), grad.reshape(-1, grad.shape[-1])
        if ctx.padding_id is not None:
            grad = grad.masked_fill((ids == ctx.padding_id)[:, None], 0)
        ctx.total().add_rows(ids.long(), grad)
        return None, None, None, None


class _AtOnce:
    """A `Linear.pending` that does each weight matmul as it comes, and adds the product to the sum."""

    def __init__(self, total: Callable[[], MatrixSum]) -> None:
        self._total = total

    def append(self, matmul: tuple[Tensor, Tensor, Tensor]) -> None:
        _, left, right = matmul
        self._total().add_product(left, right)
