"""An element's random number is a product of keys: its sample's, its site's, and one for its index on each dim.

Keys are hashed odd numbers of 64 bits, and only the top bits of their product are read. That is multiply-shift hashing
(Dietzfelbinger et al., 1997). Only the last multiplication is as large as the tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.comm.device import to_device
from launcher.operators.opaque import opaque

# Even, so that a key stays odd. Without it, elements [i, j] and [j, i] would have the same number.
_DIM_SALT = 0x0545F4914F6CDD1E
_FLOAT_BITS = 23
_KEYS = "Tensor rows, Tensor site, Tensor?[] indices, SymInt[] shape"


@dataclass(frozen=True)
class BatchKeys:
    """The keys of a microbatch."""

    rows: Tensor
    """[rows], from the seed, the step and each row's place in the global batch."""
    tokens: tuple[Tensor, ...] = ()
    """Those of a whole row's tokens, and then of each smaller part of it that this rank runs. Empty: rows are whole."""
    runs: int = 1
    """Above 1, the last of `tokens` is one of so many equal runs of the one before, which blocks gather."""

    def of_document(self, row: int, start: int, stop: int) -> "BatchKeys":
        return BatchKeys(self.rows[row : row + 1], (self.tokens[0][start:stop],))


def keys_of(indices: Any, device: torch.device, seed: int = 0) -> Tensor:
    """The outputs of SplitMix64 at these indices, made odd."""
    mixed = (np.array(indices, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return to_device(((mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)).view(np.int64), device)


def counting_keys(count: int, device: torch.device) -> Tensor:
    """The keys of the indices from 0."""
    return _table(2 ** count.bit_length(), device)[:count]


@cache
def _table(count: int, device: torch.device) -> Tensor:
    return keys_of(np.arange(count), device)


def _numbers(rows: Tensor, site: Tensor, indices: Sequence[Tensor | None], shape: Sequence[int]) -> Tensor:
    """int64 [rows, *shape]. `indices` has the keys along each dim of `shape`, or None where they count from 0."""
    numbers = rows * site
    for dim, (keys, size) in enumerate(zip(indices, shape, strict=True), start=1):
        keys = counting_keys(size, rows.device) if keys is None else keys
        numbers = numbers[..., None] * (keys ^ (dim * _DIM_SALT % 2**63))
    return numbers


@opaque(
    f"({_KEYS}, float rate) -> Tensor",
    lambda rows, site, indices, shape, rate: rows.new_empty(rows.shape[0], *shape, dtype=torch.bool),
)
def kept_elements(
    rows: Tensor, site: Tensor, indices: Sequence[Tensor | None], shape: Sequence[int], rate: float
) -> Tensor:
    """bool [rows, *shape], False with probability `rate`."""
    return _numbers(rows, site, indices, shape) > min(int(rate * 2**64), 2**64 - 1) - 2**63


@opaque(
    f"({_KEYS}) -> Tensor",
    lambda rows, site, indices, shape: rows.new_empty(rows.shape[0], *shape, dtype=torch.float32),
)
def uniform_elements(rows: Tensor, site: Tensor, indices: Sequence[Tensor | None], shape: Sequence[int]) -> Tensor:
    """fp32 [rows, *shape], above 0 and below 1."""
    top = _numbers(rows, site, indices, shape) >> (64 - _FLOAT_BITS)
    return top.float().add_(2 ** (_FLOAT_BITS - 1) + 0.5).mul_(2.0**-_FLOAT_BITS)


def scale_for(rate: float) -> float:
    """What dropout multiplies the kept elements by."""
    return 1 / (1 - rate) if rate < 1 else 0.0
