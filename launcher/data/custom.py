"""Rows from the user's own code, named by `data._target_`. They are never cached, since code can change unseen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.config.schema import Config
from launcher.data.cache import digest
from launcher.data.corpus import first_target
from launcher.data.dataset import SourceReport, Tokens
from launcher.data.needs import RowNeeds
from launcher.data.pairs import why_incomparable
from launcher.data.preferences import holds_token_ids
from launcher.data.rows import Row
from launcher.data.sources import make_encoder, unused_chat_keys
from launcher.data.unseen_images import ImageGuard
from launcher.data.user_rows import CHECKED_ROWS, UserRows
from launcher.errors import Problem, RequestError
from launcher.models.named_inputs import OF_IMAGES


class CustomSource:
    """A `DataSource` with one sample for each row of an object that has `__len__` and `__getitem__`."""

    def __init__(self, config: Config, vocab_size: int, needs: RowNeeds) -> None:
        data = config.data
        if data.pack or data.long_rows == "drop":
            key = "data.pack" if data.pack else "data.long_rows"
            cause = "needs every row's length beforehand, and data._target_ gives its rows one at a time"
            raise RequestError(Problem(key, cause, "save the rows as JSON Lines or Parquet, and set data.path"))
        self._rows, self._seq_len, self._paired = UserRows(config), data.seq_len, needs.paired
        first = self._row(0, epoch=0)
        if data.kind != "chat" and _is_tokenised(first, needs.paired):
            data = replace(data, kind="tokens")
        self._encoder = make_encoder(data, config.model, vocab_size, needs)
        self._guard = ImageGuard(data, "data._target_", config.model, needs.paired)

        checked = [self._whole(index, epoch=0) for index in self._rows.spread(CHECKED_ROWS)]
        self._encoder.finish()
        findings = self._encoder.findings.lines()
        self.fingerprint = digest([len(self), list(map(_as_lists, checked))])
        if _as_lists(checked[0]) != _as_lists(self._whole(0, epoch=0)):
            raise self._rows.not_repeatable()
        self.chat = self._encoder.chat()
        truncated = sum(any(len(row.input_ids) > self._seq_len for row in rows) for rows in checked)
        idle = sum(first_target(rows[0].labels) >= self._seq_len for rows in checked)
        warnings = [*unused_chat_keys(data, needs, self.chat), *findings]
        if truncated:
            warnings.append(f"of {len(checked)} rows checked, {truncated} truncated to data.seq_len={self._seq_len}")
        if idle:
            warnings.append(f"of {len(checked)} rows checked, {idle} with nothing to learn from")
        self.report = SourceReport(self._rows.name, f"{len(self):,} samples an epoch", warnings)

    def __len__(self) -> int:
        return len(self._rows)

    def documents(self, sample: int, epoch: int) -> list[Tokens]:
        return [row.cut(self._seq_len) for row in self._whole(sample, epoch)]

    def _whole(self, index: int, epoch: int) -> list[Tokens]:
        row = self._row(index, epoch)
        columns = row.value if isinstance(row.value, Mapping) else {}
        for name, value in columns.items():
            if OF_IMAGES.search(str(name)) and getattr(value, "ndim", 0) > 1:
                cause = f"has {name}, and the model is being trained on text alone"
                raise row.error(cause, "name a model that reads images, with model.task=image_text_to_text")
        encoded = list(self._encoder.encode([self._guard.checked(row)]))
        if self._paired:
            return self._comparable([each.tokens() for each in encoded], row)
        if not encoded:
            raise row.error("says that it is not to be learnt", "leave such rows out")
        input_ids, labels = np.concatenate([each.input_ids for each in encoded]), encoded[0].labels
        if not len(input_ids):
            raise row.error("is empty", "leave empty rows out")
        return [Tokens(input_ids, input_ids if labels is None else labels, encoded[0].columns)]

    def _comparable(self, pair: list[Tokens], row: Row) -> list[Tokens]:
        """A file's pair would be dropped. Here that would move every later sample."""
        if not pair:
            cause = "has nothing to compare: both rows have the same tokens, or one has none to score"
            raise row.error(cause, "leave such pairs out")
        if why := why_incomparable(*(each.cut(self._seq_len) for each in pair)):
            cause = f"has nothing to compare once truncated to data.seq_len={self._seq_len}: {why}"
            raise row.error(cause, "raise data.seq_len, or leave such pairs out")
        return pair

    def _row(self, index: int, epoch: int) -> Row:
        with self._rows.drawing(index, epoch, "correct the dataset's __getitem__") as row:
            return row


def _as_lists(rows: list[Tokens]) -> list[Any]:
    parts = (part for row in rows for part in (row.input_ids, row.labels, *row.columns.values()))
    return [np.asarray(part).tolist() for part in parts]


def _is_tokenised(row: Row, paired: bool) -> bool:
    if paired:
        return holds_token_ids(row.find("chosen"))
    return row.find("input_ids") is not None if isinstance(row.value, Mapping) else not isinstance(row.value, str)
