"""One sample as a model's keyword arguments. Importing this needs no torch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

IGNORED = -100
OF_IMAGES = re.compile("pixel|image|patches")
"""Matches the names under which processors give images."""
PAIR_INPUT = "inputs"
"""The name of the input in an (input, target) pair. The model gets it as its first argument."""
MADE_UP = "a made-up row"


class NamedInputs(dict[str, Any]):
    """Arrays with no padding and no batch dim, `labels` among them. Images come on a dim 0 of their own."""

    def __init__(self, where: str = "", values: Mapping[str, Any] | None = None) -> None:
        super().__init__(values or {})
        self.where = where
        """The row, as an error names it."""

    @property
    def is_made_up(self) -> bool:
        return self.where == MADE_UP

    @property
    def tokens(self) -> int:
        ids = self.get("input_ids")
        return len(ids) if isinstance(ids, np.ndarray) and ids.ndim else 0

    @property
    def has_images(self) -> bool:
        return any(OF_IMAGES.search(name) and np.ndim(self[name]) and not self.is_by_token(name) for name in self)

    def is_by_token(self, name: str) -> bool:
        """Whether the array has an entry for each token. An image may have as many patches, so its name decides."""
        shape: tuple[int, ...] = getattr(self[name], "shape", ())
        return bool(shape) and shape[0] == self.tokens and (len(shape) == 1 or not OF_IMAGES.search(name))

    def by_token(self, name: str, like: np.ndarray) -> np.ndarray:
        """Zeros where the row has no such array, as a row of text has no kinds of token."""
        return self[name] if name in self else np.zeros((self.tokens, *like.shape[1:]), like.dtype)

    def with_tokens(self, kept: slice | np.ndarray) -> "NamedInputs":
        return NamedInputs(
            self.where, {name: one[kept] if self.is_by_token(name) else one for name, one in self.items()}
        )


def stacked(arrays: Sequence[np.ndarray], fill: int, length: int | None = None) -> np.ndarray:
    """On a new dim 0, each padded at its ends to the largest. With `length`, their first dim is padded to that."""
    shapes = set(map(np.shape, arrays))
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    if length is not None:
        shape[0] = length
    if shapes == {tuple(shape)}:
        return np.array(arrays)
    result = np.full((len(arrays), *shape), fill, np.result_type(*{array.dtype for array in arrays}))
    for row, array in zip(result, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return result
