"""Rows from the user's own code, named by `data._target_`. They are never cached, since code can change unseen."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.config.schema import Config
from launcher.config.targets import blaming, find_target
from launcher.data import order
from launcher.data.cache import digest
from launcher.data.corpus import first_target
from launcher.data.dataset import Dataset, Samples, SourceReport, Tokens
from launcher.data.needs import RowNeeds
from launcher.data.pairs import why_incomparable
from launcher.data.preferences import holds_token_ids
from launcher.data.rows import Row
from launcher.data.sources import make_encoder, unused_chat_keys
from launcher.errors import Problem, RequestError

_CHECKED_ROWS, _CHECKED_PAIRS = 256, 64


class _UserRows:
    """The object that `data._target_` makes. Each row is drawn under a seed of its own."""

    def __init__(self, config: Config) -> None:
        self.name, self.seed = str(config.data._target_), config.train.seed
        with _seeded(self.seed):
            target = find_target("data._target_", self.name)
            with blaming("data._target_", f"check {self.name}, and the arguments for it in data.args"):
                self._rows = target(**config.data.args)
            fix = "give it __len__ and __getitem__, as a list has; a stream cannot be read by several ranks, or resumed"
            with blaming("data._target_", fix):
                if not len(self):
                    raise RequestError(Problem("data._target_", f"{self.name} has no rows", "check data.args"))

    def __len__(self) -> int:
        return len(self._rows)

    def spread(self, most: int) -> list[int]:
        """At most `most` indices, evenly spaced from the first to the last."""
        return np.linspace(0, len(self) - 1, min(len(self), most), dtype=np.int64).tolist()

    @contextmanager
    def drawing(self, index: int, epoch: int, fix: str) -> Iterator[Row]:
        """A row. An error in drawing it, or in the block, is reported as that row's problem."""
        where = f"{self.name}[{index}]"
        with _seeded(self.seed, epoch, index), blaming(where, fix):
            yield Row(where, self._rows[index])

    def not_repeatable(self) -> RequestError:
        fix = "draw from the global generators of random, numpy.random or torch, which are seeded for each row"
        cause = f"{self.name} gives another row 0 each time, so the ranks would not see the same batch"
        return RequestError(Problem("data._target_", cause, fix))


class CustomSource:
    """A `DataSource` with one sample for each row of an object that has `__len__` and `__getitem__`."""

    def __init__(self, config: Config, vocab_size: int, needs: RowNeeds) -> None:
        data = config.data
        if data.pack or data.long_rows == "drop":
            key = "data.pack" if data.pack else "data.long_rows"
            cause = "needs every row's length beforehand, and data._target_ gives its rows one at a time"
            raise RequestError(Problem(key, cause, "save the rows as JSON Lines or Parquet, and set data.path"))
        self._rows, self._seq_len, self._paired = _UserRows(config), data.seq_len, needs.paired
        first = self._row(0, epoch=0)
        if data.kind != "chat" and (holds_token_ids(first.find("chosen")) if needs.paired else _holds_token_ids(first)):
            data = replace(data, kind="tokens")
        self._encoder = make_encoder(data, config.model, vocab_size, needs)

        checked = [self._whole(index, epoch=0) for index in self._rows.spread(_CHECKED_ROWS)]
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
        encoded = list(self._encoder.encode([row]))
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


class Pairs(Dataset):
    """(input, target) pairs for `model.input_shape`: in `Samples.input_ids` and `labels`, each with the length 1."""

    def __init__(self, config: Config) -> None:
        data, self._input_shape = config.data, tuple(config.model.input_shape)
        if not data._target_ or data.validation_path:
            key = "data.validation_path" if data._target_ else "data._target_"
            cause = "a model with model.input_shape takes (input, target) pairs, which only data._target_ gives"
            raise RequestError(Problem(key, cause, "set data._target_, and no path"))
        self._rows, self._shuffle = _UserRows(config), data.shuffle
        self._target_shape: tuple[int, ...] | None = None
        indices = self._rows.spread(_CHECKED_PAIRS)
        first, *checked = [[digest(part.tobytes().hex()) for part in self._pair(index, 0)] for index in (0, *indices)]
        if first != checked[0]:
            raise self._rows.not_repeatable()
        self.fingerprint = digest([len(self), checked, self._shuffle and [self._rows.seed]])
        self.reports = [SourceReport(self._rows.name, f"{len(self):,} samples an epoch")]

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, start: int, count: int) -> Samples:
        epochs, indices = np.divmod(np.arange(start, start + count), len(self))
        if self._shuffle:
            indices = order.shuffled(indices, epochs, len(self), f"{self._rows.seed}/0")
        inputs, targets = map(np.stack, zip(*map(self._pair, indices.tolist(), epochs.tolist()), strict=True))
        return Samples(inputs, targets, np.ones(count, np.int64), None)

    def _pair(self, index: int, epoch: int) -> tuple[Any, Any]:
        fix = "return (input, target): floats of model.input_shape, and numbers of one shape in all rows"
        with self._rows.drawing(index, epoch, fix) as row:
            given, target = map(np.asarray, row.value)
            self._target_shape = target.shape if self._target_shape is None else self._target_shape
            if given.shape != self._input_shape:
                raise ValueError(f"the input is {list(given.shape)}, and model.input_shape {list(self._input_shape)}")
            if target.shape != self._target_shape:
                raise ValueError(f"the target is {list(target.shape)}, and row 0's {list(self._target_shape)}")
            return given.astype(np.float32), target.astype(np.float32 if target.dtype.kind == "f" else np.int64)


def _as_lists(rows: list[Tokens]) -> list[Any]:
    return [values.tolist() for row in rows for values in (row.input_ids, row.labels, *row.columns.values())]


def _holds_token_ids(row: Row) -> bool:
    return row.find("input_ids") is not None if isinstance(row.value, Mapping) else not isinstance(row.value, str)


@contextmanager
def _seeded(*key: int) -> Iterator[None]:
    """Ranks that share a sample must draw the same augmentation, and leave dropout's generator as it was."""
    import torch

    seed = int(digest(key)[:8], 16)
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
