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

from launcher.toolkit.runtime import (
    AttentionDropout,
    AttentionKind,
    Block,
    Documents,
    Starts,
    Task,
    collectives,
    costly,
    fused,
    scale_of,
    sinks,
    visible_blocks,
    with_chunks,
)

from .cuts import zigzag


def blocks_between(
    mine: Sequence[range], theirs: Sequence[range], window: int | None, starts: Starts | None, few_queries: bool = False
) -> Iterator[Block]:
    """Where the queries of one chunk see the keys of another. In each row, only one document reaches across."""
    for (queries, query_at), (keys, key_at) in product(_placed(mine), _placed(theirs)):
        if keys.stop <= queries.start:
            yield from visible_blocks(queries, keys, window, starts, query_at, key_at, few_queries)


def ring_attention(
    task: Task,
    kind: AttentionKind,
    group: ProcessGroup,
    inner: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    rows, length = len(query), task.batch.length
    documents = with_chunks(task.batch.documents, kind.chunk, query, length)
    mine = zigzag(length, group.size(), group.rank())
    if documents is None:
        local = Documents.of([[0, len(mine[0])]] * rows, query.shape[2], query.device)
    else:
        local = documents.within(mine)
    starts = documents.starts if documents else None
    dropout = options.get("dropout") or None
    ring = _Ring(group, length, kind.window, starts, local, scale_of(query, options), kind.softcap, dropout)
    width = value.shape[-1]
    query, key, value = fused.aligned(query, key, value)
    return _RingAttention.apply(query, torch.stack([key, value]), options.get("s_aux"), ring)[..., :width], None


@dataclass(frozen=True)
class _Ring:
    group: ProcessGroup
    length: int
    window: int | None
    starts: Starts | None
    local: Documents
    """The documents inside this rank's chunks, which one call of the kernel attends to."""
    scale: float
    softcap: float | None
    dropout: AttentionDropout | None
    """Of whole rows."""

    @property
    def local_options(self) -> tuple[Tensor, Tensor, int | None, float, float | None]:
        return self.local.host_bounds, self.local.device_bounds, self.window, self.scale, self.softcap

    def pass_on(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start sending to the next rank; call the result for what the previous one sent."""
        ahead, behind = ((self.group.rank() + step) % self.group.size() for step in (1, -1))
        finish = collectives.start_exchange({ahead: tensor}, {behind: tensor}, self.group, tensor.device)
        return lambda: finish()[behind]

    def turns(self, keys_values: Tensor) -> Iterator[tuple[bool, Tensor, Iterator[Block], AttentionDropout | None]]:
        """For each rank in turn: whether it is this one, its keys and values, the blocks across chunks, and dropout."""
        ranks, rank = self.group.size(), self.group.rank()
        mine, few_queries = zigzag(self.length, ranks, rank), self.softcap is not None or self.dropout is not None
        for turn in range(ranks):
            arriving = self.pass_on(keys_values) if turn < ranks - 1 else None
            theirs = zigzag(self.length, ranks, (rank - turn) % ranks)
            yield (
                turn == 0,
                keys_values,
                blocks_between(mine, theirs, self.window, self.starts, few_queries),
                self.dropout.between(mine, theirs) if self.dropout else None,
            )
            if arriving:
                keys_values = arriving()

    def attend(self, query: Tensor, keys_values: Tensor, sink_scores: Tensor | None) -> list[Tensor]:
        """The output as [rows, tokens, heads, dim], and the log-sum-exp."""
        for is_own, (key, value), blocks, dropout in self.turns(keys_values):
            if is_own:
                output, lse = fused.forward(query, key, value, *self.local_options, dropout)
                output = output.float().transpose(1, 2)
            for block in blocks:
                q, _ = block.indices
                part, part_lse = fused.block_forward(block, query, key, value, self.scale, self.softcap, dropout)
                output[q].lerp_(part.float(), torch.sigmoid(part_lse - lse[q])[..., None])
                lse[q] = torch.logaddexp(lse[q], part_lse)
        output = output.transpose(1, 2)
        if sink_scores is not None:
            output, lse = sinks.merge(output, lse, sink_scores)
        return [output.to(query.dtype).detach(), lse]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, keys_values: Tensor, sink_scores: Tensor | None, ring: _Ring) -> Tensor:
        output, lse = costly(lambda: ring.attend(query, keys_values, sink_scores), copy=True)
        ctx.save_for_backward(query, keys_values, sink_scores, output, lse)
        ctx.ring = ring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, keys_values, sink_scores, output, lse = ctx.saved_tensors
        ring: _Ring = ctx.ring
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        # The gradient of a rank's keys and values follows them round, and one more step brings it home.
        arriving = None
        for is_own, (key, value), blocks, dropout in ring.turns(keys_values):
            shared = torch.zeros_like(keys_values, dtype=torch.float32)
            if is_own:
                terms = fused.backward(grad, output, lse, query, key, value, *ring.local_options, dropout)
                for total, term in zip((grad_query, *shared), terms, strict=True):
                    total.add_(term.transpose(1, 2))
            for block in blocks:
                q, k = block.indices
                terms = fused.block_backward(
                    block, grad, output, lse, query, key, value, ring.scale, ring.softcap, dropout
                )
                for total, term in zip((grad_query[q], shared[0][k], shared[1][k]), terms, strict=True):
                    total.add_(term)
            arriving = ring.pass_on(shared.add_(arriving()) if arriving else shared)
        assert arriving is not None
        grad_sinks = None if sink_scores is None else sinks.gradient(grad, output, lse, sink_scores)
        return grad_query.to(query.dtype), arriving().to(query.dtype), grad_sinks, None


def _placed(spans: Sequence[range]) -> list[tuple[range, int]]:
    """Each span, with where it begins in the local tensors."""
    return list(zip(spans, accumulate(map(len, spans), initial=0), strict=False))
