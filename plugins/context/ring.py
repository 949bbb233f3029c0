"""Ring attention: queries stay, and keys and values go round, the next block travelling while this one is used.

See https://arxiv.org/abs/2310.01889. Tensors are [rows, heads, tokens, dim].
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.toolkit.runtime import Block, Documents, Starts, Task, collectives, costly, fused, kernels, visible_blocks

from .cuts import zigzag


def blocks_between(
    mine: Sequence[range], theirs: Sequence[range], window: int | None, starts: Starts | None
) -> Iterator[Block]:
    """Where the queries of one chunk see the keys of another. In each row, only one document reaches across."""
    for (queries, query_at), (keys, key_at) in product(_placed(mine), _placed(theirs)):
        if keys.stop <= queries.start:
            yield from visible_blocks(queries, keys, window, starts, query_at, key_at)


def ring_attention(
    task: Task,
    window: int | None,
    group: ProcessGroup,
    inner: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rows, length, documents = len(query), task.batch.length, task.batch.documents
    mine = zigzag(length, group.size(), group.rank())
    if documents is None:
        local = Documents.of([[0, len(mine[0])]] * rows, query.shape[2], query.device)
    else:
        local = documents.within(mine)
    ring = _Ring(group, length, window, documents.starts if documents else None, local, scale)
    width = value.shape[-1]
    query, key, value = fused.aligned(query, key, value)
    return _RingAttention.apply(query, torch.stack([key, value]), ring)[..., :width], None


@dataclass(frozen=True)
class _Ring:
    group: ProcessGroup
    length: int
    window: int | None
    starts: Starts | None
    local: Documents
    """The documents inside this rank's chunks, which one call of the kernel attends to."""
    scale: float

    @property
    def local_options(self) -> tuple[Tensor, Tensor, int | None, float]:
        return self.local.host_bounds, self.local.device_bounds, self.window, self.scale

    def pass_on(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start sending to the next rank; call the result for what the previous one sent."""
        ahead, behind = ((self.group.rank() + step) % self.group.size() for step in (1, -1))
        finish = collectives.start_exchange({ahead: tensor}, {behind: tensor}, self.group, tensor.device)
        return lambda: finish()[behind]

    def turns(self, keys_values: Tensor) -> Iterator[tuple[bool, Tensor, Iterator[Block]]]:
        """Each rank's keys and values in turn, whether they are our own, and the blocks that reach across chunks."""
        ranks, rank = self.group.size(), self.group.rank()
        mine = zigzag(self.length, ranks, rank)
        for turn in range(ranks):
            arriving = self.pass_on(keys_values) if turn < ranks - 1 else None
            theirs = zigzag(self.length, ranks, (rank - turn) % ranks)
            yield turn == 0, keys_values, blocks_between(mine, theirs, self.window, self.starts)
            if arriving:
                keys_values = arriving()

    def attend(self, query: Tensor, keys_values: Tensor) -> list[Tensor]:
        """The output as [rows, tokens, heads, dim], and the log-sum-exp."""
        for is_own, (key, value), blocks in self.turns(keys_values):
            if is_own:
                output, lse = fused.forward(query, key, value, *self.local_options)
                output = output.float().transpose(1, 2)
            for block in blocks:
                q, k = block.indices
                part, part_lse = kernels.forward(query[q], key[k], value[k], block.bias(query), False, self.scale)
                output[q].lerp_(part.float(), torch.sigmoid(part_lse - lse[q])[..., None])
                lse[q] = torch.logaddexp(lse[q], part_lse)
        return [output.transpose(1, 2).to(query.dtype).detach(), lse]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, keys_values: Tensor, ring: _Ring) -> Tensor:
        output, lse = costly(lambda: ring.attend(query, keys_values), copy=True)
        ctx.save_for_backward(query, keys_values, output, lse)
        ctx.ring = ring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (query, keys_values, output, lse), ring = ctx.saved_tensors, ctx.ring
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        # The gradient of a rank's keys and values follows them round, and one more step brings it home.
        arriving = None
        for is_own, (key, value), blocks in ring.turns(keys_values):
            shared = torch.zeros_like(keys_values, dtype=torch.float32)
            if is_own:
                terms = fused.backward(grad, output, lse, query, key, value, *ring.local_options)
                for total, term in zip((grad_query, *shared), terms, strict=True):
                    total.add_(term.transpose(1, 2))
            for block in blocks:
                q, k = block.indices
                its_grad, its_output = grad.transpose(1, 2)[q], output.transpose(1, 2)[q]
                terms = kernels.backward(
                    its_grad, query[q], key[k], value[k], its_output, lse[q], block.bias(query), False, ring.scale
                )
                for total, term in zip((grad_query[q], shared[0][k], shared[1][k]), terms, strict=True):
                    total.add_(term)
            arriving = ring.pass_on(shared.add_(arriving()) if arriving else shared)
        assert arriving is not None
        return grad_query.to(query.dtype), arriving().to(query.dtype), None


def _placed(spans: Sequence[range]) -> list[tuple[range, int]]:
    """Each span, with where it begins in the local tensors."""
    return list(zip(spans, accumulate(map(len, spans), initial=0), strict=False))
