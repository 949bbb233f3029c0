"""Text for a masked language model, and a source with its target for an encoder-decoder."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.random import RandomState

from launcher.data.arrays import Ints
from launcher.data.columns import Fields
from launcher.data.dataset import IGNORED
from launcher.data.encoders import checked_text
from launcher.data.processed.encoder import Item, PlacedRow, TaskEncoder, text_of
from launcher.data.processed.records import RowRecord
from launcher.data.readers import stretches
from launcher.errors import Problem, RequestError

# Of the chosen tokens, BERT masks 80%, replaces 10% and leaves 10% (arxiv.org/abs/1810.04805).
_MASKED, _REPLACED = 0.8, 0.1


class MaskedTexts(TaskEncoder):
    """A document fills as many samples as it needs, each with the tokenizer's special tokens round it."""

    usual = {"text": ("text",)}  # noqa: RUF012
    keys = ("mask_probability",)

    def drawing(self) -> object:
        return [super().drawing(), self.config.data.mask_probability]

    def records(self, rows: Iterable[PlacedRow]) -> Iterator[RowRecord]:
        opening, closing = self._frame()
        room = self.seq_len - len(opening) - len(closing)
        held: list[int] = []
        for row, _ in rows:
            fields = self.columns.of(row)
            value = fields.require("text")
            fields.note_unused()
            text = "" if value is None else checked_text(value, row, "the text")
            for stretch, is_last in stretches(text):
                held += self.processor.encode([stretch])[0].tolist()
                whole = len(held) if is_last and row.ends else len(held) // room * room
                for start in range(0, whole, room):
                    record = RowRecord(row.where, {"input_ids": [*opening, *held[start : start + room], *closing]})
                    self.check_fits(record.values["input_ids"], record)
                    yield record
                held = held[whole:]

    def item(self, record: RowRecord, random: RandomState, is_training: bool) -> Item:
        item, tokenizer = super().item(record, random, is_training), self.processor.loaded
        input_ids = item["input_ids"]
        plain = np.flatnonzero(~np.isin(input_ids, self._special))
        # Rounded at random, so that short rows are masked at the same rate as long ones.
        count = max(1, int(len(plain) * self.config.data.mask_probability + random.random_sample()))
        chosen = random.permutation(plain)[:count]
        labels = np.full_like(input_ids, IGNORED)
        labels[chosen] = input_ids[chosen]
        fates = random.random_sample(len(chosen))
        input_ids[chosen[fates < _MASKED]] = tokenizer.mask_token_id
        replaced = chosen[fates >= 1 - _REPLACED]
        input_ids[replaced] = random.randint(self._words, size=len(replaced))
        return item | {"labels": labels}

    @cached_property
    def _special(self) -> Ints:
        return np.array(self.processor.loaded.all_special_ids, np.int64)

    @cached_property
    def _words(self) -> int:
        return min(len(self.processor.loaded), self.vocab_size)

    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after a text."""
        tokenizer = self.processor.loaded
        if tokenizer.mask_token_id is None or tokenizer.mask_token_id >= self.vocab_size:
            cause = f"{self.processor.name} has no mask token that the model knows"
            raise RequestError(Problem("model.tokenizer", cause, "use the masked language model's own"))
        encoded = tokenizer("a", return_special_tokens_mask=True)
        input_ids, plain = encoded["input_ids"], np.flatnonzero(np.array(encoded["special_tokens_mask"]) == 0)
        if self.seq_len <= len(input_ids) - len(plain):
            raise RequestError(Problem("data.seq_len", "leaves no room beside the special tokens", "raise it"))
        return input_ids[: plain[0]], input_ids[plain[-1] + 1 :]


class TargetEncoder(TaskEncoder):
    """For an encoder-decoder. `data.seq_len` bounds the source and the target, each on its own."""

    def identity(self) -> object:
        return [super().identity(), self._start]

    def target(self, text: str, record: RowRecord) -> list[int]:
        labels = self.tokenised(record, text_target=text)["input_ids"]
        # The model puts its start token before the labels itself, so it would be there twice.
        return labels[1:] if len(labels) > 1 and labels[0] == self._start else labels

    @property
    def _start(self) -> int | None:
        return getattr(self.architecture, "decoder_start_token_id", None)


class TextsWithTargets(TargetEncoder):
    usual = {  # noqa: RUF012
        "source": ("source", "src", "input", "prompt", "question", "document", "article", "text"),
        "target": ("target", "tgt", "output", "completion", "answer", "summary", "highlights"),
    }

    def read(self, fields: Fields, folder: Path) -> RowRecord:
        record = RowRecord(fields.row.where, {})
        input_ids = self.tokenised(record, text=text_of(fields, "source"))["input_ids"]
        if not input_ids:
            raise record.error("its source has no tokens", "give the row a source, or remove it")
        labels = self.target(text_of(fields, "target"), record)
        if self.processor.loaded.unk_token_id in set(labels) - {self.processor.loaded.eos_token_id}:
            record.notes.append(
                ("a target has characters that the tokenizer lacks, so the model cannot write them", "")
            )
        record.values = {"input_ids": input_ids, "labels": labels}
        return record
