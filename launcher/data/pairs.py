"""Samples that are not tokens: (input, target) pairs from `data._target_`, for a model with `model.input_shape`."""

from typing import Any

import numpy as np

from launcher.config.schema import Config
from launcher.config.targets import blaming
from launcher.data import order
from launcher.data.cache import digest
from launcher.data.custom import instantiate, seeded
from launcher.data.dataset import Dataset, Samples, SourceReport
from launcher.errors import Problem, RequestError

_CHECKED_ROWS = 64


class Pairs(Dataset):
    """`Samples.input_ids` holds the float inputs, `labels` their targets, and each sample has the length 1."""

    def __init__(self, config: Config) -> None:
        data, self._input_shape = config.data, tuple(config.model.input_shape)
        if not data._target_ or data.validation_path:
            key = "data.validation_path" if data._target_ else "data._target_"
            cause = "a model with model.input_shape takes (input, target) pairs, which only data._target_ gives"
            raise RequestError(Problem(key, cause, "set data._target_, and no path"))
        self._name, self._row_seed, self._shuffle = data._target_, config.train.seed, data.shuffle
        with seeded(self._row_seed):
            self._rows = instantiate(self._name, data.args)
        self._target_shape: tuple[int, ...] | None = None
        indices = np.linspace(0, len(self) - 1, min(len(self), _CHECKED_ROWS), dtype=np.int64).tolist()
        first, *checked = [[digest(part.tobytes().hex()) for part in self._pair(index, 0)] for index in (0, *indices)]
        if first != checked[0]:
            fix = "draw from the global generators of random, numpy.random or torch, which are seeded for each row"
            cause = f"{self._name} gives another row 0 each time, so the ranks would not see the same batch"
            raise RequestError(Problem("data._target_", cause, fix))
        self.fingerprint = digest([len(self), checked, self._shuffle and [self._row_seed]])
        self.reports = [SourceReport(self._name, f"{len(self):,} samples an epoch")]

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, start: int, count: int) -> Samples:
        epochs, indices = np.divmod(np.arange(start, start + count), len(self))
        if self._shuffle:
            indices = order.shuffled(indices, epochs, len(self), f"{self._row_seed}/0")
        inputs, targets = map(np.stack, zip(*map(self._pair, indices.tolist(), epochs.tolist()), strict=True))
        return Samples(inputs, targets, np.ones(count, np.int64), None)

    def _pair(self, index: int, epoch: int) -> tuple[Any, Any]:
        fix = "return (input, target): floats of model.input_shape, and numbers of one shape in all rows"
        with seeded(self._row_seed, epoch, index), blaming(f"{self._name}[{index}]", fix):
            given, target = map(np.asarray, self._rows[index])
            self._target_shape = target.shape if self._target_shape is None else self._target_shape
            if given.shape != self._input_shape:
                raise ValueError(f"the input is {list(given.shape)}, and model.input_shape {list(self._input_shape)}")
            if target.shape != self._target_shape:
                raise ValueError(f"the target is {list(target.shape)}, and row 0's {list(self._target_shape)}")
            return given.astype(np.float32), target.astype(np.float32 if target.dtype.kind == "f" else np.int64)
