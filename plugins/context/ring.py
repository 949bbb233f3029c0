"""Ring attention: queries stay, and keys and values go round, the next block travelling while this one is used."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from launcher.comm.collectives import start_exchange
from launcher.training.task import Task

from . import kernels
from .spans import Block, visible_blocks, zigzag

_DIM_ALIGNMENT = 8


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
    ring = _Ring(group, query.shape[2] * group.size(), window, task.batch.document_starts, scale)
    # The kernels need one aligned size for queries, keys and values. Zeros change no product.
    width = value.shape[-1]
    size = -(-max(query.shape[-1], width) // _DIM_ALIGNMENT) * _DIM_ALIGNMENT
    query, key, value = (t if t.shape[-1] == size else pad(t, (0, size - t.shape[-1])) for t in (query, key, value))
    return _RingAttention.apply(query, torch.stack([key, value]), ring)[..., :width].transpose(1, 2), None


@dataclass(frozen=True)
class _Ring:
    group: ProcessGroup
    length: int
    window: int | None
    document_starts: list[list[int]] | None
    scale: float

    def pass_on(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start sending to the next rank; call the result for what the previous one sent."""
        ahead, behind = ((self.group.rank() + step) % self.group.size() for step in (1, -1))
        finish = start_exchange({ahead: tensor}, {behind: tensor}, self.group, tensor.device)
        return lambda: finish()[behind]

    def turns(self, keys_values: Tensor) -> Iterator[tuple[Tensor, Iterator[Block]]]:
        """Each rank's keys and values in turn, with the blocks in which this rank's queries see them."""
        ranks, rank = self.group.size(), self.group.rank()
        mine = zigzag(self.length, ranks, rank)
        for turn in range(ranks):
            arriving = self.pass_on(keys_values) if turn < ranks - 1 else None
            theirs = zigzag(self.length, ranks, (rank - turn) % ranks)
            yield keys_values, visible_blocks(mine, theirs, self.window, self.document_starts)
            if arriving:
                keys_values = arriving()


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, keys_values: Tensor, ring: _Ring) -> Tensor:
        rows, heads, tokens, size = query.shape
        # In this memory order the model's reshape of the result copies nothing.
        output = query.new_zeros(rows, tokens, heads, size, dtype=torch.float32).transpose(1, 2)
        lse = output.new_full((rows, heads, tokens), -torch.inf)
        for (key, value), blocks in ring.turns(keys_values):
            for block in blocks:
                q, k = _indices(block)
                part, part_lse = kernels.forward(
                    query[q], key[k], value[k], _bias(block, query), block.is_causal, ring.scale
                )
                output[q].lerp_(part.float(), torch.sigmoid(part_lse - lse[q])[..., None])
                lse[q] = torch.logaddexp(lse[q], part_lse)
        output = output.to(query.dtype).detach()
        ctx.save_for_backward(query, keys_values, output, lse)
        ctx.ring = ring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, keys_values, output, lse = ctx.saved_tensors
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        # The gradient of a rank's keys and values follows them round, and one more step brings it home.
        arriving = None
        for (key, value), blocks in ctx.ring.turns(keys_values):
            shared = torch.zeros_like(keys_values, dtype=torch.float32)
            for block in blocks:
                q, k = _indices(block)
                bias = _bias(block, query)
                terms = kernels.backward(
                    grad[q], query[q], key[k], value[k], output[q], lse[q], bias, block.is_causal, ctx.ring.scale
                )
                for total, term in zip((grad_query[q], shared[0][k], shared[1][k]), terms, strict=True):
                    total.add_(term)
            arriving = ctx.ring.pass_on(shared.add_(arriving()) if arriving else shared)
        assert arriving is not None
        return grad_query.to(query.dtype), arriving().to(query.dtype), None


def _indices(block: Block) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    return (block.rows, slice(None), block.queries), (block.rows, slice(None), block.keys)


def _bias(block: Block, like: Tensor) -> Tensor | None:
    if not block.needs_mask:
        return None
    size = (block.queries.stop - block.queries.start, block.keys.stop - block.keys.start)
    seen = like.new_ones(size, dtype=torch.bool)
    if block.nearest is not None:
        seen = seen.tril(-block.nearest)
    if block.furthest is not None:
        seen = seen.triu(-block.furthest)
    return like.new_zeros(size).masked_fill_(~seen, -torch.inf)
