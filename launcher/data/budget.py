"""How many samples of the stream hold a budget of tokens."""

import math

import numpy as np

from launcher.data.arrays import Ints
from launcher.data.dataset import Dataset

# Reading this much takes a few seconds. Reading all of a long run's samples would take hours.
_MOST_SAMPLES, _MOST_TOKENS = 2**15, 2**27
_BLOCK = 32


def samples_holding(dataset: Dataset, tokens: int, seq_len: int) -> int:
    """The fewest samples, from the first, that hold `tokens` without their padding.

    The first ones are counted. For the rest of a long run, the mean length of as many again is used.
    """
    blocks = max(1, min(_MOST_SAMPLES, _MOST_TOKENS // seq_len) // _BLOCK)
    counted, read = blocks * _BLOCK, 0
    for first in range(0, counted, _BLOCK):
        totals = read + np.cumsum(_lengths(dataset, first))
        if totals[-1] >= tokens:
            return first + int(np.searchsorted(totals, tokens)) + 1
        read = int(totals[-1])
    # Spread over the rest of the run, since data that is not shuffled may be sorted by length.
    rest = (tokens - read) * counted // read
    places = np.linspace(counted, counted + rest, min(blocks, rest // _BLOCK + 1), endpoint=False, dtype=np.int64)
    mean = np.mean([_lengths(dataset, place) for place in places.tolist()])
    return counted + math.ceil((tokens - read) / mean)


def _lengths(dataset: Dataset, first: int) -> Ints:
    """Of a block of samples, each of which may have several rows."""
    return dataset.take(first, _BLOCK).lengths.reshape(_BLOCK, -1).sum(axis=1)
