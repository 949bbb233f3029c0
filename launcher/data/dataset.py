"""The run's stream of samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.data import order
from launcher.data.arrays import Floats, Ints
from launcher.data.cache import digest
from launcher.errors import Problem, RequestError
from launcher.models.named_inputs import IGNORED as IGNORED
from launcher.models.named_inputs import NamedInputs, stacked

NO_COLUMNS: Mapping[str, Floats] = MappingProxyType({})


@dataclass(frozen=True)
class Samples:
    """Samples padded on the right to `data.seq_len`.

    Where the task is not to read a row from left to right, all that the model takes is in `inputs`. Then `input_ids`
    has no tokens, `labels` have the task's own shape, and a row that is not text has the length 1.
    """

    input_ids: Ints
    """[n, seq_len]. Padding is token 0."""
    labels: Ints
    """[n, seq_len], not shifted. -100 on padding, and on the first token of each packed document."""
    lengths: Ints
    """[n]: tokens before the padding."""
    positions: Ints | None
    """[n, seq_len], only with `data.pack`: restarts at 0 at each document, and at the padding."""
    columns: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """What the objective reads beside the tokens: each [n], or [n, seq_len] with 0 on padding."""
    inputs: list[list[NamedInputs]] | None = None
    """For rows that are more than tokens: the model's keyword arguments for each document of each row."""

    @property
    def is_text(self) -> bool:
        """Whether the rows are read from left to right, with or without images."""
        return self.input_ids.shape[1] > 0

    @staticmethod
    def of_inputs(rows: Sequence[NamedInputs], real: int) -> "Samples":
        """Of a task whose rows are not text. All after the first `real` only fill the batch."""
        lengths = np.array([row.tokens or 1 for row in rows])
        lengths[real:] = 0
        labels = stacked([row["labels"] for row in rows], IGNORED)
        return Samples(np.zeros((len(rows), 0), np.int64), labels, lengths, None, inputs=[[row] for row in rows])

    def rows(self, chosen: slice | Ints) -> "Samples":
        positions = None if self.positions is None else self.positions[chosen]
        columns = {name: values[chosen] for name, values in self.columns.items()}
        inputs = self.inputs and [self.inputs[row] for row in np.arange(len(self.lengths))[chosen]]
        return Samples(self.input_ids[chosen], self.labels[chosen], self.lengths[chosen], positions, columns, inputs)


@dataclass(frozen=True)
class Chat:
    """What a server needs in order to talk to the model as it was trained."""

    template: str
    """The Jinja source that the conversations went through."""
    stop_token_ids: list[int]
    """The tokens that were learnt as the end of a reply, the most frequent first."""

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in self.template


class Tokens(NamedTuple):
    """A document, or a stretch of one."""

    input_ids: Ints
    labels: Ints
    columns: Mapping[str, Floats] = NO_COLUMNS
    """The objective's numbers: each [] or [tokens]."""
    inputs: NamedInputs | None = None
    """The model's keyword arguments, where they are more than the tokens."""

    def cut(self, length: int) -> "Tokens":
        columns = {name: values[:length] if values.ndim else values for name, values in self.columns.items()}
        return Tokens(self.input_ids[:length], self.labels[:length], columns)


class SourceReport(NamedTuple):
    """What to tell the user about one source."""

    name: str
    sizes: str
    warnings: Sequence[str] = ()
    """Each thing that was dropped, changed or left out."""
    hints: Sequence[str] = ()

    def with_warning(self, warning: str) -> "SourceReport":
        return self._replace(warnings=[*self.warnings, warning])

    def named(self, lines: Sequence[str]) -> list[str]:
        return [f"{self.name}: {line}" for line in lines]


class DataSource(Protocol):
    """One epoch's samples, in the order of their files."""

    fingerprint: str
    report: SourceReport
    chat: Chat | None

    def __len__(self) -> int: ...

    def documents(self, sample: int, epoch: int) -> list[Tokens]:
        """What the sample holds: one document, those that are packed into one row, or the two rows of a pair.

        No row has more than `seq_len` tokens.
        """
        ...


