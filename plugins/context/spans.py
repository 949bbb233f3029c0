"""Which tokens each cp rank holds, and the rectangles of the attention matrix that are not masked out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

# Queries in a block that needs a mask of its own, which bounds that mask's size.
_MASKED_QUERIES = 512


def zigzag(length: int, ranks: int, rank: int) -> list[range]:
    """An early and a late chunk of the sequence, so that causal attention costs every rank the same."""
    if ranks == 1:
        return [range(length)]
    chunk = length // (2 * ranks)
    return [range(index * chunk, (index + 1) * chunk) for index in (rank, 2 * ranks - 1 - rank)]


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


def visible_blocks(
    queries: Sequence[range], keys: Sequence[range], window: int | None, document_starts: Sequence[Sequence[int]] | None
) -> Iterator[Block]:
    """Blocks that cover each visible pair once, and in which every query sees a key."""
    end = max(span.stop for span in (*queries, *keys))
    documents = [(slice(None), range(end))]
    if document_starts is not None:
        documents = [
            (slice(row, row + 1), range(*edges))
            for row, starts in enumerate(document_starts)
            for edges in pairwise([*starts, end])
        ]
    for (rows, document), (query_span, query_shift), (key_span, key_shift) in product(
        documents, _with_shifts(queries), _with_shifts(keys)
    ):
        for q, k in _rectangles(_common(query_span, document), _common(key_span, document), window or end):
            ahead = q.start - k.start
            yield Block(
                rows,
                slice(q.start + query_shift, q.stop + query_shift),
                slice(k.start + key_shift, k.stop + key_shift),
                nearest=-ahead if k[-1] > q.start else None,
                furthest=window - 1 - ahead if window and q[-1] - k.start >= window else None,
            )


def _rectangles(queries: range, keys: range, window: int) -> Iterator[tuple[range, range]]:
    if not keys:
        return
    queries = _common(queries, range(keys.start, keys[-1] + window))
    if not queries:
        return
    step = _MASKED_QUERIES if queries[-1] - keys.start >= window else len(queries)
    for start in range(0, len(queries), step):
        part = queries[start : start + step]
        yield part, _common(keys, range(part.start - window + 1, part.stop))


def _with_shifts(spans: Sequence[range]) -> list[tuple[range, int]]:
    """Each span, with what turns its positions into local indices."""
    return [(span, at - span.start) for span, at in zip(spans, accumulate(map(len, spans), initial=0), strict=False)]


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
