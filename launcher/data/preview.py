"""The first samples as text, and the figures of each source: what `launch data` shows."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.data.arrays import BLOCK
from launcher.data.corpus import Corpus
from launcher.data.cutting import CorpusSamples
from launcher.data.dataset import IGNORED, Dataset
from launcher.data.holdout import SourcePart
from launcher.data.preferences import SIDES
from launcher.data.processed.classes import class_names
from launcher.data.processed.source import ProcessedSource
from launcher.data.task import with_task
from launcher.data.tokenizer import Tokenizer
from launcher.errors import RequestError
from launcher.models.named_inputs import NamedInputs
from launcher.models.tasks import described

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
    rows: Sequence[NamedInputs] = ()
    """The model's keyword arguments for each of its rows, where those are more than tokens."""
    targets: list[str] | None = None
    """What is learnt, where that is not a part of the text: a class, or what a decoder is to write."""

    def text(self) -> str:
        return self.decode(self.input_ids)

    def inputs(self) -> list[dict[str, Any]]:
        """Of each row: where it is, and the shape of each array."""
        return [
            {"row": row.where, "shapes": {name: list(np.shape(one)) for name, one in row.items()}} for row in self.rows
        ]

    def learnt(self) -> list[str]:
        if self.targets is not None:
            return self.targets
        runs = groupby(self.labels, lambda label: label != IGNORED)
        return [self.decode(list(run)) for has_label, run in runs if has_label]

    def stretches(self) -> list[tuple[str, bool]]:
        """The text in order, each stretch with whether it has labels."""
        if self.targets is not None:
            return [(self.text(), False)]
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
    config = with_task(config)
    decode, samples = _decoder(config), []
    for place in range(min(count, len(dataset))):
        taken = dataset.take(place, 1)
        if taken.inputs and not taken.is_text:
            samples.append(_of_inputs(config, taken.inputs[0][0], decode, place + 1))
            continue
        for row, length in enumerate(taken.lengths):
            input_ids, labels = taken.input_ids[row, :length].tolist(), taken.labels[row, :length].tolist()
            side = SIDES[row] if dataset.rows_per_sample == 2 else None
            columns = {
                name: (values[row, :length] if values.ndim == 2 else values[row]).tolist()
                for name, values in taken.columns.items()
            }
            inputs = taken.inputs[row] if taken.inputs else ()
            samples.append(Sample(input_ids, labels, decode, place + 1, side, columns, inputs))
    return samples


def _of_inputs(config: Config, row: NamedInputs, decode: Decode, number: int) -> Sample:
    task, labels = config.model.task, np.ravel(row["labels"]).tolist()
    input_ids = row["input_ids"].tolist() if row.tokens else []
    sample = Sample(input_ids, labels, decode, number, None, {}, [row])
    if task in (tasks.MASKED_LM, *tasks.ENCODER_DECODERS):
        return sample._replace(targets=sample.learnt())
    is_class = task in tasks.CLASSIFIERS and row["labels"].dtype.kind == "i"
    names = dict(enumerate(class_names(described(config.model)))) if is_class else {}
    shown = [names.get(label, f"{label:g}") for label in labels]
    if task == tasks.TOKEN_CLASSIFICATION:
        shown = [f"{decode([token])}: {name}" for token, name in zip(input_ids, shown, strict=False)]
    return sample._replace(targets=[name for name, label in zip(shown, labels, strict=False) if label != IGNORED])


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
        elif isinstance(whole, ProcessedSource):
            own["rows"] = len(whole.records)
            if "tokenizer" in whole.encoder.parts:
                lengths = whole.records.lengths()
                own |= {"tokens": int(lengths.sum()), "lengths": _quantiles(Counter(lengths.tolist()))}
        found.append(own)
    return found


def _row_lengths(corpus: Corpus) -> dict[str, int]:
    """In tokens, before any truncation."""
    rows: Counter[int] = Counter()
    for offsets in corpus.offset_blocks():
        rows.update(np.diff(offsets).tolist())
    return _quantiles(rows)


def _quantiles(rows: Counter[int]) -> dict[str, int]:
    lengths = sorted(rows)
    up_to = np.cumsum([rows[length] for length in lengths])
    return {name: lengths[np.searchsorted(up_to, share * up_to[-1])] for name, share in _QUANTILES.items()}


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
