"""How many of the validation rows are also in the training data."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.data.arrays import BLOCK, Ints
from launcher.data.cache import cached
from launcher.data.corpus import Corpus

_BATCH = 1 << 16


def shared_rows(held_out: Corpus, trained: Sequence[Corpus]) -> tuple[int, int]:
    """The count of rows with the same tokens, and the number of the first. Memory grows only with `held_out`."""

    def count(_: Path) -> dict[str, Any]:
        lengths = np.unique(np.concatenate([np.diff(offsets) for offsets in held_out.offset_blocks()]))
        hashes, rows = np.unique(np.concatenate(list(_hashes(held_out, lengths))), return_inverse=True)
        seen = np.zeros(len(hashes), bool)
        for corpus in trained:
            for batch in _hashes(corpus, lengths):
                nearest = np.minimum(np.searchsorted(hashes, batch), len(hashes) - 1)
                seen[nearest[hashes[nearest] == batch]] = True
        return {"shared": int(seen[rows].sum()), "first": int(seen[rows].argmax()) + 1}

    key = ["overlap", held_out.fingerprint, [corpus.fingerprint for corpus in trained]]
    _, facts = cached(held_out.folder.parent, key, count)
    return facts["shared"], facts["first"]


def _hashes(corpus: Corpus, lengths: Ints) -> Iterator[NDArray[np.uint64]]:
    """Of the rows that have one of `lengths`."""
    hashes = (_hash(corpus, start, stop) for start, stop in _rows_of(corpus, lengths))
    while len(batch := np.fromiter(islice(hashes, _BATCH), np.uint64)):
        yield batch


def _rows_of(corpus: Corpus, lengths: Ints) -> Iterator[tuple[int, int]]:
    for offsets in corpus.offset_blocks():
        rows = np.flatnonzero(np.isin(np.diff(offsets), lengths))
        yield from zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)


def _hash(corpus: Corpus, start: int, stop: int) -> int:
    content = xxhash.xxh3_64()
    for at in range(start, stop, BLOCK):
        content.update(corpus.tokens.read(at, min(at + BLOCK, stop)).data)
    return content.intdigest()
