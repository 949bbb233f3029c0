"""Processed rows as a source of samples."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from launcher.data.dataset import SourceReport
from launcher.data.keywords import KeywordSource
from launcher.data.processed.rows import ProcessedRows
from launcher.models.named_inputs import NamedInputs
from launcher.tables import plural


class ProcessedSource(KeywordSource):
    _rows: ProcessedRows

    def __init__(self, rows: ProcessedRows, unused: Sequence[str] = ()) -> None:
        """`unused` are notes on the keys that it does not read."""
        self.encoder = encoder = rows.encoder
        config = encoder.config
        lengths = rows.records.lengths().tolist() if config.data.pack else None
        super().__init__(rows, config, str(config.model.task), lengths)
        self.records, self.fingerprint, self.chat = rows.records, rows.fingerprint, rows.chat
        sizes = [plural(len(rows), "row"), f"{plural(len(self), 'sample')} an epoch"]
        if encoder.attached:
            sizes.insert(1, plural(rows.records.facts["attachments"], encoder.attached))
        self.report = SourceReport(rows.name, ", ".join(sizes), [*rows.notes, *unused], encoder.hints())

    def example(self) -> NamedInputs:
        return self.row(self.records.facts["extremes"]["example"], 0)

    def decode_together(self, places: Sequence[tuple[int, int]]) -> None:
        """Before `documents` is called with each sample and epoch."""
        if self._starts is not None:
            places = [(row, epoch) for sample, epoch in places for row in range(*self._starts[sample : sample + 2])]
        self._rows.decode_together(places)

    def for_validation(self) -> Self:
        fixed = copy.copy(self)
        fixed._rows = self._rows.for_validation()  # noqa: SLF001
        return fixed

    def note_shared_rows(self, training: Sequence[Self]) -> None:
        is_shared = np.zeros(len(self.records), bool)
        for source in training:
            is_shared |= np.isin(self.records.digests(), source.records.digests())
        if is_shared.any():
            count = f"{is_shared.sum():,} of {plural(len(is_shared), 'validation row')}"
            first = self.records.read(int(is_shared.argmax())).where
            self.report = self.report.with_warning(f"{count} also in the training data; the first is {first}")
