"""Preference pairs as samples. In a corpus each chosen row is followed by its rejected one."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from launcher.data.cache import cached
from launcher.data.corpus import NEVER, Corpus, first_target
from launcher.data.cutting import CorpusSamples, only_rows
from launcher.data.dataset import Tokens
from launcher.errors import Problem, RequestError
from launcher.tables import plural


class PairSamples(CorpusSamples):
    """A `DataSource` whose sample is two rows. They are dropped together, so every sample has something to compare."""

    def __init__(self, corpus: Corpus, name: str, seq_len: int, drop_long: bool, vocab_size: int) -> None:
        if not len(corpus):
            cause = "; ".join(["there is no pair in it to train on", *corpus.notes])
            raise RequestError(Problem(name, cause, "give pairs whose two answers differ"))

        def fates() -> Iterator[tuple[str, int]]:
            for number in range(len(corpus) // 2):
                pair = [corpus.row(2 * number), corpus.row(2 * number + 1)]
                yield _fate(pair, seq_len, drop_long), max(len(row.input_ids) for row in pair)

        def count(_: Path) -> dict[str, Any]:
            counts: Counter[str] = Counter()
            for fate, length in fates():
                counts[fate] += 1
                counts["longest"] = max(counts["longest"], length)
            return counts

        key = [corpus.fingerprint, seq_len, drop_long]
        counts = Counter(cached(corpus.folder.parent, ["pair counts", *key], count)[1])
        if not counts["whole"] + counts["truncated"]:
            what = f"fits in {seq_len} tokens" if drop_long else f"has answers to compare in its first {seq_len} tokens"
            fix = f"raise it; the longest row has {counts['longest']} tokens"
            raise RequestError(Problem("data.seq_len", f"no pair of {name} {what}", fix))
        kept = corpus
        if counts["long"] or counts["incomparable"]:
            pairs = (number for number, (fate, _) in enumerate(fates()) if fate in ("whole", "truncated"))
            rows = (2 * number + side for number in pairs for side in (0, 1))
            kept = only_rows(corpus, rows, ["comparable pairs", *key], vocab_size)
        self._changes = list(_changes(counts, len(corpus) // 2, seq_len))
        super().__init__(kept, name, seq_len, pack=False)
        self.fingerprint = f"pairs:{kept.fingerprint}"

    def __len__(self) -> int:
        return len(self.corpus) // 2

    def length(self, sample: int) -> int:
        return super().length(2 * sample) + super().length(2 * sample + 1)

    def documents(self, sample: int, epoch: int) -> list[Tokens]:
        return [self.corpus.row(2 * sample + side, self._seq_len) for side in (0, 1)]

    def _losses(self, counts: dict[str, int]) -> Iterator[str]:
        return iter(self._changes)

    def _hints(self, counts: dict[str, int]) -> Iterator[str]:
        return iter(())

    def _rows(self) -> str:
        return plural(len(self), "pair")


def why_incomparable(chosen: Tokens, rejected: Tokens) -> str | None:
    for side, row in (("chosen", chosen), ("rejected", rejected)):
        if first_target(row.labels) == NEVER:
            return f"'{side}' has no token to score"
    return "both rows have the same tokens" if np.array_equal(chosen.input_ids, rejected.input_ids) else None


def _fate(pair: list[Tokens], seq_len: int, drop_long: bool) -> str:
    if all(len(row.input_ids) <= seq_len for row in pair):
        return "whole"
    if drop_long:
        return "long"
    return "incomparable" if why_incomparable(*(row.cut(seq_len) for row in pair)) else "truncated"


def _changes(counts: Counter[str], pairs: int, seq_len: int) -> Iterator[str]:
    changes = {
        "truncated": f"truncated to data.seq_len={seq_len}",
        "long": f"dropped as longer than data.seq_len={seq_len}",
        "incomparable": f"dropped, with nothing to compare once truncated to data.seq_len={seq_len}",
    }
    for fate, change in changes.items():
        if counts[fate]:
            yield f"{counts[fate]:,} of {plural(pairs, 'pair')} {change}; the longest row has {counts['longest']:,}"
