"""`data.packing=best_fit`: a corpus's rows in the order in which packing fills its samples best."""

from bisect import bisect_left, insort
from collections.abc import Iterator

import numpy as np

from launcher.data.arrays import Ints
from launcher.data.corpus import Corpus
from launcher.data.cutting import only_rows

# Rows are sorted so many at a time. A longer run would fill the samples no better.
_ROWS_AT_ONCE = 2**14


def in_best_fit_order(corpus: Corpus, seq_len: int, vocab_size: int) -> Corpus:
    """A cached copy. Packed in order, it gives the samples of best-fit decreasing."""

    def numbers() -> Iterator[int]:
        for first in range(0, len(corpus), _ROWS_AT_ONCE):
            lengths = np.diff(corpus.offsets.read(first, first + _ROWS_AT_ONCE + 1))
            for sample in best_fit(np.minimum(lengths, seq_len), seq_len):
                yield from (first + row for row in sample)

    return only_rows(corpus, numbers(), ["best fit", corpus.fingerprint, seq_len], vocab_size)


def best_fit(lengths: Ints, seq_len: int) -> list[list[int]]:
    """The rows of each sample. From the longest down, a row goes into the fullest sample that has room for it."""
    samples: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for row in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[row])
        if (at := bisect_left(rooms, (length, 0))) < len(rooms):
            room, sample = rooms.pop(at)
        else:
            room, sample = seq_len, len(samples)
            samples.append([])
        samples[sample].append(row)
        insort(rooms, (room - length, sample))
    return samples
