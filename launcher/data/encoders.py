"""Rows of text or of token ids -> tokens."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from launcher.config.schema.data import SourceConfig
from launcher.data.arrays import Ints
from launcher.data.columns import Columns, Fields
from launcher.data.corpus import CorpusShape, EncodedRow
from launcher.data.dataset import IGNORED, Chat
from launcher.data.findings import Findings
from launcher.data.number_columns import NumberReader
from launcher.data.readers import stretches
from launcher.data.rows import MOST_ROW_CHARACTERS, Row, shown, too_long
from launcher.data.tokenizer import Tokenizer

_BATCH_CHARACTERS = 1 << 19
_BATCH_ROWS = 1024
_CONTEXT_CHARACTERS = 32
_LOSS_MASKS = {
    "completion_mask": ("completion_mask",),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
    "loss_mask": ("loss_mask", "loss_masks"),
}
_TOKEN_COLUMNS = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
} | _LOSS_MASKS


class Encoder(Protocol):
    """What one `data=KIND` makes of rows."""

    shape: CorpusShape
    columns: tuple[str, ...]
    """A row needs one of these."""
    findings: Findings

    def identity(self) -> object:
        """All that the tokens depend on, apart from the rows."""
        ...

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]: ...

    def finish(self) -> None:
        """After the last row: refuse what only all rows together can show."""
        return

    def chat(self) -> Chat | None:
        """Of the rows encoded so far."""
        return None


class TextEncoder(Encoder):
    shape: CorpusShape = "documents"

    def __init__(self, tokenizer: Tokenizer, source: SourceConfig, vocab_size: int) -> None:
        self.findings = Findings()
        self._columns = Columns({"text": ("text",)}, source, self.findings)
        self.columns = self._columns.names["text"] or ("text",)
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def identity(self) -> object:
        return ["text", self.columns, self._tokenizer.identity(), self._vocab_size]

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        for batch in self._batches(rows):
            encoded = self._tokenizer.encode([context + text for _, context, text in batch])
            for (row, context, text), ids in zip(batch, encoded, strict=True):
                if context:
                    ids = self._after(context, text, ids)
                if context or len(ids):
                    ids = self._marked(ids, opens=not context, closes=row.ends)
                    check_tokenizer_fits(ids, self._vocab_size, row, self._tokenizer)
                yield EncodedRow(ids, ends=row.ends)

    def _batches(self, rows: Iterable[Row]) -> Iterator[list[tuple[Row, str, str]]]:
        """Each row with its text, and the end of the stretch before it in the same document."""
        batch, size, context = [], 0, ""
        for row, text in self._stretches(rows):
            is_blank_document = not context and row.ends and not text.strip()
            batch.append((row, context, "" if is_blank_document else text))
            context = "" if row.ends else (context + text)[-_CONTEXT_CHARACTERS:]
            size += len(text)
            if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _stretches(self, rows: Iterable[Row]) -> Iterator[tuple[Row, str]]:
        for row in rows:
            fields = self._columns.of(row)
            value = fields.require("text")
            fields.note_unused()
            text = "" if value is None else checked_text(value, row, f"'{self.columns[0]}'")
            if not row.ends:  # The reader of a text file has cut it already.
                yield row, text
                continue
            for stretch, is_last in stretches(text):
                yield row if is_last else row._replace(ends=False), stretch

    def _after(self, context: str, text: str, ids: Ints) -> Ints:
        """Tokenised alone, a stretch could gain the space that some tokenizers put before a text."""
        (before,) = self._tokenizer.encode([context])
        return ids[len(before) :] if np.array_equal(ids[: len(before)], before) else self._tokenizer.encode([text])[0]

    def _marked(self, ids: Ints, opens: bool, closes: bool) -> Ints:
        first, last = self._tokenizer.document_marks
        if opens and first is not None and first not in ids[:1]:
            ids = np.concatenate([[first], ids])
        if closes and last is not None and last not in ids[-1:]:
            ids = np.concatenate([ids, [last]])
        return ids


class TokenEncoder(Encoder):
    shape: CorpusShape = "rows"

    def __init__(self, source: SourceConfig, vocab_size: int, numbers: tuple[str, ...] = ()) -> None:
        """`numbers` are the objective's columns."""
        self.findings = Findings()
        usual = _TOKEN_COLUMNS | {name: (name,) for name in numbers if name not in _TOKEN_COLUMNS}
        self._columns = Columns(usual, source, self.findings)
        self.columns = self._columns.names["input_ids"] or ("input_ids",)
        self._ids_column, self._numbers, self._vocab_size = self.columns[0], NumberReader(numbers), vocab_size

    def identity(self) -> object:
        return ["tokens", self._columns.chosen, self._vocab_size, *self._numbers.names]

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        return map(self._encode, rows)

    def finish(self) -> None:
        self._columns.check_all_seen()

    def _encode(self, row: Row) -> EncodedRow:
        name, fields = self._ids_column, self._columns.of(row)
        input_ids = _integers(fields.require("input_ids"), row, name)
        labels = self._per_token(input_ids, fields, "labels")
        for part in _LOSS_MASKS:
            if (mask := self._per_token(input_ids, fields, part)) is not None:
                if ((mask != 0) & (mask != 1)).any():
                    cause = f"'{fields.column(part)}' holds other values than 0 and 1"
                    raise row.error(cause, "mark with 1 what is learnt")
                labels = np.where(mask, input_ids if labels is None else labels, IGNORED)
        length = len(input_ids)
        kept: Ints | slice = slice(None)
        if (mask := self._per_token(input_ids, fields, "attention_mask")) is not None:
            kept = np.flatnonzero(mask)
            if (mask[kept] != 1).any() or (np.diff(kept) != 1).any():
                raise row.error("'attention_mask' is not one run of 1s with 0s round it", "mask only the padding")
            input_ids, labels = input_ids[kept], None if labels is None else labels[kept]
        numbers = self._numbers.read(fields, length, kept)
        fields.note_unused()
        self._check_range(input_ids, row, name)
        if labels is not None:
            self._check_range(labels[labels != IGNORED], row, "labels")
        return EncodedRow(input_ids, labels, columns=numbers)

    def _per_token(self, input_ids: Ints, fields: Fields, part: str) -> Ints | None:
        if (column := fields.column(part)) is None:
            return None
        value = fields.take_column(column)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        values = _integers(value, fields.row, column, is_mask=part != "labels")
        if len(values) != len(input_ids):
            cause = f"'{column}' has {len(values)} values and '{self._ids_column}' has {len(input_ids)}"
            raise fields.row.error(cause, "give one for each token, not shifted")
        return values

    def _check_range(self, ids: Ints, row: Row, column: str) -> None:
        if (found := first_outside(ids, self._vocab_size)) is not None:
            cause = f"token id {ids[found]} in '{column}' is outside the model's vocabulary of {self._vocab_size}"
            ignore = f", or {IGNORED} for a label to ignore" if column == "labels" else ""
            raise row.error(cause, f"use the model's own tokenizer: ids from 0 to {self._vocab_size - 1}{ignore}")


