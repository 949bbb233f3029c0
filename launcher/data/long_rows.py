"""A corpus without the rows that would have to be truncated."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from launcher.data.cache import cached
from launcher.data.corpus import Corpus, EncodedRow, write_corpus
from launcher.errors import Problem, RequestError
from launcher.tables import plural


def without_long_rows(corpus: Corpus, name: str, seq_len: int, vocab_size: int) -> Corpus:
    """A copy in the cache, with the fingerprint of a file that never had them."""
    dropped, shortest, longest = 0, len(corpus.tokens), 0
    for _, offsets in corpus.offsets.blocks(overlap=1):
        lengths = np.diff(offsets)
        dropped += int((lengths > seq_len).sum())
        shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
    if not dropped:
        return corpus
    if dropped == len(corpus):
        cause = f"every row of {name} is longer than {seq_len} tokens, and data.long_rows=drop leaves none"
        raise RequestError(Problem("data.seq_len", cause, f"raise it; the rows have {shortest} to {longest} tokens"))

    def copy(folder: Path) -> dict[str, Any]:
        return write_corpus(folder, _short_rows(corpus, seq_len), corpus.shape, vocab_size)

    kept = Corpus(*cached(corpus.folder.parent, ["short rows", corpus.fingerprint, seq_len, vocab_size], copy))
    kept.skipped, kept.files, kept.chat = corpus.skipped, corpus.files, corpus.chat
    count = f"{dropped:,} of {plural(len(corpus), 'row')}"
    kept.notes = [*corpus.notes, f"{count} dropped as longer than data.seq_len={seq_len}; the longest has {longest:,}"]
    return kept


def _short_rows(corpus: Corpus, seq_len: int) -> Iterator[EncodedRow]:
    for _, offsets in corpus.offsets.blocks(overlap=1):
        for start, stop in pairwise(offsets.tolist()):
            if stop - start <= seq_len:
                yield EncodedRow(*corpus.read(start, stop))