class Dataset:
    """A stream of samples. What stands at a place depends on the data, the seed and that place alone."""

    chat: Chat | None = None
    """None unless some source holds conversations that went through a chat template."""
    sources: Sequence[DataSource] = ()
    rows_per_sample = 1
    """2 where a sample is a preference pair."""

    def __init__(
        self,
        sources: Sequence[DataSource],
        *,
        seq_len: int,
        pack: bool,
        seed: int | None,
        weights: Sequence[float] = (1.0,),
        endless: bool = True,
    ) -> None:
        self.sources, self._weights, self._endless = sources, weights, endless
        self._seq_len, self._pack, self._seed = seq_len, pack, seed
        shares = [round(weight / sum(weights), 12) for weight in weights]
        self.fingerprint = digest([[source.fingerprint for source in sources], shares, seq_len, pack, seed])
        """Equal for equal streams, wherever their files lie."""
        self.reports = [source.report for source in sources]
        self.chat = _main_chat(sources, weights)
        firsts = [source.documents(0, epoch=0) for source in sources]
        self.rows_per_sample = 1 if pack else len(firsts[0])
        self._has_inputs = any(first[0].inputs is not None for first in firsts)
        self._filler = None if len(firsts[0][0].input_ids) else firsts[0][0].inputs
        """What an empty row holds where the rows are not text, since the model must have something to run on."""
        self._column_shapes = _column_shapes(sources, [first[0] for first in firsts], seq_len)

    @property
    def notes(self) -> list[str]:
        """All that there is to tell the user: of each source, its sizes, its warnings and then its hints."""
        return [line for each in self.reports for line in each.named([each.sizes, *each.warnings, *each.hints])]

    @property
    def warnings(self) -> list[str]:
        """A line for each thing that was dropped, changed or left out."""
        return [line for report in self.reports for line in report.named(report.warnings)]

    def __len__(self) -> int:
        """Samples in an epoch; for a mixture, in an epoch of every source."""
        return sum(map(len, self.sources))

    def take(self, start: int, count: int) -> Samples:
        """Samples `start` to `start + count - 1`. Unless the stream is endless, those past its end are empty.

        A pair gives two rows: the chosen one, and then the rejected one.

        Any thread may call this, one at a time, unless the rows come from `data._target_`, which seeds the global
        generators.
        """
        return self.take_at(np.arange(start, start + count))

    def take_at(self, places: Ints) -> Samples:
        """As `take`, for any places of the stream."""
        found = self._documents(places)
        if self._filler is not None:
            real = [one.inputs for documents in found for one in documents if one.inputs is not None]
            return Samples.of_inputs(real + [self._filler] * (len(places) - len(real)), len(real))
        if self.rows_per_sample > 1:
            found = [documents[row : row + 1] for documents in found for row in range(self.rows_per_sample)]
        return padded_samples(found, self._seq_len, self._pack, self._column_shapes, self._has_inputs)

    @property
    def knows_lengths(self) -> bool:
        """Whether `lengths_at` works: each source must have a `length` that is far cheaper than its `documents`."""
        wholes = [getattr(source, "whole", source) for source in self.sources]
        return bool(wholes) and all(hasattr(whole, "length") for whole in wholes)

    def lengths_at(self, places: Ints) -> Ints:
        """The tokens of each sample, in all its rows."""
        lengths = np.zeros(len(places), np.int64)
        for source, wanted in self._find(places):
            for slot, (index, _) in wanted.items():
                lengths[slot] = source.length(index)  # type: ignore[attr-defined]
        return lengths

    def _documents(self, places: Ints) -> list[list[Tokens]]:
        """Those of each sample. A sample past the end has none."""
        found: list[list[Tokens]] = [[] for _ in places]
        for source, wanted in self._find(places):
            if hasattr(source, "decode_together"):  # It has workers.
                source.decode_together(list(wanted.values()))
            for slot, (index, epoch) in wanted.items():
                found[slot] = source.documents(index, epoch)
        return found

    def _find(self, places: Ints) -> Iterator[tuple[DataSource, dict[int, tuple[int, int]]]]:
        """Each source, with its sample and its epoch for each slot of `places` that it fills."""
        numbers, own_places = order.blend(places, self._weights)
        for number, source in enumerate(self.sources):
            slots = np.flatnonzero(numbers == number)
            epochs, indices = np.divmod(own_places[slots], len(source))
            if self._seed is not None:
                indices = order.shuffled(indices, epochs, len(source), f"{self._seed}/{number}")
            drawn = zip(slots.tolist(), indices.tolist(), epochs.tolist(), strict=True)
            yield source, {slot: (index, epoch) for slot, index, epoch in drawn if self._endless or not epoch}


