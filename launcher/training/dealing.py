"""Which rank runs which samples of a global batch.

A step lasts as long as its slowest rank. The loss is a sum over the batch, so the samples may be dealt out by length.
"""

import heapq

import numpy as np

from launcher.data import Dataset
from launcher.data.arrays import Ints

# Each rank looks up the lengths of all the samples that it is dealt from. More ranks would even out little more.
_MOST_RANKS = 16


class Dealer:
    """Neighbouring data ranks pool their samples. Each works out the same deal, so nothing is sent."""

    def __init__(self, dataset: Dataset, rows: range, global_batch: int, micro_batch: int, pads: bool) -> None:
        """`rows` are this rank's share before the deal. With `pads`, a microbatch's rows are padded to its longest."""
        self._dataset, self._micro_batch, self._pads = dataset, micro_batch, pads
        pool = _MOST_RANKS * len(rows)
        first = rows.start // pool * pool
        self._pool = np.arange(first, min(first + pool, global_batch))
        self._ranks = len(self._pool) // len(rows)
        self._rank_in_pool = (rows.start - first) // len(rows)

    def rows_at(self, place: int) -> Ints:
        """This rank's places in the global batch that starts at `place` of the stream, microbatch after microbatch."""
        lengths = self._dataset.lengths_at(place + self._pool)
        return self._pool[deal(lengths, self._ranks, self._micro_batch, self._pads)[self._rank_in_pool]]


def deal(lengths: Ints, ranks: int, micro_batch: int, pads: bool) -> Ints:
    """[ranks, samples of each]: indices into `lengths`. If all lengths are equal, the order is kept."""
    if (lengths == lengths[0]).all():
        return np.arange(len(lengths)).reshape(ranks, -1)
    if pads:
        microbatches = _largest_first(lengths).reshape(-1, micro_batch)
        work = lengths[microbatches].max(axis=1)
    else:
        microbatches = _even_microbatches(lengths, micro_batch)
        work = lengths[microbatches].sum(axis=1)
    return microbatches[_in_rounds(work, ranks)].reshape(ranks, -1)


def _even_microbatches(lengths: Ints, size: int) -> Ints:
    """[microbatches, size]. From the longest down, a sample goes to the emptiest microbatch that has a place."""
    microbatches: list[list[int]] = [[] for _ in range(len(lengths) // size)]
    unfilled = [(0, number) for number in range(len(microbatches))]
    for sample in _largest_first(lengths).tolist():
        tokens, number = heapq.heappop(unfilled)
        microbatches[number].append(sample)
        if len(microbatches[number]) < size:
            heapq.heappush(unfilled, (tokens + int(lengths[sample]), number))
    return np.array(microbatches)


def _in_rounds(work: Ints, ranks: int) -> Ints:
    """[ranks, microbatches of each]. In each round, the largest that is left goes to the rank that has least.

    A round's microbatches are thus of similar size, which matters where ranks meet in every one, as under sharding.
    """
    rounds = _largest_first(work).reshape(-1, ranks)
    shares, totals = np.empty_like(rounds), np.zeros(ranks, np.int64)
    for dealt, microbatches in zip(shares, rounds, strict=True):
        dealt[np.argsort(totals, kind="stable")] = microbatches
        totals += work[dealt]
    return shares.T


def _largest_first(values: Ints) -> Ints:
    return np.argsort(-values, kind="stable")
