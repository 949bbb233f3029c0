"""A corpus cut into samples of `seq_len` tokens at most."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from launcher.data.arrays import DiskArray, Ints
from launcher.data.cache import cached
from launcher.data.corpus import Corpus, EncodedRow, write_corpus
from launcher.data.dataset import SourceReport, Tokens
from launcher.errors import Problem, RequestError
from launcher.tables import plural


class CorpusSamples:
    """A `DataSource` in which sample i lies between tokens `starts[i]` and `starts[i + 1]` of the corpus."""

    def __init__(self, corpus: Corpus, name: str, seq_len: int, pack: bool) -> None:
        self.corpus, self._seq_len, self._pack = corpus, seq_len, pack
        key = [corpus.fingerprint, corpus.shape, seq_len, pack]
        folder, counts = cached(corpus.folder.parent, key, self._write_starts)
        self._starts = DiskArray.of_file(folder / "starts", "<i8")
        self._has_idle_documents = corpus.shape == "documents" and not pack and counts["idle"] > 0
        self.fingerprint = f"{corpus.shape}:{corpus.fingerprint}"
        self.chat = corpus.chat
        self._check_for_targets(name, counts)
        warnings = [*corpus.notes, *self._losses(counts)]
        self.report = SourceReport(name, self._sizes(counts), warnings, list(self._hints(counts)))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def length(self, sample: int) -> int:
        start, stop = self._bounds(sample)
        return stop - start

    def documents(self, sample: int, epoch: int) -> list[Tokens]:
        if self.corpus.shape == "rows" and not self._pack:
            return [self.corpus.row(sample, self._seq_len)]
        start, stop = self._bounds(sample)
        input_ids, labels, *_ = self.corpus.read(start, stop)
        if not self._pack:
            return [Tokens(input_ids, labels)]
        offsets = self.corpus.offsets
        first = bisect_right(offsets, start)
        inner = offsets.read(first, bisect_left(offsets, stop, first)) - start
        edges = np.unique([0, *inner, stop - start])
        return [Tokens(input_ids[left:right], labels[left:right]) for left, right in pairwise(edges)]

    def _bounds(self, sample: int) -> tuple[int, int]:
        start, stop = self._starts.read(sample, sample + 2).tolist()
        if self._has_idle_documents:  # A document of one token starts no sample, and is no part of the one before.
            stop = min(stop, self.corpus.offsets[bisect_right(self.corpus.offsets, start)])
        return start, min(stop, start + self._seq_len)

    def _write_starts(self, folder: Path) -> dict[str, Any]:
        with (folder / "starts").open("wb") as file:
            for starts in self._find_starts():
                file.write(starts.astype("<i8").tobytes())
        return self._count_rows()

    def _find_starts(self) -> Iterator[Ints]:
        """The start of every sample, and then the end of the last."""
        total = len(self.corpus.tokens)
        if self.corpus.shape == "rows" and self._pack:
            yield from self._packed_rows()
        elif self.corpus.shape == "rows":
            yield from (offsets[:-1] for offsets in self.corpus.offset_blocks())
        elif self.corpus.shape == "stream" or self._pack:
            yield from self._windows(0, total)
        else:
            for start, stop in self.corpus.bounds():
                yield from self._windows(start, stop)
        yield np.array([total])

    def _windows(self, start: int, stop: int) -> Iterator[Ints]:
        """A last window of one token would predict nothing, and is left out."""
        stride = self._seq_len << 16
        for first in range(start, stop - 1, stride):
            yield np.arange(first, min(first + stride, stop - 1), self._seq_len)

    def _packed_rows(self) -> Iterator[Ints]:
        """Rows keep their order, and one that does not fit opens the next sample."""
        full_at = 0
        for offsets in self.corpus.offset_blocks():
            starts = []
            for start, stop in pairwise(offsets.tolist()):
                if stop > full_at:
                    starts.append(start)
                    full_at = start + self._seq_len
            yield np.array(starts, np.int64)

    def _count_rows(self) -> dict[str, int]:
        counts = dict.fromkeys(["truncated", "lost_tokens", "longest", "idle", "idle_by_truncation"], 0)
        first_targets = self.corpus.first_targets
        for start, offsets in self.corpus.offsets.blocks(overlap=1):
            lengths = np.diff(offsets)
            targets = (
                np.ones_like(lengths) if first_targets is None else first_targets.read(start, start + len(lengths))
            )
            kept = np.minimum(lengths, self._seq_len) if self.corpus.shape == "rows" else lengths
            counts["truncated"] += int((kept < lengths).sum())
            counts["lost_tokens"] += int((lengths - kept).sum())
            counts["longest"] = max(counts["longest"], int(lengths.max()))
            counts["idle"] += int((targets >= kept).sum())
            counts["idle_by_truncation"] += int(((targets >= kept) & (targets < lengths)).sum())
        return counts

    def _check_for_targets(self, name: str, counts: dict[str, int]) -> None:
        rows = len(self.corpus)
        if counts["idle"] < rows:
            return
        if counts["idle_by_truncation"]:
            cause = f"no row of {name} has a token to learn from among its first {self._seq_len}"
            fix = f"raise it; the longest row has {counts['longest']} tokens"
            raise RequestError(Problem("data.seq_len", cause, fix))
        cause = "no row has a token to learn from" if rows else "there is nothing in it to train on"
        fix = "a row needs two tokens or more, and a label or an assistant turn after the first"
        cause = "; ".join([cause, *self.corpus.notes])
        raise RequestError(Problem(name, cause, fix if rows else "name data that is not empty"))

    def _sizes(self, counts: dict[str, int]) -> str:
        files = f"{self.corpus.files:,} files, " if self.corpus.files > 1 else ""
        tokens = plural(len(self.corpus.tokens) - counts["lost_tokens"], "token")
        return f"{files}{self._rows()}, {tokens}, {plural(len(self), 'sample')} an epoch"

    def _losses(self, counts: dict[str, int]) -> Iterator[str]:
        if counts["truncated"]:
            yield (
                f"{counts['truncated']:,} of {self._rows()} truncated to data.seq_len={self._seq_len}, "
                f"losing {plural(counts['lost_tokens'], 'token')}; the longest has {counts['longest']:,}"
            )
        if counts["idle"]:
            why = f" ({counts['idle_by_truncation']:,} through truncation)" if counts["idle_by_truncation"] else ""
            yield f"{counts['idle']:,} of {self._rows()} with nothing to learn from{why}"
        if self.corpus.skipped:
            yield f"{plural(self.corpus.skipped, 'empty row')} skipped, with nothing to learn from"

    def _hints(self, counts: dict[str, int]) -> Iterator[str]:
        padding = 1 - (len(self.corpus.tokens) - counts["lost_tokens"]) / (len(self) * self._seq_len)
        if padding > 0.5 and len(self.corpus) > 1 and not self._pack:
            yield f"{padding:.0%} of the samples is padding, which data.pack=true would fill"

    def _rows(self) -> str:
        return plural(len(self.corpus), "row" if self.corpus.shape == "rows" else "document")


def without_long_rows(corpus: Corpus, name: str, seq_len: int, vocab_size: int) -> Corpus:
    """A cached copy without the rows longer than `seq_len`. Its fingerprint is that of a file that never had them."""
    dropped, shortest, longest = 0, len(corpus.tokens), 0
    for offsets in corpus.offset_blocks():
        lengths = np.diff(offsets)
        dropped += int((lengths > seq_len).sum())
        shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
    if not dropped:
        return corpus
    if dropped == len(corpus):
        cause = f"every row of {name} is longer than {seq_len} tokens, and data.long_rows=drop leaves none"
        raise RequestError(Problem("data.seq_len", cause, f"raise it; the rows have {shortest} to {longest} tokens"))
    short = (number for number, (start, stop) in enumerate(corpus.bounds()) if stop - start <= seq_len)
    kept = only_rows(corpus, short, ["short rows", corpus.fingerprint, seq_len], vocab_size)
    count = f"{dropped:,} of {plural(len(corpus), 'row')}"
    kept.notes = [*corpus.notes, f"{count} dropped as longer than data.seq_len={seq_len}; the longest has {longest:,}"]
    return kept


def only_rows(corpus: Corpus, numbers: Iterable[int], key: list[object], vocab_size: int) -> Corpus:
    """A copy with these rows, cached under `key`."""

    def copy(folder: Path) -> dict[str, Any]:
        return write_corpus(folder, (EncodedRow.of(corpus.row(number)) for number in numbers), corpus.shape, vocab_size)

    kept = Corpus(*cached(corpus.folder.parent, [*key, vocab_size], copy))
    kept.skipped, kept.files, kept.chat, kept.notes = corpus.skipped, corpus.files, corpus.chat, corpus.notes
    return kept