def padded_samples(
    rows: Sequence[list[Tokens]], seq_len: int, pack: bool, columns: Mapping[str, tuple[int, ...]], has_inputs: bool
) -> Samples:
    """From the documents of each row. `columns` has the shape of each for one row."""
    samples = Samples(
        input_ids=np.zeros((len(rows), seq_len), np.int64),
        labels=np.full((len(rows), seq_len), IGNORED, np.int64),
        lengths=np.zeros(len(rows), np.int64),
        positions=np.zeros((len(rows), seq_len), np.int64) if pack else None,
        columns={name: np.zeros((len(rows), *shape), np.float32) for name, shape in columns.items()},
        inputs=[[] for _ in rows] if has_inputs else None,
    )
    for slot, documents in enumerate(rows):
        _fill(samples, slot, documents)
    return samples


def _column_shapes(sources: Sequence[DataSource], rows: list[Tokens], seq_len: int) -> dict[str, tuple[int, ...]]:
    """Of one row, given a row of each source."""
    for source, row in zip(sources, rows, strict=True):
        for name, values in row.columns.items():
            if values.ndim != rows[0].columns[name].ndim:
                both = f"{sources[0].report.name} and {source.report.name}"
                cause = f"of {both}, one has a number for each row in '{name}', and the other a list"
                raise RequestError(Problem("data.mixture", cause, "write it alike in all rows"))
    return {name: (seq_len,) if values.ndim else () for name, values in rows[0].columns.items()}


def _main_chat(sources: Sequence[DataSource], weights: Sequence[float]) -> Chat | None:
    """A model is served with one template: the one that has the largest share of the samples."""
    chats = [(source.chat, weight) for source, weight in zip(sources, weights, strict=True) if source.chat]
    if not chats:
        return None
    shares: dict[str, float] = {}
    for chat, weight in chats:
        shares[chat.template] = shares.get(chat.template, 0) + weight
    template = max(shares, key=shares.__getitem__)
    stops = [token for chat, _ in chats if chat.template == template for token in chat.stop_token_ids]
    return Chat(template, list(dict.fromkeys(stops)))


def _fill(samples: Samples, slot: int, documents: list[Tokens]) -> None:
    end = 0
    for input_ids, labels, columns, inputs in documents:
        if samples.inputs is not None:
            samples.inputs[slot].append(inputs or NamedInputs("a row", {"input_ids": input_ids, "labels": labels}))
        start, end = end, end + len(input_ids)
        samples.input_ids[slot, start:end] = input_ids
        samples.labels[slot, start:end] = labels
        for name, values in columns.items():
            samples.columns[name][(slot, slice(start, end)) if values.ndim else slot] = values
        if samples.positions is not None:
            samples.positions[slot, start:end] = np.arange(end - start)
            samples.labels[slot, start] = IGNORED
    samples.lengths[slot] = end
    if samples.positions is not None:
        samples.positions[slot, end:] = np.arange(samples.positions.shape[1] - end)
