"""The rectangles of the attention matrix that documents, a window and causality leave visible."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from launcher.attention.documents import Starts

# Queries in a block that needs a mask of its own, which bounds that mask's size.
_MASKED_QUERIES = 512


@dataclass(frozen=True)
class Block:
    """Local queries and keys of some rows. Query i sees key j where `nearest <= i - j <= furthest`."""

    rows: slice
    queries: slice
    keys: slice
    nearest: int | None
    furthest: int | None

    @property
    def is_causal(self) -> bool:
        square = self.queries.stop - self.queries.start == self.keys.stop - self.keys.start
        return square and self.nearest == 0 and self.furthest is None

    @property
    def needs_mask(self) -> bool:
        return not self.is_causal and (self.nearest, self.furthest) != (None, None)

    @property
    def indices(self) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Of its queries and of its keys, in tensors of [rows, heads, tokens, ...]."""
        return (self.rows, slice(None), self.queries), (self.rows, slice(None), self.keys)

    def seen(self, device: torch.device) -> Tensor:
        """bool [queries, keys]"""
        size = (self.queries.stop - self.queries.start, self.keys.stop - self.keys.start)
        seen = torch.ones(size, dtype=torch.bool, device=device)
        if self.nearest is not None:
            seen = seen.tril(-self.nearest)
        if self.furthest is not None:
            seen = seen.triu(-self.furthest)
        return seen

    def bias(self, like: Tensor) -> Tensor | None:
        """What to add to the scores; None where a kernel needs nothing but `is_causal`."""
        if not self.needs_mask:
            return None
        seen = self.seen(like.device)
        return like.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)


def visible_blocks(
    queries: range,
    keys: range,
    window: int | None,
    starts: Starts | None,
    query_at: int = 0,
    key_at: int = 0,
    few_queries: bool = False,
) -> Iterator[Block]:
    """Blocks that cover each visible pair once, and in which every query sees a key.

    `queries` and `keys` are places in the sequence. In the local tensors they begin at `query_at` and `key_at`.
    A block has few queries if it needs a mask, or if `few_queries` asks for that.
    """
    end = max(queries.stop, keys.stop)
    query_shift, key_shift = query_at - queries.start, key_at - keys.start
    documents = [(slice(None), range(end))]
    if starts is not None:
        documents = [
            (slice(row, row + 1), range(*edges))
            for row, row_starts in enumerate(starts)
            for edges in pairwise([*row_starts, end])
        ]
    for rows, document in documents:
        for q, k in _rectangles(_common(queries, document), _common(keys, document), window or end, few_queries):
            ahead = q.start - k.start
            yield Block(
                rows,
                slice(q.start + query_shift, q.stop + query_shift),
                slice(k.start + key_shift, k.stop + key_shift),
                nearest=-ahead if k[-1] > q.start else None,
                furthest=window - 1 - ahead if window and q[-1] - k.start >= window else None,
            )


def _rectangles(queries: range, keys: range, window: int, few_queries: bool) -> Iterator[tuple[range, range]]:
    if not keys:
        return
    queries = _common(queries, range(keys.start, keys[-1] + window))
    if not queries:
        return
    step = _MASKED_QUERIES if few_queries or queries[-1] - keys.start >= window else len(queries)
    for start in range(0, len(queries), step):
        part = queries[start : start + step]
        yield part, _common(keys, range(part.start - window + 1, part.stop))


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
