"""Rows from the user's own code, named by `data._target_`. They are never cached, since code can change unseen."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.config.schema import Config
from launcher.config.targets import blaming, find_target
from launcher.data.cache import digest
from launcher.data.corpus import first_target
from launcher.data.dataset import SourceReport, Tokens
from launcher.data.rows import Row
from launcher.data.sources import make_encoder, unused_chat_keys
from launcher.errors import Problem, RequestError

_CHECKED_ROWS = 256


class CustomSource:
    """A `DataSource` with one sample for each row of an object that has `__len__` and `__getitem__`."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        data = config.data
        if data.pack or data.long_rows == "drop":
            key = "data.pack" if data.pack else "data.long_rows"
            cause = "needs every row's length beforehand, and data._target_ gives its rows one at a time"
            raise RequestError(Problem(key, cause, "save the rows as JSON Lines or Parquet, and set data.path"))
        self._name, self._seq_len, self._seed = str(data._target_), data.seq_len, config.train.seed
        with seeded(self._seed):
            self._rows = instantiate(self._name, data.args)
        if data.kind != "chat" and _holds_token_ids(self._row(0, epoch=0)):
            data = replace(data, kind="tokens")
        self._encoder = make_encoder(data, config.model, vocab_size)

        indices = np.linspace(0, len(self) - 1, min(len(self), _CHECKED_ROWS), dtype=np.int64).tolist()
        checked = [self._whole(index, epoch=0) for index in indices]
        self._encoder.finish()
        findings = self._encoder.findings.lines()
        self.fingerprint = digest([len(self), [np.stack(row).tolist() for row in checked]])
        if not np.array_equal(checked[0], self._whole(0, epoch=0)):
            fix = "draw from the global generators of random, numpy.random or torch, which are seeded for each row"
            cause = f"{self._name} gives another row 0 each time, so the ranks would not see the same batch"
            raise RequestError(Problem("data._target_", cause, fix))
        self.chat = self._encoder.chat()
        truncated = sum(len(row.input_ids) > self._seq_len for row in checked)
        idle = sum(first_target(row.labels) >= self._seq_len for row in checked)
        warnings = [*unused_chat_keys(data), *findings]
        if truncated:
            warnings.append(f"of {len(checked)} rows checked, {truncated} truncated to data.seq_len={self._seq_len}")
        if idle:
            warnings.append(f"of {len(checked)} rows checked, {idle} with nothing to learn from")
        self.report = SourceReport(self._name, f"{len(self):,} samples an epoch", warnings)

    def __len__(self) -> int:
        return len(self._rows)

    def documents(self, sample: int, epoch: int) -> list[Tokens]:
        input_ids, labels = self._whole(sample, epoch)
        return [Tokens(input_ids[: self._seq_len], labels[: self._seq_len])]

    def _whole(self, index: int, epoch: int) -> Tokens:
        row = self._row(index, epoch)
        encoded = list(self._encoder.encode([row]))
        if not encoded:
            raise row.error("says that it is not to be learnt", "leave such rows out")
        input_ids, labels = np.concatenate([each.input_ids for each in encoded]), encoded[0].labels
        if not len(input_ids):
            raise row.error("is empty", "leave empty rows out")
        return Tokens(input_ids, input_ids if labels is None else labels)

    def _row(self, index: int, epoch: int) -> Row:
        where = f"{self._name}[{index}]"
        with seeded(self._seed, epoch, index), blaming(where, "correct the dataset's __getitem__"):
            return Row(where, self._rows[index])


def instantiate(name: str, args: dict[str, Any]) -> Any:
    target = find_target("data._target_", name)
    with blaming("data._target_", f"check {name}, and the arguments for it in data.args"):
        rows = target(**args)
    fix = "give it __len__ and __getitem__, as a list has; a stream cannot be read by several ranks, or resumed"
    with blaming("data._target_", fix):
        if not len(rows):
            raise RequestError(Problem("data._target_", f"{name} has no rows", "check data.args"))
    return rows


def _holds_token_ids(row: Row) -> bool:
    return row.find("input_ids") is not None if isinstance(row.value, Mapping) else not isinstance(row.value, str)


@contextmanager
def seeded(*key: int) -> Iterator[None]:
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
