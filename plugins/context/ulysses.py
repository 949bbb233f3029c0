"""Ulysses attention: ranks trade "my tokens of all heads" for "all tokens of my heads", and back.

See https://arxiv.org/abs/2309.14509.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.toolkit import partition_heads
from launcher.toolkit.runtime import Attend, AttentionDropout, follow_queries, regions


def ulysses_attention(
    group: ProcessGroup,
    inner: Attend,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    shares = partition_heads(query.shape[1], key.shape[1], group.size())
    mine, (rows, _, tokens, width) = shares[group.rank()], value.shape
    outgoing = [[_heads(query, share.queries), _heads(key, share.keys), _heads(value, share.keys)] for share in shares]
    # [rows, heads, tokens / sep, dim] -> [rows, heads / sep, tokens, dim]
    incoming = _trade(outgoing, [[part.shape for part in outgoing[group.rank()]]] * group.size(), group)
    query, key, value = (torch.cat(parts, dim=2) for parts in zip(*incoming, strict=True))

    if (sink_scores := options.get("s_aux")) is not None:
        options["s_aux"] = sink_scores[mine.queries.start : mine.queries.stop]
    if isinstance(dropout := options.get("dropout"), AttentionDropout):
        options["dropout"] = dropout.of_heads(mine.queries)
    if mine.queries:
        key, value = follow_queries(key, mine.key_of_query), follow_queries(value, mine.key_of_query)
        output = inner(module, query, key, value, mask, **options)[0]
    else:
        # More ranks than heads: this one only trades, in both passes.
        output = value.transpose(1, 2)

    shapes = [[(rows, tokens, len(share.queries), width)] for share in shares]
    # [rows, tokens, heads / sep, dim] -> [rows, tokens / sep, heads, dim]
    returned = _trade([[part] for part in output.split(tokens, dim=1)], shapes, group)
    return torch.cat([part for (part,) in returned], dim=2), None


def _heads(tensor: Tensor, heads: range) -> Tensor:
    return tensor[:, heads.start : heads.stop]


def _trade(
    outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Sequence[int]]], group: ProcessGroup
) -> list[list[Tensor]]:
    """Send each rank a list of tensors and get one of `shapes` from each, in a single all-to-all."""
    send = [sum(part.numel() for part in parts) for parts in outgoing]
    receive = [sum(map(prod, rank_shapes)) for rank_shapes in shapes]
    flat = regions.all_to_all(torch.cat([part.flatten() for parts in outgoing for part in parts]), group, send, receive)
    parts = iter(flat.split([prod(shape) for rank_shapes in shapes for shape in rank_shapes]))
    return [[next(parts).view(*shape) for shape in rank_shapes] for rank_shapes in shapes]
