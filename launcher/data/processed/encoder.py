"""What each task does to a row: read it, check it before launch, and turn it into the model's arguments."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import RandomState

from launcher.config.schema import Config
from launcher.config.schema.data import SourceConfig
from launcher.data.columns import Columns, Fields, Names, is_empty
from launcher.data.dataset import Chat
from launcher.data.encoders import check_tokenizer_fits, checked_text
from launcher.data.findings import Findings
from launcher.data.processed.processor import Processor
from launcher.data.processed.records import RowRecord
from launcher.data.rows import Row, shown
from launcher.errors import RequestError

Item = dict[str, Any]
"""One sample, as the model's keyword arguments."""
PlacedRow = tuple[Row, Path]
"""With the folder from which its paths start."""
ANSWERS = ("label", "target")
"""The parts of a row that say what the model should give."""


class TaskEncoder:
    usual: Names
    """The columns for each part of a row."""
    parts: tuple[str, ...] = ("tokenizer",)
    """Those of the processor that it needs."""
    keys: tuple[str, ...] = ("long_rows",)
    """The keys of `data` that it reads, among those that only some tasks do."""
    attached = ""
    """What its rows' files are, if they have any."""

    def __init__(self, config: Config, source: SourceConfig) -> None:
        from launcher.models.architecture import load_architecture  # Late: cached text needs no torch.

        self.config, self.source = config, source
        self.architecture = load_architecture(config.model)
        sides = (self.architecture.get_text_config(**{side: True}) for side in ("encoder", "decoder"))
        self.vocab_size = max(getattr(side, "vocab_size", 0) or 0 for side in sides) or 2**31
        """From the config, since the model is built only once there is a row to trace it on."""
        self.seq_len = config.data.seq_len
        self.findings = Findings()
        self.columns = Columns(self.usual, source, self.findings, fixed=ANSWERS)
        self.processor = Processor(config.model, config.data.processor, self.parts)

    def identity(self) -> object:
        """All that the records depend on, apart from the rows."""
        settings = [self.columns.chosen, self.seq_len, self.config.data.long_rows]
        return [type(self).__name__, settings, self.processor.identity(), self.vocab_size]

    def drawing(self) -> object:
        """All that an item depends on, apart from its record and its random numbers."""
        return [type(self).__name__, self.processor.settings()]

    def header(self) -> tuple[str, ...]:
        """A table's header has one of these."""
        return header_of(self.columns)

    def records(self, rows: Iterable[PlacedRow]) -> Iterator[RowRecord]:
        for row, folder in rows:
            fields = self.columns.of(row)
            record = self.read(fields, folder)
            fields.note_unused()
            yield record

    def read(self, fields: Fields, folder: Path) -> RowRecord:
        raise NotImplementedError

    def measure(self, record: RowRecord) -> None:
        """Finish a record whose attachments have been read. Several threads call this at once."""

    def finish(self) -> None:
        self.columns.check_all_seen()

    def notes(self) -> Iterable[str]:
        """What only all the training rows together can show."""
        return ()

    def hints(self) -> list[str]:
        return []

    def chat(self) -> Chat | None:
        return None

    def item(self, record: RowRecord, random: RandomState, is_training: bool) -> Item:
        """Several threads call this at once."""
        item = {name: np.array(values) for name, values in record.values.items()}
        return item | {"attention_mask": np.ones_like(item["input_ids"])}

    def tokenised(self, record: RowRecord, **texts: Any) -> Any:
        """With the tokenizer's own special tokens, which a truncated text keeps."""
        tokenizer = self.processor.loaded
        encoded = tokenizer(**texts, return_attention_mask=False, verbose=False)
        if len(encoded["input_ids"]) > self.seq_len:
            self.note_long(record)
            encoded = tokenizer(**texts, return_attention_mask=False, truncation=True, max_length=self.seq_len)
        self.check_fits(encoded["input_ids"], record)
        return encoded

    def note_long(self, record: RowRecord) -> None:
        record.is_dropped = self.config.data.long_rows == "drop"
        fate = "left out" if record.is_dropped else "truncated"
        record.notes.append((f"rows longer than data.seq_len={self.seq_len} are {fate}", ""))

    def check_fits(self, input_ids: Any, record: RowRecord) -> None:
        check_tokenizer_fits(np.asarray(input_ids), self.vocab_size, Row(record.where, None), self.processor)


def header_of(columns: Columns) -> tuple[str, ...]:
    return tuple(name for names in columns.names.values() for name in names)


def required(fields: Fields, part: str) -> Any:
    if fields.column(part) is None:
        raise _lacks(fields, part)
    return fields.take(part)


def text_of(fields: Fields, part: str) -> str:
    value = required(fields, part)
    text = checked_text(value, fields.row, f"'{fields.column(part)}'")
    if is_empty(text):
        fields.note(f"the column '{fields.column(part)}' is empty")
    return text


def _lacks(fields: Fields, part: str) -> RequestError:
    row, wanted = fields.row, (*fields.names(part), part)[0]
    if not isinstance(row.value, Mapping):
        fix = "give rows with named columns, in JSON Lines, CSV or Parquet"
        return row.error(f"{shown(row.value)} has no column '{wanted}'", fix)
    cause = f"no column '{wanted}' among {shown(list(row.value), 200)}"
    return row.error(cause, f"name yours with data.columns.{part}=NAME")
