"""The first samples as text, and the figures of each source: what `launch data` shows."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from launcher.config.schema import Config
from launcher.data.arrays import BLOCK
from launcher.data.corpus import Corpus
from launcher.data.cutting import CorpusSamples
from launcher.data.dataset import IGNORED, Dataset
from launcher.data.holdout import SourcePart
from launcher.data.preferences import SIDES
from launcher.data.tokenizer import Tokenizer
from launcher.errors import RequestError

Decode = Callable[[list[int]], str]

_CONTEXT_TOKENS = 4
_QUANTILES = {"shortest": 0.0, "median": 0.5, "p95": 0.95, "longest": 1.0}


class Sample(NamedTuple):
    """Without its padding."""

    input_ids: list[int]
    labels: list[int]
    decode: Decode
    number: int
    """From 1. The two rows of a pair share it."""
    side: str | None
    """In a pair, `chosen` or `rejected`."""
    columns: dict[str, float | list[float]]

    def text(self) -> str:
        return self.decode(self.input_ids)

    def learnt(self) -> list[str]:
        runs = groupby(self.labels, lambda label: label != IGNORED)
        return [self.decode(list(run)) for has_label, run in runs if has_label]

    def stretches(self) -> list[tuple[str, bool]]:
        """The text in order, each stretch with whether it has labels."""
        stretches, start = [], 0
        for has_label, run in groupby(self.labels, lambda label: label != IGNORED):
            end = start + len(list(run))
            # Decoded alone, a stretch would lose the space that some tokenizers keep in its first token.
            context = self.input_ids[max(start - _CONTEXT_TOKENS, 0) : start]
            before, both = self.decode(context), self.decode([*context, *self.input_ids[start:end]])
            text = both[len(before) :] if both.startswith(before) else self.decode(self.input_ids[start:end])
            stretches.append((text, has_label))
            start = end
        return stretches


def first_samples(config: Config, dataset: Dataset, count: int) -> list[Sample]:
    """In the order of training, and no more than an epoch has. A pair gives two."""
    decode, samples = _decoder(config), []
    for place in range(min(count, len(dataset))):
        taken = dataset.take(place, 1)
        for row, length in enumerate(taken.lengths):
            input_ids, labels = taken.input_ids[row, :length].tolist(), taken.labels[row, :length].tolist()
            side = SIDES[row] if dataset.rows_per_sample == 2 else None
            columns = {
                name: (values[row, :length] if values.ndim == 2 else values[row]).tolist()
                for name, values in taken.columns.items()
            }
            samples.append(Sample(input_ids, labels, decode, place + 1, side, columns))
    return samples


def figures(dataset: Dataset, seq_len: int) -> list[dict[str, Any]]:
    """For each source. One from `data._target_` is never read whole, so it has its count of samples alone."""
    found = []
    for source in dataset.sources:
        own: dict[str, Any] = {"name": source.report.name, "samples": len(source)}
        whole = source.whole if isinstance(source, SourcePart) and not source.is_held_out else source
        if isinstance(whole, CorpusSamples):
            corpus = whole.corpus
            own |= {"rows": len(corpus), "tokens": len(corpus.tokens), "lengths": _row_lengths(corpus)}
            own["learnt_tokens"] = _learnt_tokens(corpus, seq_len) if whole is source else None
        found.append(own)
    return found


def _row_lengths(corpus: Corpus) -> dict[str, int]:
    """In tokens, before any truncation."""
    rows: Counter[int] = Counter()
    for offsets in corpus.offset_blocks():
        rows.update(np.diff(offsets).tolist())
    lengths = sorted(rows)
    up_to = np.cumsum([rows[length] for length in lengths])
    return {name: lengths[np.searchsorted(up_to, share * len(corpus))] for name, share in _QUANTILES.items()}


def _learnt_tokens(corpus: Corpus, seq_len: int) -> int | None:
    """The tokens that an epoch predicts, or None where every token has a label."""
    if corpus.first_targets is None:
        return None
    count = 0
    for offsets in corpus.offset_blocks():
        for start in range(offsets[0], offsets[-1], BLOCK):
            labels = corpus.read(start, min(start + BLOCK, offsets[-1])).labels
            labelled = start + np.flatnonzero(labels != IGNORED)
            in_row = labelled - offsets[np.searchsorted(offsets, labelled, side="right") - 1]
            count += int(((in_row > 0) & (in_row < seq_len)).sum())
    return count


def _decoder(config: Config) -> Decode:
    """Rows of token ids need no tokenizer. Without one, they are shown as numbers."""
    with suppress(RequestError):
        tokenizer = Tokenizer(config.model)
        if tokenizer.is_bytes:
            return _as_bytes
        loaded = tokenizer.loaded
        return lambda ids: loaded.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return _as_numbers


def _as_bytes(ids: list[int]) -> str:
    return bytes(ids).decode(errors="replace") if max(ids, default=0) < 256 else _as_numbers(ids)


def _as_numbers(ids: list[int]) -> str:
    return " ".join(map(str, ids))
