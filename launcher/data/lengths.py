"""How long a corpus's rows are, and how much of them is learnt. Only `launch data` spends the time on this."""

from collections import Counter

import numpy as np

from launcher.data.arrays import BLOCK
from launcher.data.corpus import Corpus
from launcher.data.dataset import IGNORED

_QUANTILES = {"shortest": 0.0, "median": 0.5, "p95": 0.95, "longest": 1.0}


def row_lengths(corpus: Corpus) -> dict[str, int]:
    """In tokens, before any truncation."""
    rows: Counter[int] = Counter()
    for _, offsets in corpus.offsets.blocks(overlap=1):
        rows.update(np.diff(offsets).tolist())
    lengths = sorted(rows)
    up_to = np.cumsum([rows[length] for length in lengths])
    return {name: lengths[np.searchsorted(up_to, share * len(corpus))] for name, share in _QUANTILES.items()}


def learnt_tokens(corpus: Corpus, seq_len: int) -> int | None:
    """The tokens that an epoch predicts, or None where every token has a label."""
    if corpus.first_targets is None:
        return None
    count = 0
    for _, offsets in corpus.offsets.blocks(overlap=1):
        for start in range(offsets[0], offsets[-1], BLOCK):
            labels = corpus.read(start, min(start + BLOCK, offsets[-1])).labels
            labelled = start + np.flatnonzero(labels != IGNORED)
            in_row = labelled - offsets[np.searchsorted(offsets, labelled, side="right") - 1]
            count += int(((in_row > 0) & (in_row < seq_len)).sum())
    return count
