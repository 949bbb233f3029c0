"""Rows that are drawn by their index, each under a seed of its own."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from launcher.config.schema import Config
from launcher.config.targets import blaming, find_target
from launcher.data.cache import digest
from launcher.data.rows import Row
from launcher.errors import Problem, RequestError

CHECKED_ROWS = 256


class SeededRows:
    """Any object with `__len__` and `__getitem__`. Each row is drawn under a seed of its own."""

    def __init__(self, name: str, rows: Any, seed: int) -> None:
        self.name, self._rows, self.seed = name, rows, seed

    def __len__(self) -> int:
        return len(self._rows)

    def spread(self, most: int) -> list[int]:
        """At most `most` indices, evenly spaced from the first to the last."""
        return np.linspace(0, len(self) - 1, min(len(self), most), dtype=np.int64).tolist()

    @contextmanager
    def drawing(self, index: int, epoch: int, fix: str) -> Iterator[Row]:
        """A row. An error in drawing it, or in the block, is reported as that row's problem."""
        where = f"{self.name}[{index}]"
        with seeded(self.seed, epoch, index), blaming(where, fix):
            yield Row(where, self._rows[index])

    def not_repeatable(self) -> RequestError:
        fix = "draw from the global generators of random, numpy.random or torch, which are seeded for each row"
        cause = f"{self.name} gives another row 0 each time, so the ranks would not see the same batch"
        return RequestError(Problem("data._target_", cause, fix))


class UserRows(SeededRows):
    """The object that `data._target_` makes."""

    def __init__(self, config: Config) -> None:
        name, seed = str(config.data._target_), config.train.seed
        with seeded(seed):
            target = find_target("data._target_", name)
            with blaming("data._target_", f"check {name}, and the arguments for it in data.args"):
                super().__init__(name, target(**config.data.args), seed)
            fix = "give it __len__ and __getitem__, as a list has; a stream cannot be read by several ranks, or resumed"
            with blaming("data._target_", fix):
                if not len(self):
                    raise RequestError(Problem("data._target_", f"{name} has no rows", "check data.args"))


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