def first_outside(ids: Ints, vocab_size: int) -> int | None:
    outside = (ids < 0) | (ids >= vocab_size)
    return int(outside.argmax()) if outside.any() else None


def check_tokenizer_fits(ids: Ints, vocab_size: int, row: Row, tokenizer: Tokenizer) -> None:
    if len(ids) and ids.max() >= vocab_size:
        cause = f"the tokenizer {tokenizer.name} gives token id {ids.max()}, outside the vocabulary of {vocab_size}"
        raise row.error(cause, "set model.tokenizer to the model's own, or raise model.config.vocab_size")


def checked_text(text: Any, row: Row, name: str) -> str:
    if not isinstance(text, str):
        fix = "put it in quotes, or choose another data.column or data="
        raise row.error(f"{name} is {shown(text)}, not text", fix)
    if len(text) > MOST_ROW_CHARACTERS:
        raise too_long(row.where)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"{name} holds {shown(text[error.start])}, which is half of a character"
        raise row.error(cause, "remove it; the text was probably cut in the middle of an emoji") from None
    return text


def _integers(value: Any, row: Row, column: str, is_mask: bool = False) -> Ints:
    values = value.tolist() if hasattr(value, "tolist") else row.unquoted(value, column)
    if not isinstance(values, list | tuple):
        raise row.error(f"'{column}' is {shown(values)}, not a list of integers", "write it as [1, 2, 3]")
    if len(values) > MOST_ROW_CHARACTERS:
        raise too_long(row.where)
    if not {int}.issuperset(map(type, values)):
        for item in values:
            whole = isinstance(item, int | np.integer) or (isinstance(item, float) and item.is_integer())
            if not whole or (isinstance(item, bool) and not is_mask):
                raise row.error(f"'{column}' holds {shown(item)}, which is not an integer", "write it as [1, 2, 3]")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        cause = f"'{column}' holds {shown(max(values, key=abs))}, which is outside any vocabulary"
        raise row.error(cause, "repair or remove that row") from None
